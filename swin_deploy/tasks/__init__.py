"""Tasks: from a model's outputs to masks, boxes and pictures in the original image's pixels, with no torch."""

from __future__ import annotations

from typing import Any

from swin_deploy.tasks.base import Task
from swin_deploy.tasks.classes import Classes
from swin_deploy.tasks.depth import Depth, DepthMap
from swin_deploy.tasks.detection import Detections, Instances, ObjectDetection
from swin_deploy.tasks.detectors import Detection
from swin_deploy.tasks.matte import Matte, Matting
from swin_deploy.tasks.panoptic import Panoptic, Segment, Segments
from swin_deploy.tasks.picture import Picture, Restoration
from swin_deploy.tasks.regions import RegionFinding, Regions
from swin_deploy.tasks.segmentation import Mask, Segmentation

Result = Classes | Mask | Regions | Segments | Detections | DepthMap | Matte | Picture

TASKS: dict[str, type[Task[Any]]] = {
    task.name: task
    for task in (Segmentation, RegionFinding, Panoptic, Instances, ObjectDetection, Depth, Matting, Restoration)
}

__all__ = [
    "TASKS",
    "Classes",
    "DepthMap",
    "Detection",
    "Detections",
    "Mask",
    "Matte",
    "Picture",
    "Regions",
    "Result",
    "Segment",
    "Segments",
    "Task",
]
