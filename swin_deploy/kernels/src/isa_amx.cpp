// The algorithms for AMX, with AVX-512 VNNI for all but the linear layers of 8 and 16 bits. setup.py gives this file
// its compiler flags.
#include "problem.h"

#ifndef SWIN_LEAVE_OUT  // setup.py defines this if the toolchain cannot build the instruction set.
#define SWIN_AMX
#include "vector_avx512.h"
// The vector layer must come first.
#include "algorithms.h"

const swin::Kernels swin::kAmxKernels = {"amx", &kLayers<InBytes>, &kLayers<InHalves>, nullptr, &kAvx512VnniKernels};
#else
const swin::Kernels swin::kAmxKernels = {};
#endif
