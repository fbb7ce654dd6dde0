"""A model is fed the colours that a viewer shows, at the white level that the file states."""

import io
import struct
from importlib.resources import files

import numpy as np
import png
import pytest
import tifffile
from PIL import Image, ImageCms

from swin_deploy.errors import InputError
from swin_deploy.images.decode import read_for_model, read_image
from swin_deploy.images.encode import write_png
from swin_deploy.images.synthetic import dead_leaves

PIXELS = dead_leaves(0, (24, 36), 3)
PICTURE = Image.fromarray(PIXELS)


def profile_in(name):
    with Image.open(files("skimage") / "data" / name) as image:
        return image.info["icc_profile"]


def press_profile():
    """A CMYK profile whose table has Lab colours for no ink and full ink, far from Pillow's own formula."""
    cyan, magenta, yellow, black = np.indices((2,) * 4).reshape(4, -1)
    lightness = (240 - 60 * cyan - 70 * magenta - 10 * yellow) * (1 - 0.8 * black)
    table = np.stack([lightness, 128 - 30 * cyan + 50 * magenta, 128 - 40 * cyan + 60 * yellow], 1).astype(np.uint8)
    ramp = bytes(range(256))
    tag = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + (65536 * np.eye(3)).astype(">i4").tobytes()
    tag += 4 * ramp + table.tobytes() + 3 * ramp
    heading = struct.pack(">I4xB3x12s12x4s88x", 144 + len(tag), 2, b"prtrCMYKLab ", b"acsp")
    return heading + struct.pack(">I4sII", 1, b"A2B0", 144, len(tag)) + tag


ADOBE = profile_in("rocket.jpg")
GREY = profile_in("page.png")
PRESS = press_profile()


def shown(data):
    image = Image.open(io.BytesIO(data))
    profile = io.BytesIO(image.info["icc_profile"])
    image = image.convert({"P": "RGB", "RGBA": "RGB", "LA": "L"}.get(image.mode, image.mode))
    return np.asarray(ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB"), int)


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png_of(pixels, profile=None, **chunks):
    file = io.BytesIO()
    write_png(file, pixels, profile, {name.encode(): data for name, data in chunks.items()})
    return file.getvalue()


def fed(source, channels=3, full_scale=None):
    return np.asarray(read_for_model(source, "a", channels, full_scale).image)


@pytest.mark.parametrize(
    ("mode", "kind", "profile"),
    [
        ("RGB", "JPEG", ADOBE),
        ("RGB", "TIFF", ADOBE),
        ("RGB", "WEBP", ADOBE),
        ("RGBA", "PNG", ADOBE),
        ("P", "PNG", ADOBE),
        ("L", "JPEG", GREY),
        ("LA", "PNG", GREY),
        ("CMYK", "JPEG", PRESS),
        ("CMYK", "TIFF", PRESS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_profile_is_applied(mode, kind, profile):
    data = encoded(PICTURE.convert(mode), kind, icc_profile=profile)
    assert np.abs(shown(data) - Image.open(io.BytesIO(data)).convert("RGB")).max() > 8
    for source in (data, Image.open(io.BytesIO(data))):
        np.testing.assert_allclose(fed(source), shown(data), atol=1)


@pytest.mark.parametrize("name", ["astronaut.png", "built in", "damaged", "cut short", "grey"])
def test_srgb_and_profiles_that_viewers_ignore_change_no_bit(name):
    profiles = {"damaged": b"no profile", "cut short": ADOBE[:200], "grey": GREY}
    profiles["built in"] = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = encoded(PICTURE, "JPEG", icc_profile=profiles.get(name) or profile_in(name))
    np.testing.assert_array_equal(fed(data), Image.open(io.BytesIO(data)))


def test_sixteen_bits_go_through_their_profile_unrounded():
    deep = PIXELS * np.uint16(256) + np.uint16(100)
    found = fed(png_of(deep, ADOBE))
    eight = shown(png_of(np.rint(deep / 257).astype(np.uint8), ADOBE))
    assert np.abs(found / 257 - eight).mean() < 0.7
    assert (found % 257).any()


def test_a_pngs_colour_chunks_are_applied():
    linear = PIXELS / 255
    wanted = 255 * np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    for chunks in ({"gAMA": struct.pack(">I", 100000)}, {"cICP": bytes([1, 8, 0, 1])}):
        np.testing.assert_allclose(fed(png_of(PIXELS, **chunks)), wanted, atol=1.5)
        assert np.abs(fed(png_of(PIXELS[..., 0], **chunks), 1) - wanted[..., 0]).mean() < 0.5
    data = png_of(PIXELS, gAMA=struct.pack(">I", 100000))
    np.testing.assert_array_equal(fed(Image.open(io.BytesIO(data))), fed(data))
    # sRGB's red, in Display P3.
    red = np.uint8([[[234, 51, 35]]])
    np.testing.assert_allclose(fed(png_of(red, cICP=bytes([12, 13, 0, 1]))), [[[255, 0, 0]]], atol=2)
    usual = {"gAMA": struct.pack(">I", 45455)}
    usual["cHRM"] = struct.pack(">8I", 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)
    np.testing.assert_array_equal(fed(png_of(PIXELS, **usual)), PIXELS)
    with pytest.raises(InputError, match="HDR"):
        fed(png_of(PIXELS, cICP=bytes([9, 16, 0, 1])))


@pytest.mark.parametrize("bands", [1, 2, 3, 4])
def test_sixteen_bit_png_is_pypngs(bands):
    deep = np.random.RandomState(0).randint(0, 65536, (9, 11, bands)).astype(np.uint16)
    np.testing.assert_array_equal(list(png.Reader(bytes=png_of(deep)).read()[2]), deep.reshape(9, -1))
    file = io.BytesIO()
    writer = png.Writer(11, 9, greyscale=bands < 3, alpha=bands % 2 == 0, bitdepth=16, interlace=True)
    writer.write(file, deep.reshape(9, -1).tolist())
    np.testing.assert_array_equal(read_image(file.getvalue(), 1 if bands < 3 else 3, keep_alpha=True), deep)


@pytest.mark.parametrize("follows_the_pixels", [False, True])
def test_a_sixteen_bit_png_is_turned_upright(follows_the_pixels):
    deep = PIXELS * np.uint16(256)
    exif = Image.Exif()
    exif[274] = 6
    chunks = list(png.Reader(bytes=png_of(np.rot90(deep))).chunks())
    chunks.insert(-1 if follows_the_pixels else 1, (b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0")))
    png.write_chunks(file := io.BytesIO(), chunks)
    np.testing.assert_array_equal(fed(file.getvalue()), deep)


def test_the_bits_that_a_file_states_give_its_white(tmp_path):
    twelve = np.uint16([[0, 1001, 4095]])
    tifffile.imwrite(tmp_path / "a.tif", twelve, extratags=[(281, "H", 1, 4095)])
    for source in (tmp_path / "a.tif", png_of(twelve, sBIT=b"\x0c")):
        assert fed(source, 1).ravel().tolist() == [0, 16020, 65535]
        assert fed(source, 1, full_scale=2000).ravel().tolist() == [0, 1001, 4095]
    # These are scaled already, however dark they are.
    for scaled in (np.uint16([[0, 16020, 65535]]), np.uint16([[0, 1600, 3201]])):
        np.testing.assert_array_equal(fed(png_of(scaled, sBIT=b"\x0c"), 1)[..., 0], scaled)
    tifffile.imwrite(tmp_path / "a.tif", twelve // 2, extratags=[(281, "H", 1, 2050)])
    assert fed(tmp_path / "a.tif", 1).max() == 2047


def test_packed_twelve_bits_are_white_at_4095(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.uint8([[0xFF, 0xF0, 0x00]]))
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        for name, value in (("ImageWidth", 2), ("BitsPerSample", 12), ("ImageDescription", "packed")):
            file.pages[0].tags[name].overwrite(value)
    assert fed(tmp_path / "a.tif", 1).ravel().tolist() == [65535, 0]


@pytest.mark.parametrize(("dtype", "white", "half"), [("u1", 255, 128), ("u2", 65535, 32768), ("f4", 1, 0.5)])
@pytest.mark.parametrize("channels", [1, 3])
def test_associated_alpha_is_divided_out(dtype, white, half, channels, tmp_path):
    pixels = np.full((5, 6, channels + 1), half, dtype)
    photometric = "rgb" if channels == 3 else "minisblack"
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric=photometric, extrasamples=["assocalpha"])
    found = np.asarray(read_image(tmp_path / "a.tif", channels, keep_alpha=True))
    assert found[0, 0].tolist() == [white] * channels + [half]
