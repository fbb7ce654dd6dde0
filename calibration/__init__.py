"""Static INT8 for TensorRT: statistics, ranges, sensitivity, fallback and the Q/DQ graph."""
