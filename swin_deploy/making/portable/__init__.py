"""One ONNX file from 8-bit pixels to the answer, in standard operators. Nothing here imports torch."""
