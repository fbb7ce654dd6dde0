// Stands in for src/dispatch.cpp: the AMX kernels run, whatever the CPU says.
#include "problem.h"

const swin::Kernels* swin::select_kernels() { return &kAmxKernels; }
