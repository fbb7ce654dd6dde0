// Choosing the instruction set. SWIN_DEPLOY_ISA caps the choice, to test or to compare the lower ones.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iterator>

#include "self_check.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace swin {
namespace {

enum class Verdict { kUnsuited, kWrong, kRight };

struct Choice {
  const Kernels& kernels;
  Verdict (*verdict)();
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

Verdict self_checked(const Kernels& kernels) {
  const char* const wrong = wrong_arithmetic(kernels);
  if (!wrong) return Verdict::kRight;
  std::fprintf(stderr,
               "swin-deploy: the %s kernels give wrong %s results on this CPU, so a lower instruction set or the "
               "standard operators run. Please report this, with the output of `swin-deploy doctor --check`.\n",
               kernels.name, wrong);
  return Verdict::kWrong;
}

// A process judges each set once, and only when no better one will do.
template <const Kernels& Set, bool (*Suits)()>
Verdict judged() {
  static const Verdict verdict = Set.name && Suits() ? self_checked(Set) : Verdict::kUnsuited;
  return verdict;
}
#endif

// From the lowest up. The portable build has not been measured to beat the standard operators on any CPU.
const Choice kChoices[] = {
    {kPortableKernels, [] { return Verdict::kUnsuited; }},
#ifdef __x86_64__
    {kAvx2Kernels, judged<kAvx2Kernels, has_avx2>},
    {kAvxVnniKernels, judged<kAvxVnniKernels, has_avx_vnni>},
    {kAvx512Kernels, judged<kAvx512Kernels, has_avx512>},
    {kAvx512VnniKernels, judged<kAvx512VnniKernels, has_avx512_vnni>},
    {kAmxKernels, judged<kAmxKernels, obtain_amx>},
#endif
};

// The choice of this name, or null. A set has no name if the toolchain was too old to build it.
const Choice* named(const char* name) {
  for (const Choice& choice : kChoices) {
    if (name && choice.kernels.name && !std::strcmp(name, choice.kernels.name)) return &choice;
  }
  return nullptr;
}

}  // namespace

const Kernels* select_kernels() {
  const Choice* const cap = named(std::getenv("SWIN_DEPLOY_ISA"));
  if (cap == kChoices) return &kPortableKernels;
  for (const Choice* choice = cap ? cap + 1 : std::end(kChoices); choice != kChoices;) {
    --choice;
    if (choice->verdict() == Verdict::kRight) return &choice->kernels;
  }
  return nullptr;
}

}  // namespace swin

// Whether this CPU has the named instruction set, and its kernels fail their self-check.
extern "C" __attribute__((visibility("default"))) int swin_deploy_fails_self_check(const char* name) {
  const swin::Choice* const choice = swin::named(name);
  return choice && choice->verdict() == swin::Verdict::kWrong;
}
