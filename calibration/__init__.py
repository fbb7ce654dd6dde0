"""Tuning on images: INT8 scales for TensorRT, FP16 ranges, and the search for the precision plan."""
