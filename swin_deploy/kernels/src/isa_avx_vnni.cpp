// The algorithms for avx-vnni. setup.py gives this file its compiler flags.
#include "problem.h"

#ifndef SWIN_LEAVE_OUT  // setup.py defines this if the toolchain cannot build the instruction set.
#include "vector_avx2.h"
// The vector layer must come first.
#include "algorithms.h"

const swin::Kernels swin::kAvxVnniKernels = {"avx-vnni", &kLayers<InBytes>, &kLayers<InPairs>, nullptr, &kAvx2Kernels};
#else
const swin::Kernels swin::kAvxVnniKernels = {};
#endif
