import json
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
import timm.data
import torchvision
import transformers
from PIL import Image

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.errors import InputError
from swin_deploy.images.decode import read_image, white_level
from swin_deploy.images.files import find_images
from swin_deploy.images.preprocess import normalise, resize
from swin_deploy.images.synthetic import dead_leaves
from tests.models import hf_swin, load, saved, small_swin, timm_swin, torchvision_swin

PICTURE = Image.fromarray(dead_leaves(0, (30, 44), 3))
GRAY = PICTURE.convert("L")


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PICTURE.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "write", "expected"),
    [
        ("gray.PNG", GRAY.save, GRAY),
        ("cmyk.tif", PICTURE.convert("CMYK").save, PICTURE),
        ("alpha.png", PICTURE.convert("RGBA").save, PICTURE),
        ("palette.png", lambda path: PICTURE.quantize().save(path, transparency=bytes([9, 99])), PICTURE.quantize()),
        ("deep.png", Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257).save, GRAY),
        ("deep.tiff", Image.fromarray((np.asarray(GRAY).astype(np.uint16) * 257).astype(">u2")).save, GRAY),
        ("turned.png", turned, PICTURE),
        (
            "thumbnail.tif",
            lambda path: PICTURE.save(path, compression="tiff_lzw", save_all=True, append_images=[PICTURE.reduce(2)]),
            PICTURE,
        ),
    ],
)
def test_image_kinds(name, write, expected, tmp_path):
    write(tmp_path / name)
    pixels = np.asarray(read_image(find_images(tmp_path)[0], 3))
    if pixels.dtype != np.uint8:
        pixels = np.rint(pixels * (255 / white_level(pixels, None, name)))
    np.testing.assert_array_equal(pixels, expected.convert("RGB"))


def test_folders_as_people_keep_them(tmp_path):
    for name in ("a/b/1.JPG", "a/._1.JPG", "2.jpeg", "notes.txt", "Thumbs.db", ".cache/3.png", "dir.png/4.webp"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert [str(path.relative_to(tmp_path)) for path in find_images(tmp_path)] == [
        "2.jpeg",
        "a/b/1.JPG",
        "dir.png/4.webp",
    ]
    with pytest.raises(InputError, match=r"Cannot read the image .*2\.jpeg"):
        read_image(tmp_path / "2.jpeg", 3)


def theirs_and_ours(library, folder):
    if library == "timm":
        settings = timm.data.resolve_data_config(timm.get_pretrained_cfg("swin_tiny_patch4_window7_224").to_dict())
        return timm.data.create_transform(**settings), load(saved(timm_swin(), folder / "m.pth"))
    if library == "torchvision":
        return torchvision.models.Swin_T_Weights.DEFAULT.transforms(), load(torchvision_swin())
    if library == "squashed":
        processor = transformers.ViTImageProcessorPil(image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.4], resample=3)
    else:
        processor = transformers.BitImageProcessorPil(size={"shortest_edge": 256})
    hf_swin().save_pretrained(folder)
    processor.save_pretrained(folder)
    return lambda image: processor(image)["pixel_values"][0], load(folder)


@pytest.mark.parametrize("library", ["timm", "torchvision", "squashed", "cropped"])
def test_preprocessing_is_the_sources_own(library, tmp_path):
    transform, checkpoint = theirs_and_ours(library, tmp_path)
    settings = checkpoint.spec.preprocessing
    for size in ((375, 500), (333, 251), (100, 101), (224, 224)):
        image = Image.fromarray(dead_leaves(1, size, 3))
        ours = normalise(resize(image, (224, 224), settings)[None], settings)[0]
        np.testing.assert_allclose(ours, transform(image), atol=1e-5)


PROCESSORS = {
    "squash, then crop": ("DeiT", {}),
    "oblong frame": ("ViT", {"size": {"height": 260, "width": 301}, "do_center_crop": True, "crop_size": 224}),
    "oblong crop": ("Bit", {"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 192}}),
    "crop_pct": ("ConvNext", {"size": {"shortest_edge": 224}, "crop_pct": 0.9}),
    "crop_pct at 384": ("ConvNext", {"size": {"shortest_edge": 384}}),
    "levels": ("ViT", {"do_rescale": False, "image_mean": [120.0] * 3, "image_std": [60.0] * 3}),
}


def assert_same_pixels(transform, spec):
    for size in ((375, 500), (333, 251), (100, 101), (90, 400)):
        image = Image.fromarray(dead_leaves(1, size, 3))
        ours = normalise(resize(image, spec.size, spec.preprocessing)[None], spec.preprocessing)[0]
        np.testing.assert_allclose(ours, transform(image), atol=1e-5)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", PROCESSORS)
def test_pixels_equal_those_of_the_transformers_processor(name, nested, tmp_path):
    family, options = PROCESSORS[name]
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**options)
    hf_swin(depths=[1], num_heads=[1]).save_pretrained(tmp_path)
    (transformers.ViTImageProcessorPil() if nested else processor).save_pretrained(tmp_path)
    if nested:
        (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": processor.to_dict()}))
    assert_same_pixels(lambda image: processor(image)["pixel_values"][0], load(tmp_path).spec)


@pytest.mark.parametrize("fraction", [0.9, 1.0])
@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_pixels_equal_those_of_timm(mode, fraction, tmp_path):
    settings = {"input_size": (3, 224, 224), "crop_pct": fraction, "crop_mode": mode, "interpolation": "bicubic"}
    settings |= {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "swin", "pretrained_cfg": settings}))
    assert_same_pixels(timm.data.create_transform(**settings), load(saved(timm_swin(), tmp_path / "m.pth")).spec)


def test_a_processor_that_ours_cannot_follow(tmp_path):
    hf_swin(depths=[1], num_heads=[1]).save_pretrained(tmp_path)
    config = tmp_path / "preprocessor_config.json"
    config.write_text(json.dumps({"size": 224, "do_flip_channel_order": True}))
    with pytest.raises(InputError, match="do_flip_channel_order"):
        load(tmp_path, resize="squash")
    config.write_text(json.dumps({"size": {"shortest_edge": 224}, "do_normalize": "False"}))
    with pytest.raises(InputError, match="--resize"):
        load(tmp_path)
    assert load(tmp_path, resize="squash").spec.preprocessing.std == (1, 1, 1)


DEEP = np.random.RandomState(0).randint(0, 65536, (9, 11, 6)).astype(np.uint16)


def png_of(pixels, path):
    """Pillow cannot write 16-bit colour. Each byte is stored less the one of the pixel before it."""
    rows, columns, bands = pixels.shape
    raw = pixels.astype(">u2").view(np.uint8)
    lines = np.insert(np.diff(raw, axis=1, prepend=np.uint8(0)).reshape(rows, -1), 0, 1, axis=1)
    header = struct.pack(">IIBBBBB", columns, rows, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(lines.tobytes()), b"IEND")
    body = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)


def tiff_of(pixels, path, **options):
    tifffile.imwrite(path, pixels, **{"photometric": "minisblack"} | options)


@pytest.mark.parametrize(
    ("name", "channels", "write"),
    [
        ("rgb.png", 3, lambda path: png_of(DEEP[..., :3], path)),
        ("rgba.png", 3, lambda path: png_of(DEEP[..., :4], path)),
        ("rgba.png", 4, lambda path: png_of(DEEP[..., :4], path)),
        ("la.png", 1, lambda path: png_of(DEEP[..., :2], path)),
        ("rgb.tif", 3, lambda path: tiff_of(DEEP[..., :3], path, photometric="rgb")),
        ("mixed.tif", 6, lambda path: tiff_of(DEEP, path, planarconfig="contig", compression="zlib")),
        ("planes.tif", 6, lambda path: tiff_of(DEEP.transpose(2, 0, 1), path, planarconfig="separate")),
        ("pages.tif", 6, lambda path: tiff_of(DEEP.transpose(2, 0, 1), path)),
        (
            "turned.tif",
            6,
            lambda path: tiff_of(np.rot90(DEEP), path, planarconfig="contig", extratags=[(274, "H", 1, 6)]),
        ),
        ("rows.tif", 6, lambda path: tifffile.imwrite(path, DEEP)),
        ("hwc.npy", 6, lambda path: np.save(path, DEEP)),
        ("chw.npy", 6, lambda path: np.save(path, DEEP.transpose(2, 0, 1))),
        ("plane.npy", 1, lambda path: np.save(path, DEEP[..., 0])),
    ],
)
def test_every_bit_of_every_band_is_read(name, channels, write, tmp_path):
    write(tmp_path / name)
    np.testing.assert_array_equal(read_image(*find_images(tmp_path), channels), DEEP[..., :channels])


@pytest.mark.parametrize(
    ("name", "channels", "write", "cause"),
    [
        ("rgb.png", 4, PICTURE.save, "has 3 channels, and the model takes 4"),
        ("grey.png", 6, GRAY.save, "has 1 channel,"),
        ("bands.tif", 3, lambda path: tiff_of(DEEP[..., :4], path, planarconfig="contig"), "has 4 channels"),
        ("stack.tif", 3, lambda path: tiff_of(DEEP.transpose(2, 0, 1)[:2], path), "2 pages"),
        ("holes.npy", 1, lambda path: np.save(path, np.full((9, 9), np.nan)), "finite"),
        ("objects.npy", 1, lambda path: np.save(path, np.array([[{}]])), "Cannot read"),
        ("huge.pgm", 1, lambda path: path.write_bytes(b"P5 20000 20000 255 "), "limit is 268,435,456 pixels"),
    ],
)
def test_images_that_are_refused(name, channels, write, cause, tmp_path):
    write(tmp_path / name)
    with pytest.raises(InputError, match=cause):
        read_image(tmp_path / name, channels)


@pytest.mark.filterwarnings("error")
def test_two_hundred_megapixels(tmp_path):
    limit = Image.MAX_IMAGE_PIXELS
    Image.new("L", (16320, 12240), 77).save(tmp_path / "phone.jpg")
    assert read_image(tmp_path / "phone.jpg", 1).getpixel((16319, 12239)) == 77
    assert limit == Image.MAX_IMAGE_PIXELS


def test_a_pgms_own_white_level_is_not_applied_twice(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 2 1 4095 " + struct.pack(">HH", 1000, 4095))
    assert read_image(tmp_path / "a.pgm", 1).max() == 65535
    assert read_image(tmp_path / "a.pgm", 1, stretch=False).ravel().tolist() == [1000, 4095]


def test_a_satellite_model_is_gated_and_scored_on_real_bands(tmp_path, cli):
    (tmp_path / "data/0").mkdir(parents=True)
    np.save(tmp_path / "data/0/a.npy", DEEP.astype(np.float32) / 7)
    tiff_of(DEEP // 7, tmp_path / "data/0/b.tif", planarconfig="contig")
    (tmp_path / "data/notes.txt").touch()
    arguments = ("export", "--model", saved(small_swin(in_chans=6), tmp_path / "m.pth"), "--size", 32)
    arguments += ("--check-data", tmp_path / "data", "--output", tmp_path / "b")
    assert "State the value of white with --full-scale" in cli(*arguments, status=2).stderr
    assert "Skipped 1 entries that were not read as images: 1 .txt" in cli(*arguments, "--full-scale", 10000).stdout
    assert "--full-scale" not in cli("predict", tmp_path / "b", tmp_path / "data").stderr
    assert "14% of the full scale" in cli("predict", tmp_path / "b", tmp_path / "data", "--full-scale", 65535).stderr


def test_a_part_of_a_folder_that_cannot_be_seen_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "a.png").touch()
    (tmp_path / "dogs").symlink_to(tmp_path / "gone")
    with pytest.raises(InputError, match="dogs is a dangling link"):
        find_images(tmp_path)
    (tmp_path / "gone").mkdir()
    scandir = os.scandir

    def as_another_user(path):  # Modes do not stop root.
        if Path(path).name == "gone":
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", as_another_user)
    with pytest.raises(InputError, match="gone: Permission denied"):
        find_images(tmp_path)


def test_fit_pads_with_zeros_after_normalisation():
    settings = Preprocessing("fit")
    tensor = normalise(resize(PICTURE, (64, 88), settings)[None], settings)[0]
    assert tensor[:, 59].any()
    assert not tensor[:, 60:].any()
