"""A result's JSON and file, what a picture keeps of its metadata, and `--format`."""

import io
import json
import struct

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, PngImagePlugin

import swin_deploy
from swin_deploy import InputError
from swin_deploy.images.decode import read_for_model
from swin_deploy.images.notices import Notices
from swin_deploy.tasks import Classes, Mask, Picture
from tests.images.test_colour import ADOBE
from tests.tasks.test_meaning import GEO_TAGS, known  # noqa: F401

TAGS = ExifTags.Base
OWNER = "© 2026 Zoë 猫"
RAMP = np.dstack([*np.mgrid[0:240:20, 0:200:10], np.full((12, 20), 90)]).astype(np.uint8)
XMP = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:rights><rdf:Alt>'
    f"<rdf:li>{OWNER}</rdf:li></rdf:Alt></dc:rights></rdf:Description></rdf:RDF></x:xmpmeta>"
)


def file_of(format, pixels=RAMP, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def exif_of(**tags):
    exif = Image.Exif()
    exif.update({TAGS[name]: value for name, value in tags.items()})
    return exif.tobytes()


def holiday_photograph():
    """It is stored on its side, and says much that must not be passed on."""
    exif = exif_of(Orientation=6, Copyright=OWNER.encode(), Make="SECRET", GPSInfo={1: "N", 18: "SECRET"})
    return file_of("JPEG", exif=exif, dpi=(300, 150), comment="SECRET", xmp=b"<SECRET/>", quality=98)


def with_late_text():
    png = file_of("PNG")
    PngImagePlugin.putchunk(chunk := io.BytesIO(), b"iTXt", b"Copyright\0\0\0\0\0" + OWNER.encode())
    return png[:-12] + chunk.getvalue() + png[-12:]


def with_iptc():
    record = b"\x1c\x02\x74" + struct.pack(">H", len(OWNER.encode())) + OWNER.encode()
    body = b"Photoshop 3.0\x008BIM\x04\x04\0\0" + struct.pack(">I", len(record)) + record
    jpeg = file_of("JPEG")
    return jpeg[:2] + b"\xff\xed" + struct.pack(">H", len(body) + 2) + body + jpeg[2:]


def notices_in(file):
    return read_for_model(file, "it", 3, None).header.notices


@pytest.mark.parametrize(
    ("file", "dpi", "copyright"),
    [
        (holiday_photograph(), (150, 300), OWNER),
        (file_of("JPEG", exif=exif_of(Make="x")), None, None),
        (file_of("JPEG", exif=exif_of(XResolution=100, YResolution=50, ResolutionUnit=3)), (254, 127), None),
        (file_of("JPEG", exif=exif_of(Copyright=b"\xa9 Ann\0Bob")), None, "© Ann; Bob"),
        (file_of("JPEG", exif=exif_of(Copyright="   ", XResolution=0, YResolution=0)), None, None),
        (file_of("JPEG", xmp=XMP.encode()), None, OWNER),
        (with_iptc(), None, OWNER),
        (with_late_text(), None, OWNER),
        (file_of("PNG", dpi=(254, 127), exif=exif_of(Orientation=8, Copyright="Ann")), (127, 254), "Ann"),
        (file_of("TIFF", dpi=(600, 300), copyright="Ann"), (600, 300), "Ann"),
        (file_of("TIFF"), None, None),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else None,
)
def test_each_place_for_a_notice_is_read(file, dpi, copyright):
    assert notices_in(file) == Notices(dpi and pytest.approx(dpi), copyright)


@pytest.mark.parametrize(("format", "suffix"), [("png", ".png"), ("jpeg", ".jpg"), ("webp", ".webp")])
@pytest.mark.parametrize("name", ["nearest", "mask"])
def test_a_picture_keeps_its_dpi_and_copyright_and_nothing_else(name, format, suffix, known, cli, tmp_path):  # noqa: F811
    (tmp_path / "a.jpg").write_bytes(holiday_photograph())
    flags = ["--save", tmp_path / "out", "--format", format, "--json", *(["--overlay"] if name == "mask" else [])]
    (row,) = json.loads(cli("predict", known(name), tmp_path / "a.jpg", *flags).stdout)
    (result,) = swin_deploy.load(known(name)).results(tmp_path / "a.jpg")
    assert json.loads(result.to_json()).items() <= row.items()

    file = (tmp_path / f"out/a{'.overlay' if name == 'mask' else ''}{suffix}").read_bytes()
    image = Image.open(io.BytesIO(file))
    assert image.format == format.upper()
    assert notices_in(file) == Notices(pytest.approx((150, 300), abs=0.02), OWNER)
    assert b"SECRET" not in file
    assert not {TAGS.Orientation, TAGS.GPSInfo} & set(image.getexif())
    if name == "mask":
        assert (tmp_path / "out/a.png").read_bytes() == result.to_bytes()
        assert np.array_equal(Image.open(tmp_path / "out/a.png"), result.classes)
    else:
        assert file == result.to_bytes(format)
        upright = np.rot90(RAMP, -1).repeat(2, 0).repeat(2, 1)
        assert np.abs(np.asarray(image, int) - upright).mean() < 4


def test_a_tiff_keeps_them_too(known):  # noqa: F811
    tags = [(TAGS.Copyright, "s", 0, OWNER.encode())]
    tifffile.imwrite(
        file := io.BytesIO(), RAMP / np.float32(255), photometric="rgb", resolution=(600, 300), extratags=tags
    )
    (picture,) = swin_deploy.load(known("nearest")).results(file.getvalue())
    floats = Picture(picture.colours, 1, header=picture.header)
    assert floats.suffix == ".tif"
    assert notices_in(floats.to_bytes()) == Notices((600, 300), OWNER)


def test_a_jpeg_keeps_its_place_on_the_map(known, cli, tmp_path):  # noqa: F811
    tifffile.imwrite(tmp_path / "a.tif", RAMP, extratags=GEO_TAGS)
    cli("predict", known("nearest"), tmp_path / "a.tif", "--save", tmp_path / "out", "--format", "jpeg")
    assert (tmp_path / "out/a.jgw").read_text().split() == ["5.0", "0.0", "0.0", "-5.0", "500002.5", "3999997.5"]
    assert "EPSG:32633" in (tmp_path / "out/a.jpg.aux.xml").read_text()


def test_a_lossy_file_has_the_colours_of_a_deep_picture():
    deep = Picture(np.dstack([RAMP * np.uint16(16), np.full((12, 20), 65535, np.uint16)]), 4080, True, ADOBE)
    for format in ("jpeg", "webp"):
        image = Image.open(io.BytesIO(deep.to_bytes(format)))
        assert image.info["icc_profile"] == ADOBE
        assert np.abs(np.asarray(image, int) - RAMP).mean() < 4


@pytest.mark.parametrize(
    ("result", "format", "cause"),
    [
        (Mask(RAMP[..., 0], ()), "jpeg", "would change this result's values"),
        (Mask(RAMP[..., 0], ()), "webp", "would change this result's values"),
        (Picture(RAMP[..., :2], has_alpha=True), "jpeg", "transparent"),
        (Picture(RAMP.astype(np.int16)), "webp", "Only a TIFF"),
        (Picture(RAMP.astype(np.int16)), "png", "needs a .tif"),
        (Picture(np.zeros((1, 16384, 3), np.uint8)), "webp", "at most 16,383"),
        (Picture(RAMP), "gif", "no format 'gif'"),
        (Classes(np.zeros(2), None, ()), None, "no file"),
    ],
)
def test_a_format_that_cannot_hold_a_result_is_refused(result, format, cause):
    with pytest.raises(InputError, match=cause):
        result.to_bytes(format)


def test_the_flag_is_refused_before_any_work(known, cli, tmp_path):  # noqa: F811
    command = ["predict", known("mask"), tmp_path / "a.jpg", "--format", "jpeg"]
    assert "Add --save" in cli(*command, status=2).stderr
    assert "need a .png file" in cli(*command, "--save", tmp_path / "out", status=2).stderr
