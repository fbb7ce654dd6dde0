"""Classify an image with a bundle, using only ONNX Runtime, NumPy and Pillow.

    python plain_onnxruntime.py BUNDLE IMAGE

It prints the top class and its logit, and gives the graph the same pixels as `swin-deploy predict` does. It handles
colour and grey models, 8-bit files and 16-bit grey ones, and the resize methods `squash` and `crop`. Files must be in
sRGB, as it reads no colour profile.
"""

import json
import os
import sys
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Before onnxruntime is imported.

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

bundle, picture = Path(sys.argv[1]), sys.argv[2]
manifest = json.loads((bundle / "manifest.json").read_text())
settings, signature = manifest["preprocessing"], manifest["signature"]
(height, width), channels = signature["size"], signature["channels"]
method = Image.Resampling[settings["interpolation"].upper()]
assert settings["resize"] in ("squash", "crop"), "This script knows only two resize methods."
assert not settings.get("width_fraction"), "This script crops both sides by the same fraction."

image = Image.open(picture)
assert image.format == "MPO" or getattr(image, "n_frames", 1) == 1, "The file holds several images."
image = ImageOps.exif_transpose(image)
if image.mode.startswith("I"):  # Pillow's convert() would clip 16 bits at 255.
    image = Image.fromarray(np.asarray(image, np.float32) * (255 / (settings.get("full_scale") or 65535)))
else:
    image = image.convert({1: "L", 3: "RGB"}[channels])
if settings["resize"] == "squash":
    image = image.resize((width, height), method)
else:
    rows, columns = (int(side / settings["crop_fraction"] + 1e-6) for side in (height, width))
    covering = (max(columns, rows * image.width // image.height), max(rows, columns * image.height // image.width))
    image = image.resize(covering, method)
    halve = round if settings["crop_offset"] == "round" else int
    left, top = halve((image.width - width) / 2), halve((image.height - height) / 2)
    image = image.crop((left, top, left + width, top + height))

pixels = np.broadcast_to(np.atleast_3d(image), (1, height, width, channels))
if signature["input_type"] == "uint8":
    pixels = np.rint(pixels).clip(0, 255).astype(np.uint8)
else:
    pixels = ((pixels / 255 - settings["mean"]) / settings["std"]).transpose(0, 3, 1, 2).astype(np.float32)
(logits,) = onnxruntime.InferenceSession(bundle / "model.onnx").run(["logits"], {"pixel_values": pixels})[0]
print(manifest["labels"][logits.argmax()] if manifest["labels"] else logits.argmax(), logits.max())
