"""Reading the manifests of earlier releases. They recorded some facts only inside text, whose wording is now fixed."""

from __future__ import annotations

import copy
import re
from typing import Any

_ROUTES = {"TensorRT engine": "engine", "fused kernels": "kernels", "ONNX Runtime CUDA": "cuda"}
_CHECKS = {"each block": "blocks", "stored samples": "samples"}


def upgraded(document: dict[str, Any]) -> dict[str, Any]:
    """The document with every key that today's manifest has."""
    if "kind" in document["source"]:
        return document
    document = copy.deepcopy(document)
    name = document["source"]["name"]
    document["source"]["kind"] = _source_kind(name)
    if document["signature"]["outputs"].get("logits") == [1]:
        document["task"] = "regression"  # A softmax over one value said 100% of every image.
    for position, stage in enumerate((document.get("parity") or {}).get("stages", ())):
        if stage["name"] == "FP16 range":
            stage["check"] = "range"
        elif not position and document["precision"] != "fp32":
            stage["check"] = "model"
        else:
            stage["check"] = next((check for text, check in _CHECKS.items() if stage["name"].endswith(text)), "outputs")
            stage["path"] = next((route for text, route in _ROUTES.items() if text in stage["name"]), "graph")
    return document


def _source_kind(name: str) -> str:
    if name.startswith("<"):
        return "live"
    return "path" if re.match(r"/|\./|\\|\w:", name) else "hub"
