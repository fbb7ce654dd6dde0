// Choosing the instruction set. SWIN_DEPLOY_ISA caps the choice, to test or to compare the lower ones.
#include <cstdlib>
#include <cstring>

#include "problem.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace swin {
namespace {

struct Choice {
  const Kernels& kernels;
  bool (*suits)();
};

#ifdef __x86_64__
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
bool has_avx512() { return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"); }
bool has_avx512_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1u << 4;
}

// Linux kills a process that uses the tiles without asking first, and may refuse.
bool obtain_amx() {
  constexpr unsigned kTileAndInt8 = 3u << 24;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return has_avx512_vnni() && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kTileAndInt8) == kTileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

// From the lowest up. The portable build has not been measured to beat the standard operators on any CPU.
const Choice kChoices[] = {
    {kPortableKernels, [] { return false; }},
#ifdef __x86_64__
    {kAvx2Kernels, has_avx2},
    {kAvxVnniKernels, has_avx_vnni},
    {kAvx512Kernels, has_avx512},
    {kAvx512VnniKernels, has_avx512_vnni},
    {kAmxKernels, obtain_amx},
#endif
};

}  // namespace

const Kernels* select_kernels() {
  const char* const cap = std::getenv("SWIN_DEPLOY_ISA");
  const Kernels* best = nullptr;
  for (const Choice& choice : kChoices) {
    if (!choice.kernels.name) continue;  // The toolchain was too old to build it.
    if (choice.suits()) best = &choice.kernels;
    if (cap && !std::strcmp(cap, choice.kernels.name)) return &choice == kChoices ? &choice.kernels : best;
  }
  return best;
}

}  // namespace swin
