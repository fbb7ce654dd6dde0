"""Where an image has no data, its result has none either."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from swin_deploy.support.arrays import Array
from swin_deploy.tasks.depth import DepthMap
from swin_deploy.tasks.matte import Matte
from swin_deploy.tasks.picture import Picture
from swin_deploy.tasks.regions import Regions
from swin_deploy.tasks.segmentation import Mask


def without_missing(result: Any, missing: Array) -> Any:
    """A map gets the value that it has where a crop left pixels out. A picture gets the image's own no-data value."""
    match result:
        case Mask(classes=classes):
            if len(result.labels) == 256:  # A byte has no value to spare.
                classes = classes.astype(np.uint16)
            classes[missing] = np.iinfo(classes.dtype).max
            return replace(result, classes=classes)
        case DepthMap(depth=depth):
            depth[missing] = np.nan
        case Matte(alpha=alpha):
            alpha[missing] = 0
        case Regions(planes=planes):
            planes[:, missing] = 0
        case Picture(pixels=pixels, no_data=float(no_data)):
            scale = len(pixels) // len(missing)
            blocks = pixels.reshape(len(missing), scale, -1, scale, pixels.shape[2])
            colours = blocks[..., :-1] if result.has_alpha else blocks
            np.copyto(colours, no_data, casting="unsafe", where=missing[:, None, :, None, None])
    return result
