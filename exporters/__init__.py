"""From the static Swin to ONNX graphs and TensorRT plans."""
