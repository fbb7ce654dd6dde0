"""Maps: results that rasterio reads in the right place, gaps that stay gaps, windows, and seams."""

import json
import sys

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.errors import NotGeoreferencedWarning
from rasterio.rpc import RPC
from rasterio.transform import RPCTransformer
from rasterio.warp import transform

import swin_deploy
from swin_deploy import InputError
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.images import limits
from swin_deploy.images.crs import on_earth
from swin_deploy.images.decode import read_for_model
from swin_deploy.images.opening import header_of
from swin_deploy.images.tiles import tiles_of
from swin_deploy.tasks import Detection, Mask, Picture
from swin_deploy.tasks.run_lengths import Patch, decode_mask, decode_patch, encode_mask, encode_patch
from swin_deploy.tasks.seams import Seams
from tests.tasks.test_geometry import signature
from tests.trained.shapes import scene

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

UTM = {"crs": "EPSG:32633", "transform": Affine(10, 0, 500000, 0, -10, 4000000)}
TURNED = Affine(8, 6, 500000, 6, -8, 4000000)
CUSTOM = rasterio.CRS.from_proj4("+proj=laea +lat_0=47 +lon_0=9 +ellps=GRS80 +units=m")
POINTS = [GroundControlPoint(y, x, *TURNED @ (x, y)) for y, x in ((0, 0), (0, 30), (20, 0), (20, 30))]
CAMERA = RPC(
    **{"height_off": 100, "height_scale": 50, "lat_off": 47, "lat_scale": 0.01, "long_off": 9, "long_scale": 0.01},
    **{"line_off": 10, "line_scale": 10, "samp_off": 15, "samp_scale": 15},
    **{"line_num_coeff": [0, 0, -1] + [0] * 17, "samp_num_coeff": [0, 1] + [0] * 18},
    **dict.fromkeys(("line_den_coeff", "samp_den_coeff"), [1] + [0] * 19),
)
PIXELS = np.random.default_rng(0).integers(1, 255, (20, 30, 3), np.uint8)
GAP = np.zeros((20, 30), bool)
GAP[5:9, 7:20] = True


def write_map(path, pixels, mask=None, tags=None, **options):
    height, width, count = pixels.shape
    layout = {"driver": "GTiff", "height": height, "width": width, "count": count, "dtype": pixels.dtype}
    with rasterio.open(path, "w", **layout | options) as file:
        file.update_tags(**tags or {})
        file.write(pixels.transpose(2, 0, 1))
        if mask is not None:
            file.write_mask(mask)
    return path


def doubled(source, folder, format=None):
    """The file of a picture of twice the size."""
    decoded = read_for_model(source, source, 3, None)
    picture = Picture(np.asarray(decoded.image).repeat(2, 0).repeat(2, 1), header=decoded.header)
    files = picture.files(format)
    for ending, write in files.items():
        with (folder / f"result{ending}").open("wb") as file:
            write(file)
    return folder / f"result{next(iter(files))}"


def landscape(rows=3, columns=4):
    """Scenes side by side, which tiles cut anywhere."""
    return np.vstack([np.hstack([scene(10 * y + x).pixels for x in range(columns)]) for y in range(rows)])


@pytest.mark.parametrize("format", [None, "png"])
@pytest.mark.parametrize(
    "place",
    [UTM, UTM | {"transform": TURNED}, UTM | {"crs": CUSTOM}, UTM | {"tags": {"AREA_OR_POINT": "Point"}}],
    ids=["north", "turned", "custom", "point"],
)
def test_an_upscaled_map_lies_where_its_image_did(place, format, tmp_path):
    with rasterio.open(doubled(write_map(tmp_path / "a.tif", PIXELS, **place), tmp_path, format)) as result:
        assert result.crs == place["crs"]
        assert result.transform.almost_equals(place["transform"] @ Affine.scale(0.5))
        np.testing.assert_array_equal(result.read()[:, ::2, ::2], PIXELS.transpose(2, 0, 1))
        assert format or (result.block_shapes[0], result.compression.name) == ((256, 256), "deflate")


@pytest.mark.parametrize("kind", ["Area", "Point"])
def test_control_points_follow_the_scale(kind, tmp_path):
    source = write_map(tmp_path / "a.tif", PIXELS, tags={"AREA_OR_POINT": kind}, gcps=POINTS, crs=CUSTOM)
    with rasterio.open(source) as image:
        stated, _ = image.gcps
    for format in (None, "png"):
        with rasterio.open(doubled(source, tmp_path, format)) as result:
            points, crs = result.gcps
        assert crs == CUSTOM
        assert [(p.row, p.col, p.x, p.y) for p in points] == [(2 * p.row, 2 * p.col, p.x, p.y) for p in stated]


def test_a_camera_follows_the_scale(tmp_path):
    source = write_map(tmp_path / "a.tif", PIXELS, rpcs=CAMERA)
    with rasterio.open(doubled(source, tmp_path)) as result:
        camera = result.rpcs
    with RPCTransformer(camera) as ours, RPCTransformer(CAMERA) as theirs:
        np.testing.assert_allclose(ours.xy(6, 8, offset="ul"), theirs.xy(3, 4, offset="ul"), atol=1e-7, rtol=0)
    with pytest.raises(InputError, match="RPCs"):
        doubled(source, tmp_path, "png")


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_side_files_place_an_image(name, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / name)
    world = "\ufeff8,0\r\n6\r\n6\r\n-8\r\n500007\r\n3999999\r\n"
    (tmp_path / "a.wld").write_text(world)
    (tmp_path / "a.prj").write_text(rasterio.CRS.from_epsg(32633).to_wkt(version="WKT1_ESRI"))
    with rasterio.open(doubled(tmp_path / name, tmp_path)) as result:
        assert (result.crs.to_epsg(), result.transform) == (32633, TURNED @ Affine.scale(0.5))

    gdal_file = tmp_path / f"{name}.aux.xml"
    gdal_file.write_text("<PAMDataset><SRS>EPSG:3857</SRS><GeoTransform>1, 2, 0, 3, 0, -4</GeoTransform></PAMDataset>")
    with rasterio.open(doubled(tmp_path / name, tmp_path)) as result:
        assert (result.crs.to_epsg(), result.transform) == (3857, Affine(1, 0, 1, 0, -2, 3))

    gdal_file.write_text("<PAMDataset><GeoTransform>1, 2</GeoTransform></PAMDataset>")
    with pytest.raises(InputError, match=r"aux\.xml is damaged"):
        doubled(tmp_path / name, tmp_path)


@pytest.mark.parametrize("left_out", ["GeoJP2", "GMLJP2"])
def test_the_position_of_a_jpeg_2000_file_is_not_dropped_in_silence(left_out, tmp_path):
    source = tmp_path / "a.jp2"
    Image.fromarray(PIXELS).save(source)
    assert doubled(source, tmp_path).suffix == ".png"
    write_map(source, PIXELS[..., :1], driver="JP2OpenJPEG", **UTM, **{left_out: "NO"})
    with pytest.raises(InputError, match="gdal_translate"):
        doubled(source, tmp_path)


def test_without_rasterio_the_position_is_kept_or_the_extra_is_named(tmp_path, monkeypatch):
    source = write_map(tmp_path / "a.tif", PIXELS, ~GAP, **UTM | {"crs": CUSTOM})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "rasterio", None)
        np.testing.assert_array_equal(read_for_model(source, source, 3, None).missing, GAP)
        saved = doubled(source, tmp_path)
        with pytest.raises(swin_deploy.SwinDeployError, match=r"pip install .*\[maps\]"):
            doubled(source, tmp_path, "png")
    with rasterio.open(saved) as result:
        assert (result.crs, result.res) == (CUSTOM, (5, 5))


@pytest.mark.parametrize(
    ("place", "corner"),
    [
        ({"crs": "EPSG:4326", "transform": Affine(0.1, 0, 9, 0, 0.1, 47)}, (9, 47)),
        ({"crs": "EPSG:4326", "transform": Affine(0.1, 0, 200, 0, -0.1, 47)}, (-160, 47)),
        ({"crs": UTM["crs"], "gcps": POINTS}, (15, 36.1447181)),
        ({"rpcs": CAMERA}, (9 - 0.01 * 15.5 / 15, 47.0105)),
    ],
)
def test_outlines_run_anticlockwise_in_longitudes_and_latitudes(place, corner, tmp_path):
    position = header_of(write_map(tmp_path / "a.tif", PIXELS, **place), 3).position
    with on_earth(position.tiff_tags()) as convert:
        (geometry,) = convert([[[np.array([(0, 0), (5, 0), (0, 5), (0, 0)])]]])
    ((first, second, third, _),) = np.array(geometry["coordinates"])
    np.testing.assert_allclose(first, corner, atol=1e-6, rtol=0)
    assert np.linalg.det([second - first, third - first]) > 0


@pytest.mark.parametrize("place", [{"transform": TURNED}, {"crs": UTM["crs"], "gcps": POINTS[:1]}])
def test_a_position_that_does_not_reach_the_earth_is_refused(place, tmp_path):
    position = header_of(write_map(tmp_path / "a.tif", PIXELS, **place), 3).position
    with pytest.raises(ValueError, match=r"no coordinate system|Not enough points"), on_earth(position.tiff_tags()):
        pass


def test_a_png_is_refused_for_a_picture_whose_gaps_it_would_lose():
    with pytest.raises(InputError, match="cannot hold"):
        Picture(PIXELS, missing=GAP).to_bytes("png")


def with_gap(way, path, pixels, gap):
    """A map whose gap is marked in one of the ways that GDAL has."""
    if way == "value":
        return write_map(path, np.where(gap[..., None], 0, pixels.clip(1)), nodata=0, **UTM)
    spoilt = np.where(gap[..., None], np.uint8([255, 0, 0]), pixels.clip(1))
    if way == "alpha":
        return write_map(path, np.dstack([spoilt, ~gap * np.uint8(255)]), photometric="RGB", alpha="YES", **UTM)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=way == "mask"):
        return write_map(path, spoilt, ~gap, tiled=True, blockxsize=16, blockysize=16, compress="lzw", **UTM)


@pytest.mark.parametrize("way", ["value", "alpha", "mask", "side file"])
def test_each_mark_of_no_data_gives_the_model_the_same_pixels(way, tmp_path):
    source = with_gap(way, tmp_path / "a.tif", np.full_like(PIXELS, 90), GAP)
    decoded = read_for_model(source, source, 3, None)
    np.testing.assert_array_equal(decoded.missing, GAP)
    assert (decoded.covered() == 90).all()


def test_one_band_can_mark_a_gap_unless_the_value_is_an_ordinary_level(tmp_path):
    for dtype, value, wanted in (("i2", -9999, GAP), ("f4", np.finfo("f4").min, GAP), ("u2", 0, None)):
        pixels = PIXELS.astype(dtype)
        pixels[GAP, 1] = value
        source = write_map(tmp_path / "a.tif", pixels, nodata=value, compress="zstd", **UTM)
        np.testing.assert_array_equal(read_for_model(source, source, 3, 255).missing, wanted)


def test_bands_are_picked_and_ordered(bundles, cli, tmp_path):
    pixels = scene(0).pixels
    source = write_map(tmp_path / "a.tif", np.dstack([pixels[..., ::-1], pixels[..., :2] // 2]), **UTM)
    runner = swin_deploy.load(bundles().path)
    np.testing.assert_array_equal(runner.results(source, bands=[3, 2, 1])[0].logits, runner.results(pixels)[0].logits)
    for bands, cause in (("1,2,6", "has only 5"), ("1,2", "takes 3"), ("0,1,2", "greater than"), ("r,g,b", "integer")):
        assert cause in cli("predict", bundles().path, source, "--bands", bands, status=2).output


@pytest.mark.slow
def test_a_bundle_is_checked_on_its_bands_and_keeps_them(bundles, checkpoint_file, cli, tmp_path):
    pixels = scene(0).pixels
    (scenes := tmp_path / "scenes").mkdir()
    source = write_map(scenes / "a.tif", np.dstack([pixels[..., :2] // 2, pixels[..., ::-1]]), **UTM)
    assert "--bands" in cli("verify", bundles().path, "--data", scenes, status=2).output
    cli("verify", bundles().path, "--data", scenes, "--bands", "5,4,3")
    export = ["export", "--model", checkpoint_file, "--size", 32, "--check-data", scenes, "--output", tmp_path / "out"]
    assert "takes 3" in cli(*export, "--bands", "5,4", status=2).output
    cli(*export, "--bands", "5,4,3")
    runner = swin_deploy.load(tmp_path / "out")
    assert runner.manifest.format_version == 7
    np.testing.assert_array_equal(runner.preprocess(source), swin_deploy.load(bundles().path).preprocess(pixels))
    np.testing.assert_array_equal(runner.results(pixels, bands=[1, 2, 3])[0].logits, runner.results(source)[0].logits)


def test_rasterio_opens_no_other_file(tmp_path):
    other = write_map(tmp_path / "other.tif", PIXELS, **UTM)
    virtual = (
        '<VRTDataset rasterXSize="30" rasterYSize="20"><VRTRasterBand dataType="Byte" band="1"><SimpleSource>'
        f"<SourceFilename>{other}</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>"
    )
    (tmp_path / "virtual.tif").write_text(virtual)
    masked = write_map(tmp_path / "masked.tif", PIXELS, **UTM)
    (tmp_path / "masked.tif.msk").write_text(virtual)
    pointing = write_map(tmp_path / "pointing.tif", PIXELS, tags={"ns": "OVERVIEWS", "OVERVIEW_FILE": other}, **UTM)
    for source in (tmp_path / "virtual.tif", masked, pointing):
        with pytest.raises(InputError, match="Cannot read the image"):
            read_for_model(source, source, 3, None)
    odd = other.rename(tmp_path / "zip:a!b?\udce9.tif")
    for source in (odd, odd.read_bytes()):
        np.testing.assert_array_equal(read_for_model(source, "a", 3, None).image, PIXELS)


def test_a_mask_marks_its_gaps_in_a_png_too():
    data = Mask(np.where(GAP, 255, 1).astype(np.uint8), (), 2, missing=GAP).to_bytes()
    with pytest.warns(NotGeoreferencedWarning), rasterio.MemoryFile(data) as memory, memory.open() as result:
        np.testing.assert_array_equal(result.read_masks(1) == 0, GAP)


def test_a_mask_of_256_classes_keeps_a_value_for_no_data(tmp_path):
    header = header_of(write_map(tmp_path / "a.tif", PIXELS, **UTM), 3)
    data = Mask(np.full((20, 30), 255, np.uint8), (), 256, header=header).to_bytes()
    with rasterio.MemoryFile(data) as memory, memory.open() as result:
        assert result.read_masks().all()


def test_patches_have_the_run_lengths_of_whole_masks():
    random = np.random.default_rng(0)
    for _ in range(200):
        top, left, rows, columns = random.integers([0, 0, 1, 1], 4).tolist()
        size = (top + rows + int(random.integers(2)), left + columns + int(random.integers(2)))
        patch = Patch(random.random((rows, columns)) < random.random(), top, left)
        whole = patch.within(0, 0, size[1], size[0])
        assert encode_patch(patch, size) == encode_mask(whole)
        np.testing.assert_array_equal(decode_patch(encode_mask(whole)).within(0, 0, size[1], size[0]), whole)
    far = Patch(np.ones((2, 3), bool), 200_000, 250_000)
    assert decode_patch(encode_patch(far, (2**18, 2**18))).box == far.box


@pytest.mark.parametrize("overlap", [0, 8, None, 32])
@pytest.mark.parametrize("has_masks", [False, True])
def test_an_object_across_seams_is_found_once(overlap, has_masks):
    y, x = np.mgrid[:150, :200] + 0.5
    discs = [(20, 20, 6), (20, 64, 9), (62, 60, 12), (62, 82, 8), (100, 130, 44), (140, 30, 8), (30, 190, 9)]
    masks = [np.hypot(y - row, x - column) < radius for row, column, radius in discs]
    masks.append((abs(y - 100) < 4) & (x < 80))

    def seen(mask):
        patch = Patch(mask).trimmed()
        return Detection(1, "a", 0.9, patch.box, encode_mask(mask) if has_masks else None)

    seams = Seams((150, 200))
    for tile in tiles_of((150, 200), signature((64, 64)), Preprocessing("squash"), 1, overlap):
        seams.add(tile, [seen(mask[*tile.stretches]) for mask in masks if mask[*tile.stretches].any()])
    assert sorted(seams.detections(), key=lambda each: each.box) == sorted(map(seen, masks), key=lambda each: each.box)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "way"),
    [("upernet", "value"), ("dpt", "side file"), ("matting", "mask"), ("swinir", "alpha"), ("swinir", "value")],
)
def test_windows_give_the_result_of_the_whole_scene(name, way, trained_bundles, cli, tmp_path, monkeypatch):
    bundle = trained_bundles(name).path
    pixels = landscape(5, 3)[:300, :130]
    gap = np.zeros(pixels.shape[:2], bool)
    gap[100:200, 20:] = gap[230:, :70] = True
    if name == "swinir":  # Its tiles are small, and its result is twice as large.
        pixels = pixels[::2, ::3]
        gap = gap[::2, ::3]
    source = with_gap(way, tmp_path / "a.tif", pixels, gap)
    (whole,) = swin_deploy.load(bundle).results(source, tile=True)
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", pixels.size // 2)
    (row,) = json.loads(cli("predict", bundle, source, "--tile", "--save", tmp_path / "out", "--json").stdout)
    assert row["saved"] == [str(tmp_path / "out/a.tif")]
    for key, value in whole.to_dict().items():
        assert row[key] == (pytest.approx(value) if name in ("dpt", "matting") else value)
    with rasterio.open(row["saved"][0]) as result:
        scale = result.width // pixels.shape[1]
        assert (result.crs, result.transform) == (UTM["crs"], UTM["transform"] @ Affine.scale(1 / scale))
        np.testing.assert_array_equal(result.dataset_mask() == 0, gap.repeat(scale, 0).repeat(scale, 1))
        np.testing.assert_allclose(result.read().transpose(1, 2, 0), whole.raster().pixels, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("tile", [False, True])
def test_a_gap_does_not_spoil_its_neighbours(tile, trained_bundles, tmp_path):
    runner = swin_deploy.load(trained_bundles("upernet").path)
    pixels = landscape(2, 2) if tile else scene(3).pixels
    y, x = np.indices(pixels.shape[:2])
    gap = x + y < len(pixels) * 0.8
    intact, holed = runner.results([pixels, with_gap("mask", tmp_path / "a.tif", pixels, gap)], tile=tile)
    assert (holed.classes[gap] == 255).all()
    beside = ~gap & (x + y < len(pixels) * 0.8 + 12)
    assert (holed.classes == intact.classes)[beside].mean() > 0.95


@pytest.mark.slow
def test_a_scene_that_breaks_off_leaves_no_result(trained_bundles, cli, tmp_path):
    source = write_map(tmp_path / "a.tif", landscape(6, 1), compress="deflate", **UTM)
    with tifffile.TiffFile(source) as file:
        last = file.pages[0].dataoffsets[-1]
    source.write_bytes(source.read_bytes()[: last + 10])
    output = cli("predict", trained_bundles("upernet").path, source, "--tile", "--save", tmp_path / "out", status=2)
    assert "Cannot read the image" in output.output
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]


@pytest.mark.slow
def test_instances_of_a_scene_are_found_once_and_placed_on_the_earth(trained_bundles, cli, tmp_path):
    bundle = trained_bundles("mask_rcnn").path
    runner = swin_deploy.load(bundle)
    wanted = []
    for y, x in np.ndindex(2, 3):
        wanted += [
            (d.index, np.add(d.box, [64 * x, 64 * y] * 2))
            for d in runner.results(scene(10 * y + x).pixels)[0].detections
        ]
    pixels = landscape(2, 3)
    (found,) = runner.results(pixels, tile=True)
    matches = np.array(
        [[d.index == index and np.abs(box - d.box).max() < 6 for index, box in wanted] for d in found.detections]
    )
    assert (matches.sum(axis=0) == 1).all()
    assert len(found.detections) == len(wanted)

    output = tmp_path / "found.geojson"
    source = write_map(tmp_path / "a.tif", pixels, **UTM | {"transform": TURNED})
    for _ in range(2):  # It replaces its own file.
        cli("predict", bundle, source, "--tile", "--output", output)
    features = json.loads(output.read_text())["features"]
    assert [feature["properties"]["box"] for feature in features] == [list(each.box) for each in found.detections]
    for feature, detection in zip(features, found.detections, strict=True):
        (ring,) = feature["geometry"]["coordinates"]
        x, y = ~TURNED @ np.array(transform("EPSG:4326", UTM["crs"], *np.transpose(ring)))
        area = (x[1:] @ y[:-1] - x[:-1] @ y[1:]) / 2  # Rows run southwards, so this is positive if anticlockwise.
        assert area == pytest.approx(decode_mask(detection.mask).sum(), abs=0.1)
        np.testing.assert_allclose([x.min(), y.min(), x.max(), y.max()], decode_patch(detection.mask).box, atol=0.01)

    Image.fromarray(pixels).save(tmp_path / "plain.png")
    assert "no position" in cli("predict", bundle, tmp_path / "plain.png", "--output", output, status=2).output
    output.write_text('{"type": "FeatureCollection", "features": []}')
    assert "--overwrite" in cli("predict", bundle, source, "--output", output, status=2).output

    gap = np.zeros(pixels.shape[:2], bool)
    gap[:, 100:] = True
    (halved,) = runner.results(with_gap("mask", tmp_path / "b.tif", pixels, gap), tile=True)
    assert halved.detections
    assert not any(each.box[2] > 100 or each.mask_pixels()[gap].any() for each in halved.detections)
