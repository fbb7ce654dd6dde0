"""A saved result means what its input meant: its colours, its values, its gaps and its place on the Earth."""

import io
import struct
import subprocess
import sys
from dataclasses import replace

import numpy as np
import png
import pytest
import tifffile
import torch
from PIL import Image
from torch import nn
from torchvision.models.swin_transformer import SwinTransformerBlock

import swin_deploy
from swin_deploy import InputError
from swin_deploy.images.decode import read_image
from swin_deploy.images.header import Header
from swin_deploy.images.position import Position
from swin_deploy.serving.runners.finishing import Finisher
from swin_deploy.tasks.options import ResultOptions
from swin_deploy.tasks.result_files import possible_endings
from swin_deploy.tasks.result_size import check_result_size
from tests.images.test_colour import ADOBE, GREY, PICTURE, PIXELS, PRESS, encoded, png_of, shown

# UTM zone 33 north, with pixels of 10 metres.
KEYS = (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32633)
GEO_TAGS = [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, 500000, 4000000, 0)), (34735, "H", 16, KEYS)]


class Known(nn.Module):
    """`head(image)`, to which a Swin block adds almost nothing."""

    def __init__(self, head, channels):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Conv2d(channels, 16, 4, 4)
        self.block = SwinTransformerBlock(16, 2, [4, 4], [0, 0])
        self.head = head

    def forward(self, image):
        return self.head(image + 1e-9 * self.block(self.stem(image).permute(0, 2, 3, 1)).mean((1, 2, 3), True))


HEADS = {
    "nearest": ("image", 3, lambda x: nn.functional.interpolate(x, scale_factor=2)),
    "bilinear": ("image", 3, lambda x: nn.functional.interpolate(x, scale_factor=4, mode="bilinear")),
    "four": ("image", 4, lambda x: x),
    "mask": ("segmentation", 3, lambda x: torch.cat([x[:, :1], 1 - x[:, :1]], 1)),
    "regions": ("regions", 3, lambda x: 20 * (x - 0.5)),
    "depth": ("depth", 3, lambda x: x[:, :1] + 1),
}


@pytest.fixture(scope="module")
def known(shared_folder):
    def bundle(name):
        task, channels, head = HEADS[name]

        def export(folder):
            swin_deploy.export(Known(head, channels).eval(), folder / "bundle", task=task, size=16, mean=0, std=1)

        return shared_folder(("known", name), export) / "bundle"

    return bundle


@pytest.fixture
def saved(known, tmp_path):
    """The bytes of each file that a result is saved in, by its ending."""

    def save(name, source, full_scale=None):
        if isinstance(source, bytes):
            (tmp_path / "input").write_bytes(source)
            source = tmp_path / "input"
        runner = swin_deploy.load(known(name), threads=1)
        finisher = Finisher(runner, replace(runner.manifest.preprocessing, full_scale=full_scale), ResultOptions())
        (finished,) = finisher.run([(source, source)])
        assert not finished.error
        files = {}
        for ending, write in finished.result.files().items():
            write(file := io.BytesIO())
            files[ending] = file.getvalue()
        assert set(files) <= set(possible_endings(finisher.task, source))
        return files

    return save


def tiff_of(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def twice(pixels):
    return np.asarray(pixels).repeat(2, 0).repeat(2, 1)


@pytest.mark.parametrize(("mode", "profile"), [("RGB", ADOBE), ("P", ADOBE), ("L", GREY)], ids=["RGB", "P", "L"])
def test_a_picture_keeps_its_values_and_its_profile(mode, profile, saved):
    image = PICTURE.convert(mode)
    result = opened(saved("nearest", encoded(image, "PNG", icc_profile=profile))[".png"])
    assert result.info["icc_profile"] == profile
    np.testing.assert_array_equal(result, twice(image.convert("L" if mode == "L" else "RGB")))


def test_a_cmyk_picture_looks_the_same(saved):
    data = encoded(PICTURE.convert("CMYK"), "JPEG", icc_profile=PRESS)
    result = opened(saved("nearest", data)[".png"])
    assert "icc_profile" not in result.info
    np.testing.assert_array_equal(result, twice(shown(data)))


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS * np.uint16(256)], ids=["8", "16"])
def test_a_picture_keeps_its_colour_chunks(pixels, saved):
    chunks = {"gAMA": struct.pack(">I", 100000), "cICP": bytes([9, 16, 0, 1]), "cHRM": bytes(range(32))}
    data = saved("nearest", png_of(pixels, ADOBE, **chunks))[".png"]
    assert chunks.items() <= {name.decode(): bytes(body) for name, body in png.Reader(bytes=data).chunks()}.items()
    assert opened(data).info["icc_profile"] == ADOBE
    np.testing.assert_array_equal(read_image(data, 3), twice(pixels))


@pytest.mark.parametrize(
    ("mode", "kind", "wanted"), [("L", "JPEG", "L"), ("LA", "PNG", "LA"), ("1", "PNG", "L"), ("L", "GIF", "L")]
)
def test_grey_stays_grey(mode, kind, wanted, saved):
    data = encoded(PICTURE.convert(mode), kind)
    result = opened(saved("nearest", data)[".png"])
    assert result.mode == wanted
    np.testing.assert_array_equal(result, twice(opened(data).convert(wanted)))


def test_a_fourth_band_is_alpha_only_if_it_was(saved):
    bands = np.dstack([PIXELS, PIXELS[::-1, :, 0]])
    page = tifffile.TiffFile(io.BytesIO(saved("four", tiff_of(bands))[".tif"])).pages[0]
    assert page.extrasamples == (0, 0, 0)
    np.testing.assert_array_equal(page.asarray(), bands)
    np.testing.assert_array_equal(opened(saved("four", png_of(bands))[".png"]), bands)


@pytest.mark.parametrize("factor", [np.uint8(1), np.uint16(257)])
def test_hidden_colours_leave_no_fringe(factor, saved):
    sprite = np.full((32, 32, 4), (0, 255, 0, 0), np.uint8)
    sprite[8:16, 4:12] = (200, 0, 0, 255)
    sprite[8:16, 20:28] = (0, 0, 200, 255)
    result = np.asarray(read_image(saved("bilinear", png_of(sprite * factor))[".png"], 3, keep_alpha=True))
    visible = result[result[..., 3] > 0, :3] / factor
    assert np.unique(visible, axis=0).tolist() == [[0, 0, 200], [200, 0, 0]]


@pytest.mark.parametrize(("dtype", "full_scale"), [("i2", None), ("i2", 1000), ("i4", 1000), ("f4", 1000)])
def test_signed_values_survive(dtype, full_scale, saved):
    scan = np.linspace(-1024, 3000, 20 * 30).reshape(20, 30).astype(dtype)
    result = tifffile.imread(io.BytesIO(saved("nearest", tiff_of(scan), full_scale)[".tif"]))
    assert result.dtype == dtype
    np.testing.assert_allclose(result, twice(scan), atol=0.01)


def test_whole_numbers_keep_their_levels(saved):
    scan = np.linspace(0, 4000, 20 * 30).reshape(20, 30).astype(np.uint16)
    for data, full_scale in ((tiff_of(scan), 1000), (tiff_of(scan, extratags=[(281, "H", 1, 4095)]), None)):
        np.testing.assert_array_equal(opened(saved("nearest", data, full_scale)[".png"]), twice(scan))
    np.testing.assert_array_equal(read_image(saved("nearest", data)[".png"], 1), twice(read_image(data, 1)))


@pytest.mark.parametrize(("dtype", "value"), [("f4", "nan"), ("f4", "-9999"), ("i2", "-32768"), ("u1", "0")])
def test_pixels_with_no_data_get_no_result(dtype, value, saved):
    ground = np.full((20, 30), 50, dtype)
    ground[5:9, 7:20] = float(value)
    missing = ground != 50
    data = tiff_of(ground, extratags=[(42113, "s", 0, value)])
    page = tifffile.TiffFile(io.BytesIO(saved("bilinear", data, 100)[".tif"])).pages[0]
    assert page.tags.valueof(42113) == value
    np.testing.assert_allclose(page.asarray(), twice(twice(ground)), atol=1e-3)
    np.testing.assert_array_equal(np.asarray(opened(saved("mask", data, 100)[".png"])) == 255, missing)
    np.testing.assert_array_equal(np.isnan(tifffile.imread(io.BytesIO(saved("depth", data, 100)[".tif"]))), missing)


def test_a_map_keeps_its_position(saved, tmp_path):
    data = tiff_of(PIXELS, extratags=GEO_TAGS)
    signed = tiff_of(-PIXELS[..., 0].astype(np.int16), extratags=GEO_TAGS)
    cases = [(name, data, 10) for name in ("mask", "depth", "regions")] + [("nearest", data, 5), ("nearest", signed, 5)]
    for name, source, side in cases:
        (file,) = saved(name, source).values()
        tags = tifffile.TiffFile(io.BytesIO(file)).pages[0].tags
        assert [tags.valueof(code) for code in (33550, 33922, 34735)] == [(side, side, 0), GEO_TAGS[1][3], KEYS]

    PICTURE.save(tmp_path / "a.jpg")
    (tmp_path / "a.jgw").write_text("2.0\r\n0.5\r\n0.25\r\n-2.0\r\n100.0\r\n200.0\r\n")
    assert saved("mask", tmp_path / "a.jpg")[".pgw"] == b"2.0\n0.5\n0.25\n-2.0\n100.0\n200.0\n"


def test_the_position_follows_a_turn_and_a_pixel_that_is_a_point(saved):
    turned = saved("mask", tiff_of(PIXELS, extratags=[*GEO_TAGS, (274, "H", 1, 6)]))
    # The upright image starts at the first pixel of the last stored row.
    matrix = tifffile.TiffFile(io.BytesIO(turned[".tif"])).pages[0].tags.valueof(34264)
    assert matrix[:8] == (0, 10, 0, 500000, 10, 0, 0, 4000000 - 240)
    keys = (34735, "H", 16, (*KEYS[:11], 2, *KEYS[12:]))
    points = (33922, "d", 12, (0, 0, 0, 7, 8, 0, 30, 20, 0, 9, 6, 0))
    tags = tifffile.TiffFile(io.BytesIO(tiff_of(PIXELS, extratags=[points, keys]))).pages[0].tags
    assert Position.of_tiff(tags).enlarged(2).tiff_tags()[0][3] == [0.5, 0.5, 0, 7, 8, 0, 60.5, 40.5, 0, 9, 6, 0]


def test_raw_outputs_are_never_those_of_a_shrunk_picture(known):
    runner = swin_deploy.load(known("nearest"))
    assert runner.predict(PIXELS[:16, :16])["output"].shape == (1, 3, 32, 32)
    with pytest.raises(InputError, match="Use `results`"):
        runner.predict(PIXELS)


@pytest.mark.parametrize(
    ("name", "header", "passes"),
    [
        ("nearest", Header((3024, 4032)), True),
        ("bilinear", Header((3024, 4032), 4, np.dtype("u2"), has_alpha=True), True),
        ("bilinear", Header((4000, 6000)), True),
        ("mask", Header((10000, 10000)), True),
        ("depth", Header((12240, 16320)), True),
        ("nearest", Header((16384, 16384), 1), False),
        ("bilinear", Header((5000, 5000), dtype=np.dtype("f4")), False),
        ("bilinear", Header((1, 300000)), False),
    ],
)
def test_the_limits_of_a_result(name, header, passes, known):
    runner = swin_deploy.load(known(name))
    task = Finisher(runner, runner.manifest.preprocessing, ResultOptions()).task
    try:
        check_result_size(task, runner.manifest.signature, header, "a", in_tiles=True)
    except InputError:
        assert not passes
    else:
        assert passes


CAPPED = """
import resource, sys, swin_deploy
runner = swin_deploy.load(sys.argv[1], threads=1)
runner.results(sys.argv[2])
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**27, used + 2**27))
for path in sys.argv[3:]:
    try:
        runner.results(path)
    except swin_deploy.InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_small_files_of_huge_images_are_refused_under_a_memory_cap(known, tmp_path):
    sizes = {"small": (8, 8), "huge": (16384, 16384), "thin": (2**20 + 1, 1), "allowed": (4000, 3000)}
    for name, (width, height) in sizes.items():
        with (tmp_path / name).open("wb") as file:
            png.Writer(width, height, greyscale=True, bitdepth=1).write_packed(file, [bytes(-(-width // 8))] * height)
    command = [sys.executable, "-c", CAPPED, known("bilinear"), *(tmp_path / name for name in sizes)]
    huge, thin, allowed = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert "its result would be 65536x65536" in huge
    assert "1,048,576 pixels on a side" in thin
    assert "not enough memory" in allowed


def test_a_missing_codec_costs_one_row(known, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS * np.uint16(257))
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        file.pages[0].tags["Compression"].overwrite(tifffile.COMPRESSION.JPEGXL)
    runner = swin_deploy.load(known("mask"))
    finisher = Finisher(runner, runner.manifest.preprocessing, ResultOptions())
    bad, good = finisher.run([(tmp_path / "a.tif", "a.tif"), (PIXELS, "b")])
    assert "a.tif" in str(bad.error)
    assert good.result
