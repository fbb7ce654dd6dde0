// Converts weights to the form that a product reads. For a file's weights, this runs once in a session.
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

// One input's weights for a vector of outputs, which starts at `column`.
inline Floats stored_weights(const Stored& layer, size_t input, size_t column) {
  const size_t panel = column / kPanel, lane = column % kPanel;
  if (layer.floats) return load(layer.floats + (panel * layer.inputs + input) * kPanel + lane);
  if (layer.halves) return load_halves(layer.halves + (panel * layer.inputs + input) * kPanel + lane);
  using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
  const size_t step = panel * quad_count(layer.inputs) + input / kQuad;
  const Bits quads = Bits(load_quads(layer.bytes + step * kPanelBytes + lane * kQuad));
  return to_floats(Sums(quads << (24 - 8 * static_cast<int>(input % kQuad))) >> 24) * load(layer.scale + column);
}

template <class Math>
constexpr size_t steps_for(size_t inputs) {
  return is<Math, InFloats> ? inputs : pair_count(inputs);
}

// Writes one panel, and its scales unless it is of floats. source(input, lane) gives a vector of the panel's weights.
template <class Math, class Source>
inline void pack_panel(size_t inputs, const Source& source, int8_t* panel, float* scales) {
  for (size_t lane = 0; lane < kPanel; lane += kLanes) {
    const auto weights = [&](size_t input) { return input < inputs ? source(input, lane) : splat(0); };
    auto* const to = reinterpret_cast<float*>(panel) + lane;
    if constexpr (is<Math, InFloats>) {
      for (size_t input = 0; input < inputs; ++input) store(to + input * kPanel, weights(input));
    } else {
      Floats step = splat(0);
      for (size_t first = 0; first < inputs; first += Math::kGroupInputs) {
        Floats peak = splat(0), squares = splat(0);
        for (size_t input = first; input < least(inputs, first + Math::kGroupInputs); ++input) {
          const Floats v = weights(input);
          peak = larger(peak, abs(v));
          squares = fma(v, v, squares);
        }
        step = larger(step, Math::step(peak, squares));
      }
      store(scales + lane, step);
      const Floats inverse = splat(1) / step;
      Math::store_weights(to, pair_count(inputs), [&](size_t input) { return weights(input) * inverse; });
    }
  }
}

template <class Math>
void pack(const PackProblem& p, Pool& pool) {
  const size_t inputs = p.from.inputs;
  pool.for_each(ceil_div(p.from.outputs, kPanel), [&](size_t panel) {
    const auto source = [&](size_t input, size_t lane) { return stored_weights(p.from, input, panel * kPanel + lane); };
    pack_panel<Math>(inputs, source, p.weight + panel * pair_count(inputs) * kPanelBytes, p.scale + panel * kPanel);
  });
}

}  // namespace
}  // namespace swin
