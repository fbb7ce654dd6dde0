"""Rows are strict JSON: a mask has a right form, and any other non-finite output is an error."""

import json
from dataclasses import replace

import numpy as np
import pytest

from swin_deploy.serving.predict.rows import row_of

INF = np.inf


@pytest.fixture
def row(bundles):
    manifest = bundles(outputs="logits,features,embedding").manifest

    def make(task="single-label", **changed):
        outputs = {name: np.ones((1, 3), np.float32) for name in manifest.signature.outputs}
        outputs |= {name: np.array([values], np.float32) for name, values in changed.items()}
        result = row_of(replace(manifest, task=task), outputs, 0, 5)
        return json.loads(json.dumps(result, allow_nan=False))

    return make


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("logits", [0, np.nan, 1], "NaN"),
        ("logits", [0, INF, 1], "infinity"),
        ("logits", [-INF, -INF, -INF], "only infinite"),
        ("embedding", [0, np.nan], "NaN"),
        ("embedding", [0, INF], "infinity"),
        ("embedding", [-INF], "only infinite"),
        ("stage1", [[0, np.nan]], "NaN"),
        ("stage1", np.nan, "NaN"),
        ("stage1", -INF, "only infinite"),
    ],
)
def test_an_output_with_no_right_form_is_an_error(name, values, cause, row):
    result = row(**{name: values})
    assert list(result) == ["error"]
    assert f"The output {name} " in result["error"]
    assert cause in result["error"]


@pytest.mark.parametrize("task", ["single-label", "multi-label"])
def test_a_masked_class_comes_last_with_no_logit(task, row):
    classes = row(task, logits=[-INF, 0, 0])["classes"]
    assert [(entry["index"], entry["logit"]) for entry in classes] == [(1, 0), (2, 0), (0, None)]
    assert [entry["probability"] for entry in classes] == pytest.approx([0.5, 0.5, 0])


def test_the_task_decides_which_infinities_have_an_answer(row):
    assert "infinity" in row("regression", logits=[-INF, 0, 0])["error"]
    assert [entry["probability"] for entry in row("multi-label", logits=[-INF, -INF])["classes"]] == [0, 0]


def test_masked_vectors_and_maps(row):
    result = row(embedding=[2, -INF], stage1=[[1, -INF], [3, INF]])
    assert result["embedding"] == [2, None]
    assert result["outputs"]["stage1"] == {"shape": [2, 2], "mean": 2, "std": 1}


def test_large_and_empty_maps_have_finite_statistics(row):
    summaries = row(stage1=[3e38, 3e38], stage2=[])["outputs"]
    assert summaries["stage1"]["mean"] == pytest.approx(3e38)
    assert summaries["stage2"] == {"shape": [0], "mean": 0, "std": 0}
