"""The GPU and the TensorRT packages, for building and for running."""
