// Reading the inputs that several operators have: norms, and linear layers in each arithmetic.
#pragma once

#include "call.h"
#include "problem.h"

namespace swin {

inline Norm read_norm(Call& call, AffineInput norm, size_t width) {
  return {call.input(norm.weight, "the norm's weight", {width}).data,
          call.input(norm.bias, "the norm's bias", {width}).data, call.node.epsilon, call.node.version == 2};
}

// The kind of a linear layer's input decides the arithmetic.
inline const Layers& layers_for(PackedInput, const Kernels& kernels) { return kernels.get(&Kernels::bytes); }
inline const Layers& layers_for(HalfPanelsInput, const Kernels& kernels) { return kernels.get(&Kernels::pairs); }
inline const Layers& layers_for(FloatPanelsInput, const Kernels& kernels) { return kernels.get(&Kernels::floats); }

inline Stored read_stored(Call& call, PackedInput layer, size_t inputs, size_t outputs) {
  const size_t padded = round_up(outputs, kPanel);
  const auto bytes =
      call.input<int8_t>(layer.weight, "a packed weight", {padded / kPanel, quad_count(inputs), kPanel, kQuad});
  return {inputs, outputs, nullptr, nullptr, bytes.data, call.input(layer.scale, "a weight scale", {padded}).data};
}

inline Stored read_stored(Call& call, FloatPanelsInput layer, size_t inputs, size_t outputs) {
  const auto floats = call.input(layer.weight, "a weight", {ceil_div(outputs, kPanel), inputs, kPanel});
  return {inputs, outputs, floats.data, nullptr, nullptr, nullptr};
}

inline Stored read_stored(Call& call, HalfPanelsInput layer, size_t inputs, size_t outputs) {
  const auto halves = call.input<uint16_t>(layer.weight, "a weight", {ceil_div(outputs, kPanel), inputs, kPanel});
  return {inputs, outputs, nullptr, halves.data, nullptr, nullptr};
}

template <class Input>
const float* read_bias(Call& call, Input layer, size_t outputs) {
  return call.input(layer.bias, "a bias", {round_up(outputs, kPanel)}).data;
}

inline Linear read_linear(Call& call, const Layers&, PackedInput layer, size_t inputs, size_t outputs) {
  const Stored stored = read_stored(call, layer, inputs, outputs);
  const auto sums = call.input(layer.sums, "a weight sum", {ceil_div(inputs, kGroup), round_up(outputs, kPanel)});
  return {inputs, outputs, quad_count(inputs), stored.bytes, stored.scale, read_bias(call, layer, outputs), sums.data};
}

inline Linear read_linear(Call& call, const Layers&, FloatPanelsInput layer, size_t inputs, size_t outputs) {
  const auto* const weight = reinterpret_cast<const int8_t*>(read_stored(call, layer, inputs, outputs).floats);
  return {inputs, outputs, inputs, weight, nullptr, read_bias(call, layer, outputs), nullptr};
}

// The first run makes scales and 16-bit integers of the float16 weights.
inline Linear read_linear(Call& call, const Layers& layers, HalfPanelsInput layer, size_t inputs, size_t outputs) {
  const Stored stored = read_stored(call, layer, inputs, outputs);
  const size_t panels = ceil_div(outputs, kPanel), steps = pair_count(inputs);
  const auto scale = [](CacheLine* lines) { return reinterpret_cast<float*>(lines); };
  const auto weight = [&](CacheLine* lines) { return reinterpret_cast<int8_t*>(lines + panels); };
  CacheLine* const kept = call.packed({layer.weight}, panels * (1 + steps) * sizeof(CacheLine), [&](CacheLine* lines) {
    layers.pack({stored, weight(lines), scale(lines)}, call);
  });
  return {inputs, outputs, steps, weight(kept), scale(kept), read_bias(call, layer, outputs), nullptr};
}

constexpr size_t kLargestSize = size_t{1} << 24;

inline size_t read_size(const Call& call) {
  require(call.node.size > 0 && static_cast<size_t>(call.node.size) <= kLargestSize,
          "the size attribute is out of range");
  return static_cast<size_t>(call.node.size);
}

}  // namespace swin
