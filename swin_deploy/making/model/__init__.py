"""The one value that both loaders return, and what follows from it alone: its ONNX graph and its memory."""
