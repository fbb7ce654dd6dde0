"""Panoptic segmentation and OneFormer, against transformers' own post-processing."""

import io
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import swin_deploy
from swin_deploy import InputError
from swin_deploy.bundle.decoding import Decoding
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.images.placement import Placement
from swin_deploy.making.options import GraphOptions, Overrides
from swin_deploy.making.whole.opening.modules import load_module
from swin_deploy.making.whole.opening.oneformer import as_oneformer
from swin_deploy.making.whole.opening.stuff import with_stuff
from swin_deploy.scoring.segments import TrueSegments
from swin_deploy.tasks import TASKS, Segment, Segments
from tests.serving.servers import served
from tests.trained import models
from tests.trained.shapes import CLASSES, scene

OUTPUTS = {"logits": "class_queries_logits", "masks": "masks_queries_logits"}
DECODINGS = {
    "MaskFormer": Decoding("mask-queries", OUTPUTS, 4),
    "Mask2Former": Decoding("mask-queries", OUTPUTS, 4, mask_side=384),
    "OneFormer": Decoding("oneformer-queries", OUTPUTS, 4),
}


def queries(seed):
    """Twelve masks that nearly share an image out, with classes of which some are sure."""
    torch.manual_seed(seed)
    fields = torch.nn.functional.interpolate(torch.randn(1, 12, 4, 4), (24, 32), mode="bicubic")
    masks = 8 * (fields - fields.topk(2, dim=1).values.mean(1, keepdim=True)) + torch.rand(1, 12, 1, 1)
    return SimpleNamespace(class_queries_logits=4 * torch.randn(1, 12, 5), masks_queries_logits=masks)


def task(name="panoptic", family="MaskFormer", labels=(), **changes):
    return TASKS[name](replace(DECODINGS[family], **changes), labels, Preprocessing("squash"), 0.5)


def arrays(outputs):
    return {name: output[0].numpy().copy() for name, output in vars(outputs).items()}


def processor(family):
    return getattr(transformers, f"{family}ImageProcessorPil")()


def assert_same_segments(ours, theirs):
    info = theirs["segments_info"]
    assert [(each.id, each.index) for each in ours.segments] == [(each["id"], each["label_id"]) for each in info]
    np.testing.assert_allclose([each.score for each in ours.segments], [each["score"] for each in info], atol=1e-4)
    assert (ours.ids == theirs["segmentation"].clamp(0).numpy()).mean() >= 0.999


def assert_same_instances(ours, theirs):
    info = sorted(theirs["segments_info"], key=lambda each: -each["score"])
    assert [each.index for each in ours.detections] == [each["label_id"] for each in info]
    for detection, each in zip(ours.detections, info, strict=True):
        assert detection.score == pytest.approx(each["score"], abs=1e-4)
        assert (detection.mask_pixels() == (theirs["segmentation"] == each["id"]).numpy()).mean() >= 0.999


@pytest.mark.parametrize("size", [(150, 233), (17, 21)])
@pytest.mark.parametrize("family", DECODINGS)
def test_segments_are_the_librarys(family, size):
    outputs = queries(0)
    (theirs,) = processor(family).post_process_panoptic_segmentation(outputs, 0.5, 0.5, 0.8, set(), [size])
    ours = task(family=family).decode(arrays(outputs), Placement(size, (96, 128), (96, 128)))
    assert 2 < len(ours.segments) < 12
    assert_same_segments(ours, theirs)


@pytest.mark.parametrize("seed", range(4))
def test_stuff_is_fused_and_no_two_segments_share_an_id(seed):
    """After it fuses, the library counts on from the fused id, so it is compared before fusing."""
    outputs = queries(seed)
    (apart,) = processor("MaskFormer").post_process_panoptic_segmentation(outputs, 0.5, 0.5, 0.8, set(), [(48, 64)])
    ours = task(stuff=(0, 1)).decode(arrays(outputs), Placement.filling((48, 64)))
    groups = {}
    for each in apart["segments_info"]:
        groups.setdefault((each["label_id"], each["label_id"] > 1 and each["id"]), []).append(each["id"])
    assert len(groups) < len(apart["segments_info"])
    assert [(each.id, each.index) for each in ours.segments] == [(n, key[0]) for n, key in enumerate(groups, 1)]
    for segment, ids in zip(ours.segments, groups.values(), strict=True):
        assert np.array_equal(ours.ids == segment.id, np.isin(apart["segmentation"], ids))
        assert segment.area == np.isin(apart["segmentation"], ids).sum()


def test_one_class_of_stuff_alone_is_fused_as_the_library_does():
    outputs = queries(1)
    outputs.class_queries_logits[..., 2] = 30
    (theirs,) = processor("MaskFormer").post_process_panoptic_segmentation(outputs, 0.5, 0.5, 0.8, {2}, [(48, 64)])
    ours = task(stuff=(2,)).decode(arrays(outputs), Placement.filling((48, 64)))
    assert len(theirs["segments_info"]) > len(ours.segments) == 1
    assert np.array_equal(ours.ids, theirs["segmentation"])


@pytest.mark.parametrize("family", DECODINGS)
def test_no_sure_query_leaves_every_pixel_empty(family):
    outputs = arrays(queries(0))
    outputs["class_queries_logits"][:] = 0
    result = task(family=family).decode(outputs, Placement.filling((8, 8)))
    assert (result.to_dict(), result.ids.any()) == ({"segments": []}, False)
    assert not task("instances", family).decode(outputs, Placement.filling((8, 8))).detections


@pytest.mark.parametrize("size", [(150, 233), (17, 21)])
def test_oneformers_instances_follow_its_own_rule(size):
    outputs = queries(0)
    library = processor("OneFormer")
    library.class_info_file = ""
    (theirs,) = library.post_process_instance_segmentation(outputs, target_sizes=[size])
    ours = task("instances", "OneFormer").decode(arrays(outputs), Placement(size, (96, 128), (96, 128)))
    assert len(ours.detections) > 2
    assert_same_instances(ours, theirs)


def test_parity_forgives_a_score_at_the_threshold_but_not_a_wrong_class():
    def measures(reference, outputs):
        return task().measures(task().compare(reference, outputs, Placement.filling((48, 64))))

    reference, tipped, wrong = (arrays(queries(0)) for _ in range(3))
    for outputs, score in ((reference, 0.51), (tipped, 0.49)):
        outputs["class_queries_logits"][:6] = np.log([score, 0.3, 0.7 - score, 1e-9, 1e-9])
    figures = measures(reference, tipped)
    assert figures["segments_matched"] < 80
    assert figures["segments_matched_without_ties"] == 100
    wrong["class_queries_logits"] = np.roll(reference["class_queries_logits"], 1, axis=1)
    assert measures(reference, wrong)["segments_matched_without_ties"] < 50


def write_truth(folder, answers, categories):
    """`answers` has each image's ids, and the segments_info for them."""
    (folder / "truth").mkdir()
    document = {"images": [], "annotations": [], "categories": categories}
    for number, (name, (ids, info)) in enumerate(answers.items(), 7):
        colours = np.stack([ids % 256, ids // 256 % 256, ids // 65536], axis=-1).astype(np.uint8)
        Image.fromarray(colours).save(folder / f"truth/{number}.png")
        document["images"].append({"id": number, "file_name": name})
        document["annotations"].append({"image_id": number, "file_name": f"{number}.png", "segments_info": info})
    (folder / "truth.json").write_text(json.dumps(document))
    return folder / "truth.json"


def test_panoptic_quality_by_cocos_rules(tmp_path):
    wanted = np.repeat([70000, 300, 5, 9, 0], 10)[None]
    info = [{"id": 70000, "category_id": 4}, {"id": 300, "category_id": 4}, {"id": 9, "category_id": 8}]
    info.append({"id": 5, "category_id": 4, "iscrowd": 1})
    categories = [{"id": 4, "name": "cat", "isthing": 1}, {"id": 8, "name": "sky", "isthing": 0}]
    file = write_truth(tmp_path, {"a.jpg": (wanted, info)}, categories)
    # A match of 0.8, a false cat, one in the crowd, sky that reaches into unlabelled pixels, and a cat in those.
    areas = {0: 2, 1: 8, 2: 5, 3: 15, 4: 14, 5: 6}
    found = np.repeat(list(areas), list(areas.values()))[None].astype(np.uint16)
    segments = tuple(Segment(n, int(n != 4), "", 1, areas[n], (0, 0, 0, 0)) for n in range(1, 6))
    truth = TrueSegments(task(labels=("sky", "cat")), [tmp_path / "a.jpg"], file)
    measures = truth.measures([truth.compare(0, Segments(found, segments))])
    assert measures == pytest.approx(
        {"panoptic_quality": 70, "segmentation_quality": 90, "recognition_quality": 75}
        | {"things_pq": 40, "stuff_pq": 100, "pq_of_cat": 40, "pq_of_sky": 100}
    )
    assert "does not fuse the stuff sky" in truth.notes[1]
    Image.new("RGB", (50, 1), "red").save(tmp_path / "truth/7.png")
    with pytest.raises(InputError, match="not those of its segments_info"):
        truth.compare(0, Segments(found, segments))


def test_stuff_is_named_by_label_index_or_range():
    loaded = replace(load_module(torch.nn.Conv2d(3, 3, 1), Overrides()), labels=("sky", "Tall_tree", "c", "d"))
    with pytest.raises(InputError, match="is for --task panoptic"):
        with_stuff(loaded, ["sky"])
    loaded = replace(loaded, task="panoptic", decoding=DECODINGS["MaskFormer"], stuff=(3,))
    assert with_stuff(loaded, None).decoding.stuff == (3,)
    assert with_stuff(loaded, ["tall tree", "2-3"]).decoding.stuff == (1, 2, 3)
    for classes in ({1, 2}, range(1, 3)):
        assert with_stuff(loaded, GraphOptions.take({"stuff": classes}).stuff).decoding.stuff == (1, 2)
    assert with_stuff(loaded, ["none"]).decoding.stuff == ()
    with pytest.raises(InputError, match="'2-4', which is no class"):
        with_stuff(loaded, ["2-4"])


@pytest.mark.thorough
def test_every_command_takes_a_panoptic_bundle(trained_bundles, scenes, tmp_path, cli):
    bundle = trained_bundles("mask2former", task="panoptic", stuff="background")
    assert bundle.manifest.format_version == 7
    assert {stage.status for stage in bundle.manifest.parity.stages if stage.check == "task"} == {"passed"}
    image = scene(1, (150, 225)).image
    library = models.processor("mask2former")
    with torch.no_grad():
        outputs = models.trained("mask2former")(**library(image, return_tensors="pt"))
    (theirs,) = library.post_process_panoptic_segmentation(outputs, 0.5, 0.5, 0.8, {0}, [(150, 225)])
    runner = swin_deploy.load(bundle, threads=1)
    assert len(theirs["segments_info"]) > 1
    assert_same_segments(runner.results(image)[0], theirs)
    assert not runner.results(image, threshold=1)[0].segments

    images = scenes / "images"
    arguments = ("predict", bundle.path, images, "--save", tmp_path / "ours", "--output", tmp_path / "ours.json")
    cli(*arguments, "--overlay")
    cli(*arguments)
    assert (tmp_path / "ours/more/a.overlay.png").exists()
    report = swin_deploy.verify(bundle, images, truth=tmp_path / "ours.json", min_accuracy=99)
    assert report.passed
    assert report.stages[-1].measures["panoptic_quality"] == 100
    cli("predict", bundle.path, images, "--output", tmp_path / "rows.csv")
    assert "pixels" in cli("predict", bundle.path, images).stdout
    assert "cannot run in tiles" in cli("predict", bundle.path, images, "--tile", status=2).stderr
    assert "task panoptic" in cli("portable", bundle.path, "--output", tmp_path / "a.onnx", status=2).stderr
    with served(bundle.path, cores=1) as client:
        answer = client.post("/predict", (images / "a.png").read_bytes(), {"Accept": "image/png"})
        assert np.array_equal(Image.open(io.BytesIO(answer.body)), Image.open(tmp_path / "ours/a.png"))
        assert client.post("/predict?threshold=1", (images / "a.png").read_bytes()).json["segments"] == []

    answers = {}
    for seed, name in enumerate(["a.png", "b.png", "more/a.png", "more/c.png"]):
        made = scene(seed, (96, 144))
        ids = (made.masks * np.arange(1, len(made.masks) + 1)[:, None, None]).sum(0)
        answers[name] = (ids, [{"id": n, "category_id": 10 + int(i)} for n, i in enumerate(made.indices, 1)])
    categories = [{"id": 10 + i, "name": name, "isthing": int(i > 0)} for i, name in enumerate(CLASSES)]
    truth = write_truth(tmp_path, answers, categories)
    cli(*arguments, "--annotations", truth)
    first = json.loads((tmp_path / "ours.json").read_text())["annotations"][0]
    assert (first["image_id"], first["file_name"]) == (7, "a.png")
    assert {each["category_id"] for each in first["segments_info"]} <= {10, 11, 12}
    cli("predict", bundle.path, images, "--output", truth, status=2)
    shown = cli("compare", bundle.path, bundle.path, "--data", images, "--truth", truth).stdout
    assert "panoptic quality" in shown
    cli("report", bundle.path, "--data", images, "--truth", truth, "--output", tmp_path / "page.html")
    assert "segments matched" in (tmp_path / "page.html").read_text()


@pytest.fixture(scope="module")
def oneformer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oneformer")
    torch.manual_seed(7)
    stages = [f"stage{number}" for number in range(1, 5)]
    swin = transformers.SwinConfig(embed_dim=16, depths=[1] * 4, num_heads=[1, 2, 4, 8], out_features=stages)
    widths = dict.fromkeys(("conv_dim", "mask_dim", "hidden_dim", "encoder_feedforward_dim", "dim_feedforward"), 32)
    layers = {"encoder_layers": 1, "decoder_layers": 2, "query_dec_layers": 1, "num_attention_heads": 2}
    config = transformers.OneFormerConfig(backbone_config=swin, num_labels=5, num_queries=12, **widths, **layers)
    model = transformers.OneFormerForUniversalSegmentation(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.mul_(8 if weight.ndim == 2 and ("mask_embed" in name or "class_embed" in name) else 1)
    (folder / "classes.json").write_text(json.dumps({i: {"name": f"c{i}", "isthing": i > 1} for i in range(5)}))
    images = transformers.OneFormerImageProcessorPil(
        size={"shortest_edge": 64, "longest_edge": 96}, repo_path=str(folder), class_info_file="classes.json"
    )
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "the", "task", "is", "semantic", "instance", "panoptic"]
    library = transformers.OneFormerProcessor(images, transformers.BertTokenizer({w: i for i, w in enumerate(words)}))
    model.save_pretrained(folder / "model")
    library.save_pretrained(folder / "model")
    (folder / "classes.json").unlink()  # As for a published folder, whose file is on a hub.
    return folder / "model", model, library


@pytest.mark.slow
@pytest.mark.parametrize(("name", "word"), [(None, "semantic"), ("instances", "instance"), ("panoptic", "panoptic")])
def test_the_task_chooses_oneformers_tokens(name, word, oneformer):
    folder, _, library = oneformer
    overrides = Overrides(task=name)
    loaded = as_oneformer(load_module(folder, overrides), GraphOptions(), overrides)
    assert np.array_equal(loaded.examples["task_inputs"], library(Image.new("RGB", (8, 8)), [word])["task_inputs"])
    assert (loaded.task, loaded.labels[1], loaded.stuff) == (name or "segmentation", "c1", (0, 1))


@pytest.mark.thorough
def test_a_oneformer_folder_exports_by_itself(oneformer, tmp_path):
    folder, model, library = oneformer
    bundle = swin_deploy.export(folder, tmp_path, task="panoptic", stuff="none", batch="1:1:2")
    assert [stage.status for stage in bundle.manifest.parity.stages if stage.check == "pixels"] == ["passed"]
    runner = swin_deploy.load(bundle, threads=1)
    image = scene(1, (150, 190)).image
    with torch.no_grad():
        outputs = model(**library(image, ["panoptic"], return_tensors="pt"))
    np.testing.assert_allclose(runner.predict(image)["class_queries_logits"], outputs.class_queries_logits, atol=1e-3)
    (theirs,) = library.post_process_panoptic_segmentation(outputs, 0.1, 0.5, 0.8, set(), [(150, 190)])
    assert_same_segments(runner.results([image, image], threshold=0.1)[1], theirs)
