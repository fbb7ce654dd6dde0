// The algorithms for avx512-vnni. setup.py gives this file its compiler flags.
#include "vector_avx512.h"
// The vector layer must come first.
#include "algorithms.h"

const swin::Kernels swin::kAvx512VnniKernels = {"avx512-vnni", &kLayers<InBytes>, &kLayers<InPairs>, nullptr,
                                                &kAvx512Kernels};
