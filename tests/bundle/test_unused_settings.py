"""A manifest states only the settings that its bundle reads."""

from dataclasses import replace
from pathlib import Path

import pytest

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.store import open_bundle

STORED = sorted(file.parent for file in Path(__file__).parent.rglob("manifest.json"))


def segmenter():
    return open_bundle(Path(__file__).parent / "released/fp32-segmenter").manifest


def test_a_segmenter_that_squashes_has_no_threshold_and_no_crop():
    document = segmenter().to_document()
    assert document["decoding"].keys() == {"form", "outputs", "classes", "tile_step", "reduce_labels", "cover"}
    assert document["preprocessing"].keys() >= {"resize", "interpolation", "mean", "std"}
    assert document["preprocessing"].keys().isdisjoint({"crop_fraction", "crop_offset", "shortest_edge", "trimap"})


def test_a_detector_keeps_its_threshold():
    manifest = segmenter()
    detector = replace(manifest, task="detection", decoding=replace(manifest.decoding, form="boxes", classes=1))
    assert detector.to_document()["decoding"].keys() == {"form", "outputs", "threshold", "tile_step"}


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_nothing_is_lost(folder):
    manifest = open_bundle(folder).manifest
    assert Manifest.from_document(manifest.to_document()) == manifest
