"""What runs a bundle: the runners, `predict`, Triton and `doctor`. Nothing here imports torch or onnx."""
