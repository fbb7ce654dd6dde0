// Reading the inputs of the operators for the rest of a whole model, and choosing a convolution's algorithm.
// As in operators.cpp, every shape is checked on every run.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "reading.h"

namespace swin {

using Lengths = std::vector<size_t>;

inline size_t product_of(Lengths::const_iterator first, Lengths::const_iterator end) {
  return std::accumulate(first, end, size_t{1}, std::multiplies<>());
}

inline const float* read_residual(Call& call, FloatInput residual, const Lengths& shape) {
  if (!call.setting("adds", 0, 1)) return nullptr;
  Lengths own;
  const float* const data = call.input_of_any_rank(residual.slot, own);
  require(own == shape, "the residual has the wrong shape");
  return data;
}

inline Map read_map(Call& call, FloatInput map) {
  const auto x = call.input(map.slot, "x", {kAnyLength, kAnyLength, kAnyLength, kAnyLength});
  return {x.data, x.shape[0], x.shape[1], x.shape[2], x.shape[3]};
}

// `shape` is [images, height, breadth, channels], before any shuffle.
inline MapOutput map_output(Call& call, FloatInput residual, const Lengths& shape, size_t shuffle = 1) {
  const Lengths shuffled{shape[0], shape[1] * shuffle, shape[2] * shuffle, shape[3] / (shuffle * shuffle)};
  const float* const added = read_residual(call, residual, shuffled);
  return {call.output(shuffled), shape[1], shape[2], shape[3], added, call.node.slope, shuffle};
}

inline size_t read_side(int32_t side) {
  require(side > 0 && static_cast<size_t>(side) <= kLargestSize, "a side is out of range");
  return static_cast<size_t>(side);
}

inline std::array<size_t, 2> read_sides(Call& call, IndexInput input) {
  const int32_t* const sides = call.input<int32_t>(input.slot, "the sides", {2}).data;
  return {read_side(sides[0]), read_side(sides[1])};
}

inline Sampling read_sampling(const Call& call) { return static_cast<Sampling>(call.setting("sampling", 0, 2)); }

// With no `second` layer, `first` gives the outputs.
template <class Inputs, class Layer>
void run_layers(Call& call, const Kernels& kernels, Layer first, const Layer* second) {
  constexpr Inputs in{};
  const Layers& layers = layers_for(first, kernels);
  Lengths shape;
  const float* const x = call.input_of_any_rank(in.x.slot, shape);
  const size_t inputs = shape.back(), outputs = call.setting("outputs", 1, kLargestSize);
  const Linear layer = read_linear(call, layers, first, inputs, second ? read_size(call) : outputs);
  const Linear last = second ? read_linear(call, layers, *second, layer.outputs, outputs) : Linear{};
  const bool has_norm = call.setting("norm", 0, 1);
  const Norm norm = has_norm ? read_norm(call, in.norm, call.node.version == 2 ? outputs : inputs) : Norm{};
  const Activation activation{call.node.slope, call.setting("activation", 0, 1) == 1};
  shape.back() = outputs;
  const float* const residual = read_residual(call, in.residual, shape);
  layers.linear({x, product_of(shape.begin(), shape.end() - 1), layer, second ? &last : nullptr, activation, residual,
                 has_norm ? &norm : nullptr, call.output(shape)},
                call);
}

template <class Inputs>
void run_linear(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  run_layers<Inputs, decltype(in.layer)>(call, kernels, in.layer, nullptr);
}

template <class Inputs>
void run_feed_forward(Call& call, const Kernels& kernels) {
  static constexpr Inputs in{};
  run_layers<Inputs>(call, kernels, in.fc1, &in.fc2);
}

// The algorithm for a 3x3 convolution, or null if gathering is faster. It depends on the map, never on the batch.
inline const FastConvolution* fast_algorithm(const Map& x, const Stored& stored, const Layers& own,
                                             const Kernels& kernels) {
  // Winograd's filter is four times as large, which a map of few tiles spends more time fetching than it saves.
  constexpr size_t kFewestPixels = 400, kFewestChannels = 16;
  // With more channels, a sum of bytes over all nine taps could overflow.
  constexpr size_t kMostByteChannels = 7000;
  if (x.channels < kFewestChannels) return nullptr;
  if (stored.bytes && own.fast.run) return x.channels <= kMostByteChannels ? &own.fast : nullptr;
  if (x.height * x.breadth < kFewestPixels) return nullptr;
  return stored.bytes ? &kernels.get(&Kernels::pairs).fast : &own.fast;
}

template <class Inputs>
void run_convolution(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  constexpr size_t kLongest = 64;
  const Layers& layers = layers_for(in.layer, kernels);
  const Map x = read_map(call, in.x);
  const size_t side = call.setting("side", 1, kLongest), stride = call.setting("stride", 1, kLongest);
  const size_t pad = call.setting("pad", 0, kLongest), shuffle = call.setting("shuffle", 1, kLongest);
  const size_t outputs = call.setting("outputs", 1, kLargestSize), inputs = side * side * x.channels;
  require(least(x.height, x.breadth) + 2 * pad >= side, "the map is smaller than the filter");
  require(shuffle == 1 || (outputs % (shuffle * shuffle) == 0 && outputs / shuffle % kPanel == 0),
          "the outputs do not fit the shuffle");
  const Stored stored = read_stored(call, in.layer, inputs, outputs);
  const auto length = [&](size_t before) { return (before + 2 * pad - side) / stride + 1; };
  const MapOutput y = map_output(call, in.residual, {x.images, length(x.height), length(x.breadth), outputs}, shuffle);

  const FastConvolution* const fast =
      side == 3 && stride == 1 && pad == 1 ? fast_algorithm(x, stored, layers, kernels) : nullptr;
  if (!fast) {
    return layers.convolution({x, side, stride, pad, read_linear(call, layers, in.layer, inputs, outputs), nullptr, y},
                              call);
  }
  const Linear layer{inputs, outputs, 0, nullptr, stored.scale, read_bias(call, in.layer, outputs), nullptr};
  const void* const filter = call.packed({in.layer.weight, x.channels}, fast->filter_bytes(x.channels, outputs),
                                         [&](CacheLine* lines) { fast->prepare(stored, lines, call); });
  fast->run({x, side, stride, pad, layer, filter, y}, call);
}

template <class Inputs>
void run_enlarged_convolution(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  const Layers& layers = layers_for(in.layer, kernels);
  const Map x = read_map(call, in.x);
  const size_t outputs = call.setting("outputs", 1, kLargestSize);
  const Linear taps = read_linear(call, layers, in.layer, x.channels, 9 * round_up(outputs, kPanel));
  const auto [height, breadth] = read_sides(call, in.sides);
  const MapOutput y = map_output(call, in.residual, {x.images, height, breadth, outputs});
  layers.enlarged_convolution({x, read_sampling(call), taps, y}, call);
}

template <class Inputs>
void run_product(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  Lengths shape, other;
  const float* const left = call.input_of_any_rank(in.x.slot, shape);
  const float* const right = call.input_of_any_rank(in.right.slot, other);
  const size_t rank = shape.size();
  require(rank >= 2 && other.size() == rank && std::equal(shape.begin(), shape.end() - 2, other.begin()) &&
              shape[rank - 1] == other[rank - 2],
          "the two factors do not fit each other");
  const size_t depth = shape.back(), count = product_of(shape.begin(), shape.end() - 2);
  shape.back() = other.back();
  kernels.get(in.kHalf ? &Kernels::pairs : &Kernels::floats)
      .product({left, right, count, shape[rank - 2], depth, shape.back(), call.output(shape)}, call);
}

template <class Inputs>
void run_resize_map(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  const Map x = read_map(call, in.x);
  const auto [height, breadth] = read_sides(call, in.sides);
  const MapOutput y = map_output(call, in.residual, {x.images, height, breadth, x.channels});
  kernels.get(&Kernels::floats).others.resize_map({x, read_sampling(call), y}, call);
}

template <class Inputs>
void run_resize_planes(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  const auto x = call.input(in.x.slot, "x", {kAnyLength, kAnyLength, kAnyLength, kAnyLength});
  const auto [height, breadth] = read_sides(call, in.sides);
  const Map planes{x.data, x.shape[0] * x.shape[1], x.shape[2], x.shape[3], 1};
  const MapOutput y{call.output({x.shape[0], x.shape[1], height, breadth}), height, breadth, 1, nullptr, 1, 1};
  kernels.get(&Kernels::floats).others.resize_planes({planes, read_sampling(call), y}, call);
}

template <class Inputs>
void run_group_norm(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  const Map x = read_map(call, in.x);
  const size_t groups = call.setting("groups", 1, x.channels);
  require(x.channels % groups == 0, "the groups do not divide the channels");
  const Norm norm = read_norm(call, in.norm, x.channels);
  float* const data = call.output({x.images, x.height, x.breadth, x.channels});
  const MapOutput y{data, x.height, x.breadth, x.channels, nullptr, call.node.slope, 1};
  kernels.get(&Kernels::floats).others.group_norm({x, groups, norm, y}, call);
}

inline Broadcast read_broadcast(Call& call, FloatInput input, const size_t (&full)[kMostAxes]) {
  Lengths shape;
  Broadcast tensor{call.input_of_any_rank(input.slot, shape), {}};
  shape.insert(shape.begin(), kMostAxes - shape.size(), 1);
  for (size_t axis = 0; axis < kMostAxes; ++axis) {
    require(shape[axis] == 1 || shape[axis] == full[axis], "an input cannot be broadcast to its place");
    tensor.strides[axis] = shape[axis] == 1 ? 0 : product_of(shape.begin() + axis + 1, shape.end());
  }
  return tensor;
}

template <class Inputs>
void run_deformable_attention(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  const auto x = call.input(in.x.slot, "the values", {kAnyLength, kAnyLength, kAnyLength, kAnyLength});
  const size_t images = x.shape[0], tokens = x.shape[1], heads = x.shape[2], depth = x.shape[3];
  const auto offsets =
      call.input(in.offsets.slot, "the offsets", {images, kAnyLength, heads, kAnyLength, kAnyLength, 2});
  const size_t queries = offsets.shape[1], levels = offsets.shape[3], points = offsets.shape[4];
  const float* const shares = call.input(in.shares.slot, "the shares", {images, queries, heads, levels, points}).data;
  const int32_t* const sides = call.input<int32_t>(in.sides.slot, "the sides", {levels, 2}).data;
  // The kernel computes a token's index in a float.
  require(levels * points <= kMostSamples && tokens <= kLargestSize, "there are too many samples or tokens");
  size_t covered = 0;
  for (size_t level = 0; level < levels; ++level)
    covered += read_side(sides[2 * level]) * read_side(sides[2 * level + 1]);
  require(covered == tokens, "the levels do not add up to the values");
  const Broadcast scale = read_broadcast(call, in.scale, offsets.shape),
                  base = read_broadcast(call, in.base, offsets.shape);
  kernels.get(&Kernels::floats)
      .others.deformable_attention({x.data, images, tokens, heads, depth, queries, levels, points, sides, offsets.data,
                                    scale, base, shares, call.output(images, queries, heads * depth)},
                                   call);
}

template <class Inputs>
void run_masked_attention(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  Lengths shape, keys, values;
  const float* const query = call.input_of_any_rank(in.x.slot, shape);
  const float* const key = call.input_of_any_rank(in.keys.slot, keys);
  const float* const value = call.input_of_any_rank(in.values.slot, values);
  const size_t rank = shape.size();
  const auto follows = [&](const Lengths& own, size_t rows) {
    return own.size() == rank && std::equal(shape.begin(), shape.end() - 2, own.begin()) && own[rank - 2] == rows;
  };
  require(rank >= 2 && follows(keys, shape.back()) && follows(values, keys.back()),
          "the queries, keys and values do not fit each other");
  size_t scores[kMostAxes];
  std::fill(scores, std::copy_backward(shape.begin(), shape.end(), scores + kMostAxes), 1);
  scores[kMostAxes - 1] = keys.back();
  const Broadcast mask = call.setting("adds", 0, 1) ? read_broadcast(call, in.mask, scores) : Broadcast{};
  const size_t depth = shape.back(), count = product_of(shape.begin(), shape.end() - 2);
  shape.back() = values.back();
  kernels.get(&Kernels::floats)
      .others.masked_attention({query, key, value, count, shape[rank - 2], depth, keys.back(), values.back(), scores,
                                mask, call.output(shape)},
                               call);
}

}  // namespace swin
