// The algorithms for avx-vnni. setup.py gives this file its compiler flags, where the compiler knows them.
#include "problem.h"

#if defined(__AVXVNNI__) || defined(__AVX512VNNI__)
#include "vector_avx2.h"
// The vector layer must come first.
#include "algorithms.h"

const swin::Kernels swin::kAvxVnniKernels = {"avx-vnni", &kLayers<InBytes>, &kLayers<InPairs>, nullptr, &kAvx2Kernels};
#else
const swin::Kernels swin::kAvxVnniKernels = {};
#endif
