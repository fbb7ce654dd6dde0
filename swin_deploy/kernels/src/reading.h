// Reading the inputs that several operators have: norms, linear layers in each arithmetic, and windows.
#pragma once

#include <vector>

#include "bias_tables.h"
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

// Every token must appear exactly once, or two tasks would write one row and none another.
inline Tensor<int32_t> read_gather(Call& call, IndexInput index, size_t tokens) {
  const auto gather = call.input<int32_t>(index.slot, "the gather index", {kAnyLength});
  if (call.node.checked_tokens == tokens) return gather;
  std::vector<uint8_t> seen(tokens + 1);
  size_t real = 0;
  for (size_t slot = 0; slot < gather.shape[0]; ++slot) {
    const auto token = static_cast<size_t>(gather.data[slot]);
    if (token > tokens) require(false, "a gather index is out of range");
    real += token < tokens;
    seen[token] = 1;
  }
  size_t distinct = 0;
  for (size_t token = 0; token < tokens; ++token) distinct += seen[token];
  require(real == tokens && distinct == tokens, "the gather index does not hold each token once");
  if (call.is_constant(index.slot)) call.node.checked_tokens = tokens;
  return gather;
}

// They are made once, unless the bias may change from run to run.
template <class... Arguments>
std::shared_ptr<BiasTables> bias_tables(Call& call, FloatInput bias, Arguments... arguments) {
  const auto make = [&] { return std::make_shared<BiasTables>(arguments...); };
  return call.is_constant(bias.slot) ? std::static_pointer_cast<BiasTables>(call.kept({bias.slot}, make)) : make();
}

// A problem, with the owner of the tables that it points to.
struct OwnedAttention : AttentionProblem {
  std::shared_ptr<BiasTables> tables;
};

// All of an attention but its norm, its logit scale, its residual and its result.
template <class Inputs>
OwnedAttention read_attention(Call& call, const Layers& layers, const Stream& x) {
  constexpr Inputs in{};
  const Linear qkv = read_linear(call, layers, in.qkv, x.width, 3 * x.width);
  const Linear projection = read_linear(call, layers, in.proj, x.width, x.width);
  const auto gather = read_gather(call, in.gather, x.tokens);
  call.input<int32_t>(in.scatter.slot, "the scatter index", {x.tokens});  // Only the standard operators need it.
  const auto bias = call.input(in.position_bias.slot, "the position bias", {kAnyLength, kAnyLength, kAnyLength});
  const size_t heads = bias.shape[0], area = bias.shape[1], windows = gather.shape[0] / area;
  require(bias.shape[2] == area && x.width % heads == 0 && windows * area == gather.shape[0],
          "the position bias does not fit the windows or the width");
  const auto masks = call.input(in.masks.slot, "the masks", {kAnyLength, area, area});
  const int32_t* const kinds = call.input<int32_t>(in.kinds.slot, "the mask kinds", {windows}).data;
  for (size_t window = 0; window < windows; ++window) {
    require(static_cast<size_t>(kinds[window]) < masks.shape[0], "a mask kind is out of range");
  }
  // A graph for a range of sizes may compute its masks.
  const size_t constant_kinds = call.is_constant(in.masks.slot) ? masks.shape[0] : 0;
  const auto tables = bias_tables(call, in.position_bias, bias.data, heads, area, masks.data, constant_kinds);
  return {{x, {}, qkv, projection, windows, area, heads, gather.data, tables->view(), masks.data, kinds, {}, {}, {}},
          tables};
}

constexpr size_t kLargestSize = size_t{1} << 24;

inline size_t read_size(const Call& call) {
  require(call.node.size > 0 && static_cast<size_t>(call.node.size) <= kLargestSize,
          "the size attribute is out of range");
  return static_cast<size_t>(call.node.size);
}

}  // namespace swin
