// Choosing the instruction set. SWIN_DEPLOY_ISA caps the choice, to test or to compare the lower ones.
#include <cstdlib>
#include <cstring>

#include "problem.h"

namespace swin {

const Kernels* select_kernels() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return nullptr;
  const char* cap = std::getenv("SWIN_DEPLOY_ISA");
  const auto capped_at = [cap](const Kernels& kernels) { return cap && !std::strcmp(cap, kernels.name); };
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
  if (!avx512 || capped_at(kAvx2Kernels)) return &kAvx2Kernels;
  if (!__builtin_cpu_supports("avx512vnni") || capped_at(kAvx512Kernels)) return &kAvx512Kernels;
  return &kAvx512VnniKernels;
}

}  // namespace swin
