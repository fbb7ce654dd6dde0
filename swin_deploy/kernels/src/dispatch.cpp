// Choosing the instruction set. SWIN_DEPLOY_ISA caps the choice, to test or to compare the lower ones.
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "problem.h"

namespace swin {
namespace {

// Linux kills a process that uses the tiles without asking first, and may refuse.
bool obtain_amx() {
  constexpr unsigned kTileAndInt8 = 3u << 24;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kTileAndInt8) == kTileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace

const Kernels* select_kernels() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return nullptr;
  const char* cap = std::getenv("SWIN_DEPLOY_ISA");
  const auto capped_at = [cap](const Kernels& kernels) { return cap && !std::strcmp(cap, kernels.name); };
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
  if (!avx512 || capped_at(kAvx2Kernels)) return &kAvx2Kernels;
  if (!__builtin_cpu_supports("avx512vnni") || capped_at(kAvx512Kernels)) return &kAvx512Kernels;
  if (!kAmxKernels.name || capped_at(kAvx512VnniKernels) || !obtain_amx()) return &kAvx512VnniKernels;
  return &kAmxKernels;
}

}  // namespace swin
