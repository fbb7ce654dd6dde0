// The algorithms for avx512. setup.py gives this file its compiler flags.
#include "vector_avx512.h"
// The vector layer must come first.
#include "algorithms.h"

const swin::Kernels swin::kAvx512Kernels = {"avx512", &kLayers<InBytes>, &kLayers<InPairs>, &kLayers<InFloats>,
                                            nullptr};
