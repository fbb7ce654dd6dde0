// Converts a layer's float16 weights to int16 pairs, with one scale for each output. This runs once in a session.
#pragma once

#include "arithmetic.h"

namespace swin {
namespace {

inline Floats load_halves(const uint16_t* from) {
  uint16_t halves __attribute__((vector_size(2 * kLanes)));
  __builtin_memcpy(&halves, from, sizeof halves);
  const Sums bits = __builtin_convertvector(halves, Sums), size = bits & 0x7FFF;
  const Sums normal = (size << 13) + (size < 0x7C00 ? Sums{} + (112 << 23) : Sums{} + (224 << 23));
  const Floats value = size < 0x400 ? to_floats(size) * splat(0x1p-24f) : Floats(normal);
  return bits == size ? value : -value;
}

inline void pack(const PackProblem& p, Pool& pool) {
  const size_t steps = pair_count(p.inputs);
  pool.for_each(p.panels, [&](size_t panel) {
    for (size_t lane = 0; lane < kPanel; lane += kLanes) {
      const auto weights = [&](size_t input) {
        return input < p.inputs ? load_halves(p.halves + (panel * p.inputs + input) * kPanel + lane) : splat(0);
      };
      Floats step = splat(0);
      for (size_t first = 0; first < p.inputs; first += InPairs::kGroupInputs) {
        Floats peak = splat(0), squares = splat(0);
        for (size_t input = first; input < least(p.inputs, first + InPairs::kGroupInputs); ++input) {
          const Floats v = weights(input);
          peak = larger(peak, abs(v));
          squares = fma(v, v, squares);
        }
        step = larger(step, InPairs::step(peak, squares));
      }
      store(p.scale + panel * kPanel + lane, step);
      const Floats inverse = splat(1) / step;
      auto* const to = reinterpret_cast<float*>(p.weight + panel * steps * kPanelBytes) + lane;
      for (size_t pair = 0; pair < steps; ++pair) {
        const size_t input = pair + pair / kLanes * kLanes;
        store(to + pair * kPanel, pair_up(weights(input) * inverse, weights(input + kLanes) * inverse));
      }
    }
  });
}

}  // namespace
}  // namespace swin
