// The algorithms for avx2. setup.py gives this file its compiler flags.
#include "vector_avx2.h"
// The vector layer must come first.
#include "algorithms.h"

const swin::Kernels swin::kAvx2Kernels = {"avx2", &kLayers<InBytes>, &kLayers<InPairs>, &kLayers<InFloats>, nullptr};
