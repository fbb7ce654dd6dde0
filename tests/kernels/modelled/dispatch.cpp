// Stands in for src/dispatch.cpp: the kernels that SWIN_DEPLOY_ISA names run, whatever the CPU says.
#include <cstdlib>
#include <cstring>
#include <initializer_list>

#include "problem.h"

const swin::Kernels* swin::select_kernels() {
  for (const Kernels* kernels :
       {&kPortableKernels, &kAvx2Kernels, &kAvxVnniKernels, &kAvx512Kernels, &kAvx512VnniKernels, &kAmxKernels}) {
    if (!std::strcmp(kernels->name, std::getenv("SWIN_DEPLOY_ISA"))) return kernels;
  }
  std::abort();
}
