"""TIFFs give the pixels that were written, whichever library decodes them."""

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from swin_deploy.errors import InputError
from swin_deploy.images.decode import read_image


def ramp(dtype, shape=(6, 10)):
    """Distinct values that span the type's range."""
    low, high = (0, 1) if np.dtype(dtype).kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.linspace(low, high, np.prod(shape)).astype(dtype).reshape(shape)


def assert_reads_as(path, expected):
    expected = np.atleast_3d(expected)
    for source in (path, path.read_bytes()):
        np.testing.assert_array_equal(np.atleast_3d(np.asarray(read_image(source, expected.shape[2]))), expected)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image.tif"


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
def test_every_type_of_sample(dtype, byteorder, compression, path):
    tifffile.imwrite(path, ramp(dtype), byteorder=byteorder, compression=compression)
    assert_reads_as(path, ramp(dtype))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("dtype", ["u1", "u2", "u4"])
def test_every_orientation(dtype, orientation, path):
    positions = Image.fromarray(np.arange(60, dtype=np.uint8).reshape(6, 10))
    positions.getexif()[274] = orientation
    upright = np.asarray(ImageOps.exif_transpose(positions))
    tifffile.imwrite(path, ramp(dtype), extratags=[(274, "H", 1, orientation)])
    assert_reads_as(path, ramp(dtype).ravel()[upright])


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_zero_as_white_is_inverted(dtype, byteorder, path):
    tifffile.imwrite(path, ramp(dtype), photometric="miniswhite", byteorder=byteorder)
    assert_reads_as(path, np.iinfo(dtype).max - ramp(dtype))


@pytest.mark.parametrize("metadata", [None, {}])
@pytest.mark.parametrize("dtype", ["u1", "u2", "u4"])
def test_thumbnails_and_masks_are_passed_over(dtype, metadata, path):
    with tifffile.TiffWriter(path) as file:
        file.write(ramp(dtype)[::2, ::2], subfiletype=1, metadata=metadata)
        file.write(np.rot90(ramp(dtype)), metadata=metadata, extratags=[(274, "H", 1, 6)])
        file.write(np.ones((10, 6), bool), subfiletype=4, photometric="mask", metadata=metadata)
    assert_reads_as(path, ramp(dtype))


def test_an_image_stored_under_its_thumbnail(path):
    with tifffile.TiffWriter(path) as file:
        file.write(ramp("u1")[::2, ::2], subfiletype=1, subifds=1, metadata=None)
        file.write(ramp("u1"), metadata=None)
    assert_reads_as(path, ramp("u1"))


@pytest.mark.parametrize("fourth", ["unspecified", "assocalpha", "unassalpha"])
def test_a_four_band_model_gets_the_stored_values(fourth, path):
    tifffile.imwrite(path, ramp("u1", (6, 10, 4)), photometric="rgb", extrasamples=[fourth])
    assert_reads_as(path, ramp("u1", (6, 10, 4)))


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "f4"])
def test_grey_lzw_needs_no_further_package(dtype, path):
    Image.fromarray(ramp(dtype)).save(path, compression="tiff_lzw")
    assert_reads_as(path, ramp(dtype))


@pytest.mark.parametrize("mode", ["1", "P", "LA", "RGBA", "YCbCr"])
def test_pillows_own_modes(mode, path):
    Image.fromarray(ramp("u1", (6, 10, 3))).convert(mode).save(path, compression="tiff_lzw")
    assert_reads_as(path, Image.open(path).convert("RGB"))


@pytest.mark.parametrize("length", [4, 8, 100])
def test_a_truncated_file_is_named(length, path):
    tifffile.imwrite(path, ramp("u2"))
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=r"Cannot read the image .*image\.tif"):
        read_image(path, 1)
