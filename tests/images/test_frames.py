"""A file of several pictures is refused, and one picture with its thumbnails or its bands is read."""

import io
import struct

import numpy as np
import pytest
import tifffile
from PIL import Image, features

from swin_deploy.errors import InputError
from swin_deploy.images.decode import read_image

PAGES = np.random.RandomState(0).randint(0, 256, (3, 20, 30), np.uint8)
FRAMES = [Image.fromarray(page) for page in PAGES]


def saved(path, first, *others, **options):
    first.save(path, save_all=True, append_images=others, **options)
    return path


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "avif", "tif"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_an_animation_is_refused_in_every_form(suffix, mode, tmp_path):
    if suffix == "avif" and not features.check("avif"):
        pytest.skip("this Pillow has no AVIF")
    path = saved(tmp_path / f"a.{suffix}", *(frame.convert(mode) for frame in FRAMES))
    with Image.open(path) as opened:
        for source in (path, path.read_bytes(), opened, Image.open(io.BytesIO(path.read_bytes()))):
            with pytest.raises(InputError, match=r"frames|3 pages"):
                read_image(source, 3)
        assert read_image(opened.copy(), 3).size == (30, 20)
        opened.seek(1)
        assert read_image(opened, 3).size == (30, 20)


@pytest.mark.parametrize(
    "options",
    [
        {"photometric": "minisblack"},
        {"photometric": "minisblack", "metadata": None},
        {"photometric": "minisblack", "metadata": None, "volumetric": True, "tile": (16, 16, 16)},
        {"imagej": True, "metadata": {"axes": "ZYX"}},
        {"ome": True, "metadata": {"axes": "TYX"}},
    ],
)
def test_three_grey_pages_are_not_colours(options, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PAGES, **options)
    with pytest.raises(InputError, match="3 pages"):
        read_image(tmp_path / "a.tif", 3)


@pytest.mark.parametrize("size", [(30, 20), (20, 30), (27, 18), (10, 10), (45, 30)])
def test_a_page_of_another_kind_is_not_passed_over(size, tmp_path):
    with pytest.raises(InputError, match="2 pages"):
        read_image(saved(tmp_path / "a.tif", FRAMES[0], FRAMES[1].resize(size).convert("RGB")), 3)


@pytest.mark.parametrize("kind", ["imagej", "ome", "shaped"])
def test_pages_that_the_file_calls_channels_are_bands(kind, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PAGES, photometric="minisblack", metadata={"axes": "CYX"}, **{kind: True})
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif", 3), PAGES.transpose(1, 2, 0))


def test_previews_and_pyramids_are_not_frames(tmp_path):
    first = FRAMES[0].convert("RGB")
    phone = saved(tmp_path / "a.jpg", first, FRAMES[1].convert("RGB"), format="MPO")
    pyramid = saved(tmp_path / "a.tif", first, first.reduce(2), first.reduce(4), first.reduce(7))
    for path in (phone, pyramid, saved(tmp_path / "a.gif", first)):
        with Image.open(path) as opened:
            for source in (path, opened):
                np.testing.assert_array_equal(read_image(source, 3), opened.convert("RGB"))


@pytest.mark.parametrize("frame", [FRAMES[0], FRAMES[0].convert("RGB"), Image.fromarray(PAGES[0] * np.uint16(257))])
def test_a_stream_of_pnm_frames_is_refused(frame):
    frame.save(file := io.BytesIO(), "PPM")
    read_image(file.getvalue() + b"\n", 3)
    with pytest.raises(InputError, match="frames"):
        read_image(2 * file.getvalue(), 3)


def test_a_stereo_pair_is_refused(tmp_path):
    path = saved(tmp_path / "a.jpg", *FRAMES[:2], format="MPO")
    with Image.open(path) as opened:
        size = opened.mpinfo[0xB002][1]["Size"]
    disparity = 0x020002
    path.write_bytes(path.read_bytes().replace(struct.pack("<LL", 0, size), struct.pack("<LL", disparity, size), 1))
    with pytest.raises(InputError, match="frames"):
        read_image(path, 3)
