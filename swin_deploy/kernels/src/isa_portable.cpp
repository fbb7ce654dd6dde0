// The algorithms for any CPU.
#include "vector_portable.h"
// The vector layer must come first.
#include "algorithms.h"

const swin::Kernels swin::kPortableKernels = {"portable", &kLayers<InBytes>, &kLayers<InPairs>, &kLayers<InFloats>,
                                              nullptr};
