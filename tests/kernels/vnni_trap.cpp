// Runs the real VNNI build on an AVX-512 CPU that lacks VNNI. It replaces dispatch.cpp, and carries out each
// vpdpbusd in the handler of the illegal-instruction signal that it raises.
#include <cpuid.h>
#include <signal.h>
#include <ucontext.h>

#include <cstdlib>
#include <cstring>
#include <initializer_list>

#include "problem.h"

namespace {

// The saved state keeps a ZMM register in up to three pieces, each in an XSAVE component.
struct Piece {
  unsigned component, start, bytes;
  size_t offset;
};
size_t component_offsets[8];

void move_register(char* state, unsigned index, void* value, bool write) {
  const Piece low[] = {{1, 0, 16, 160 + 16 * index},
                       {2, 16, 16, component_offsets[2] + 16 * index},
                       {6, 32, 32, component_offsets[6] + 32 * index}};
  const Piece high[] = {{7, 0, 64, component_offsets[7] + 64 * (index - 16)}};
  auto& in_use = *reinterpret_cast<uint64_t*>(state + 512);
  for (const Piece* p = index < 16 ? low : high; p != (index < 16 ? low + 3 : high + 1); ++p) {
    if (!(in_use >> p->component & 1)) {  // An unused component is all zeros, whatever its memory holds.
      std::memset(state + p->offset - p->bytes * (index % 16), 0, 16 * p->bytes);
      in_use |= 1u << p->component;
    }
    char* const own = static_cast<char*>(value) + p->start;
    std::memcpy(write ? state + p->offset : own, write ? own : state + p->offset, p->bytes);
  }
}

void emulate(int, siginfo_t*, void* raw) {
  mcontext_t& context = static_cast<ucontext_t*>(raw)->uc_mcontext;
  const auto* code = reinterpret_cast<const uint8_t*>(context.gregs[REG_RIP]);
  if (code[0] != 0x62 || (code[1] & 7) != 2 || code[4] != 0x50 || (code[3] & 0xF7) != 0x40) std::abort();
  const unsigned prefix = ~code[1], mode = code[5] >> 6, x = prefix >> 6 & 1, b = prefix >> 5 & 1;
  const unsigned target = (code[5] >> 3 & 7) | (prefix >> 7 & 1) << 3 | (prefix >> 4 & 1) << 4;
  char* const state = reinterpret_cast<char*>(context.fpregs);
  int32_t sums[16];
  uint8_t activations[64];
  int8_t weights[64];
  move_register(state, target, sums, false);
  move_register(state, (~code[2] >> 3 & 15) | (~code[3] >> 3 & 1) << 4, activations, false);
  unsigned operand = code[5] & 7;
  code += 6;
  if (mode == 3) {
    move_register(state, operand | b << 3 | x << 4, weights, false);
  } else {
    static constexpr int kOrder[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                     REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    greg_t address = 0;
    if (operand == 4) {
      const unsigned scaled = *code++, index = (scaled >> 3 & 7) | x << 3;
      if (index != 4) address = context.gregs[kOrder[index]] << (scaled >> 6);
      operand = scaled & 7;
    }
    if (mode == 2 || (mode == 0 && operand == 5)) std::abort();
    address += context.gregs[kOrder[operand | b << 3]] + (mode ? 64 * static_cast<int8_t>(*code++) : 0);
    std::memcpy(weights, reinterpret_cast<const void*>(address), 64);
  }
  for (int i = 0; i < 64; ++i) sums[i / 4] += activations[i] * weights[i];
  move_register(state, target, sums, true);
  context.gregs[REG_RIP] = reinterpret_cast<greg_t>(code);
}

}  // namespace

const swin::Kernels* swin::select_kernels() {
  for (unsigned component : {2, 6, 7}) {
    unsigned size, offset, unused[2];
    __cpuid_count(13, component, size, offset, unused[0], unused[1]);
    component_offsets[component] = offset;
  }
  struct sigaction action = {};
  action.sa_sigaction = emulate;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
  return &kAvx512VnniKernels;
}
