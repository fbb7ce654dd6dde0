// The algorithms for AMX, with AVX-512 VNNI for all but INT8 linear layers. setup.py gives this file its compiler
// flags.
#include "problem.h"

// These headers came with the toolchains that can assemble AMX.
#if __has_include(<amxint8intrin.h>) || __has_include(<amxintrin.h>)
#define SWIN_AMX
#include "vector_avx512.h"
// The vector layer must come first.
#include "algorithms.h"

const swin::Kernels swin::kAmxKernels = {"amx", &kLayers<InBytes>, nullptr, nullptr, &kAvx512VnniKernels};
#else
const swin::Kernels swin::kAmxKernels = {};
#endif
