"""Side-by-side comparisons with other tools. Run them from the repository's root; they are not installed."""

import os

# OpenVINO and NNCF send no telemetry where this is set, and ONNX Runtime has a switch of its own.
os.environ["CI"] = "true"
os.environ["NNCF_CI"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
