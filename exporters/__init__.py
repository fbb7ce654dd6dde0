"""The tools that write ONNX nodes, rewrite graphs and build TensorRT plans. They know nothing of a model's parts."""
