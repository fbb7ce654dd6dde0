"""Our resize gives exactly Pillow's pixels."""

import io
import pickle

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.images.antialias import antialiased
from swin_deploy.images.decode import read_image
from swin_deploy.images.preprocess import resize
from swin_deploy.kernels import resampling_kernel

METHODS = [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC]


def noise(random, size):
    """Black and white in each band, which drives a cubic past both ends of the range, with greys between."""
    return random.integers(-255, 511, (*size, 3)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("method", METHODS)
def test_any_sizes(method):
    random = np.random.default_rng(0)
    for _ in range(300):
        rows, columns, height, width = (2 ** random.uniform(0, 7.5, 4)).astype(int).tolist()
        image = Image.fromarray(noise(random, (rows, columns)))
        expected = np.asarray(image.resize((width, height), method))
        np.testing.assert_array_equal(antialiased(image, (height, width), method), expected)


@pytest.mark.skipif(not resampling_kernel(), reason="the kernel does not run here")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("own", "size"),
    [((375, 500), (256, 341)), ((1001, 751), (224, 224)), ((19, 9001), (3, 2)), ((40, 64), (40, 200))],
)
def test_photographs_of_several_strips_take_the_kernel(own, size, method, monkeypatch):
    image = Image.fromarray(noise(np.random.default_rng(1), own))
    expected = np.asarray(image.resize(size[::-1], method))
    monkeypatch.delattr(Image.Image, "resize")
    np.testing.assert_array_equal(antialiased(image, size, method), expected)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_file_is_decoded_and_resized_with_no_copy_out_of_pillow(format, orientation, monkeypatch):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = io.BytesIO()
    Image.fromarray(noise(np.random.default_rng(3), (131, 150))).save(file, format, exif=exif)
    theirs = ImageOps.exif_transpose(Image.open(file))
    ours = read_image(file.getvalue(), 3)
    np.testing.assert_array_equal(ImageOps.exif_transpose(ours), theirs)  # No tag is left to turn it again.
    monkeypatch.delattr(Image.Image, "paste")
    np.testing.assert_array_equal(antialiased(ours, (50, 41), METHODS[1]), theirs.resize((41, 50), METHODS[1]))


def test_a_decoded_image_that_was_changed_in_place_or_pickled_is_resized_as_it_is_now():
    file = io.BytesIO()
    Image.fromarray(noise(np.random.default_rng(4), (60, 60))).save(file, "JPEG")
    image = read_image(file.getvalue(), 3)
    image.thumbnail((30, 30))
    for each in (image, pickle.loads(pickle.dumps(image))):
        np.testing.assert_array_equal(antialiased(each, (20, 20), METHODS[0]), image.resize((20, 20), METHODS[0]))


@pytest.mark.parametrize("habit", ["takes new memory", "decodes early"])
def test_a_pillow_that_does_not_decode_into_our_array_gives_the_picture_even_so(habit, monkeypatch):
    def take_new_memory(image):
        image.im = Image.new(image.mode, image.size).im

    def decode_early(image):
        image.load()
        return Image.Image.getexif(image)

    pixels = noise(np.random.default_rng(5), (20, 30))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 8
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", exif=exif)
    if habit == "takes new memory":
        monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", take_new_memory)
    else:
        monkeypatch.setattr(PngImagePlugin.PngImageFile, "getexif", decode_early)
    np.testing.assert_array_equal(read_image(file.getvalue(), 3), np.rot90(pixels))


def test_an_array_is_resized_as_its_picture_is():
    pixels = np.rot90(noise(np.random.default_rng(2), (90, 70)))
    expected = np.asarray(Image.fromarray(pixels).resize((32, 24), Image.Resampling.BICUBIC))
    np.testing.assert_array_equal(resize(pixels, (24, 32), Preprocessing("squash")), expected)
