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

// `shape` is [images, height, breadth, channels].
inline MapOutput map_output(Call& call, FloatInput residual, const Lengths& shape) {
  const float* const added = read_residual(call, residual, shape);
  return {call.output(shape), shape[1], shape[2], shape[3], added, call.node.slope, 1};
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

// A run of tokens as long as the scatter index counts as one image, whatever the shape of x.
template <class Inputs>
void run_window_attention(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  const Layers& layers = layers_for(in.qkv, kernels);
  Lengths shape;
  const float* const x = call.input_of_any_rank(in.x.slot, shape);
  const size_t rows = product_of(shape.begin(), shape.end() - 1);
  const size_t tokens = call.input<int32_t>(in.scatter.slot, "the scatter index", {kAnyLength}).shape[0];
  require(rows % tokens == 0, "x does not fit the windows");
  require(call.node.version == 1, "the version attribute must be 1");
  AttentionProblem problem = read_attention<Inputs>(call, layers, {x, rows / tokens, tokens, shape.back()});
  if (call.setting("norm", 0, 1)) problem.norm = read_norm(call, in.norm, shape.back());
  problem.residual = read_residual(call, in.residual, shape);
  problem.y = call.output(shape);
  layers.attention(problem, call);
}

// The algorithm for a 3x3 convolution, or null if gathering is faster. It depends on the map, never on the batch.
inline const FastConvolution* fast_algorithm(const Map& x, const Depth& depth, const Stored& stored, const Layers& own,
                                             const Kernels& kernels) {
  // Winograd's filter is four times as large, which a map of few tiles spends more time fetching than it saves.
  constexpr size_t kFewestPixels = 400, kFewestChannels = 16;
  // With more channels, a sum of bytes over all nine taps could overflow.
  constexpr size_t kMostByteChannels = 7000;
  if (depth.side * x.channels < kFewestChannels) return nullptr;
  const bool is_flat = depth.side == 1 && depth.stride == 1 && depth.pad == 0;
  if (stored.bytes && own.fast.run && is_flat) return x.channels <= kMostByteChannels ? &own.fast : nullptr;
  if (depth.after * x.height * x.breadth < kFewestPixels) return nullptr;
  return stored.bytes ? &kernels.get(&Kernels::pairs).fast : &own.fast;
}

inline size_t convolved_length(size_t before, size_t side, size_t stride, size_t pad) {
  require(before + 2 * pad >= side, "the map is smaller than the filter");
  return (before + 2 * pad - side) / stride + 1;
}

inline Depth read_depth(const Call& call, size_t slices) {
  const size_t side = call.setting("depth_side", 1, kLongestFilter), pad = call.setting("depth_pad", 0, kLongestFilter);
  const size_t stride = call.setting("depth_stride", 1, kLongestFilter);
  return {slices, convolved_length(slices, side, stride, pad), side, stride, pad};
}

// x is [images, rows, columns, channels], or [images, slices, rows, columns, channels].
template <class Inputs>
void run_convolution(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  const Layers& layers = layers_for(in.layer, kernels);
  Lengths shape;
  const float* const data = call.input_of_any_rank(in.x.slot, shape);
  require(shape.size() == 4 || shape.size() == 5, "x has the wrong shape");
  const bool is_volume = shape.size() == 5;
  const Depth depth = is_volume ? read_depth(call, shape[1]) : Depth{};
  const Map x{data, shape[0] * depth.before, shape.end()[-3], shape.end()[-2], shape.back()};
  const size_t side = call.setting("side", 1, kLongestFilter), stride = call.setting("stride", 1, kLongestFilter);
  const size_t pad = call.setting("pad", 0, kLongestFilter), shuffle = call.setting("shuffle", 1, kLongestFilter);
  const size_t outputs = call.setting("outputs", 1, kLargestSize), channels = depth.side * x.channels;
  const size_t slices = is_volume ? shuffle : 1, spread = slices * shuffle * shuffle;
  require(shuffle == 1 || (outputs % spread == 0 && outputs / spread * shuffle % kPanel == 0),
          "the outputs do not fit the shuffle");
  const Stored stored = read_stored(call, in.layer, side * side * channels, outputs);

  const size_t height = convolved_length(x.height, side, stride, pad);
  const size_t breadth = convolved_length(x.breadth, side, stride, pad);
  Lengths result{shape[0], height * shuffle, breadth * shuffle, outputs / spread};
  if (is_volume) result.insert(result.begin() + 1, depth.after * slices);
  const float* const residual = read_residual(call, in.residual, result);
  const MapOutput y{call.output(result), height, breadth, outputs, residual, call.node.slope, shuffle, slices};

  const FastConvolution* const fast =
      side == 3 && stride == 1 && pad == 1 ? fast_algorithm(x, depth, stored, layers, kernels) : nullptr;
  if (!fast) {
    const Linear layer = read_linear(call, layers, in.layer, stored.inputs, outputs);
    return layers.convolution({x, side, stride, pad, layer, nullptr, y, depth}, call);
  }
  const Linear layer{stored.inputs, outputs, 0, nullptr, stored.scale, read_bias(call, in.layer, outputs), nullptr};
  const void* const filter = call.packed({in.layer.weight, channels}, fast->filter_bytes(channels, outputs),
                                         [&](CacheLine* lines) { fast->prepare(stored, lines, call); });
  fast->run({x, side, stride, pad, layer, filter, y, depth}, call);
}

template <class Inputs>
void run_deformable_convolution(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  const Layers& layers = layers_for(in.layer, kernels);
  const Map x = read_map(call, in.x);
  const auto places = call.input(in.taps.slot, "the taps", {kAnyLength, 2});
  const auto offsets = call.input(in.offsets.slot, "the offsets", {x.images, kAnyLength, kAnyLength, kAnyLength});
  const size_t taps = places.shape[0], height = offsets.shape[1], breadth = offsets.shape[2];
  const size_t groups = offsets.shape[3] / (2 * taps), outputs = call.setting("outputs", 1, kLargestSize);
  require(groups * 2 * taps == offsets.shape[3] && x.channels % groups == 0, "the offsets do not fit the filter");
  // The kernel compares a place with a side in floats.
  require(most(x.height, x.breadth) <= kLargestSize, "the map is too large");
  const float* const shares =
      call.setting("weighs", 0, 1)
          ? call.input(in.shares.slot, "the shares", {x.images, height, breadth, groups * taps}).data
          : nullptr;
  const size_t down = call.setting("stride_down", 1, kLargestSize),
               across = call.setting("stride_across", 1, kLargestSize);
  const Deformation deformation{taps, groups, down, across, places.data, offsets.data, shares};
  const Linear layer = read_linear(call, layers, in.layer, taps * x.channels, outputs);
  const MapOutput y = map_output(call, in.residual, {x.images, height, breadth, outputs});
  layers.convolution({x, 1, 1, 0, layer, nullptr, y, {}, &deformation}, call);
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
  Lengths shape;
  const float* const data = call.input_of_any_rank(in.x.slot, shape);
  require(shape.size() >= 3, "x has the wrong shape");
  const Map x{data, shape[0], 1, product_of(shape.begin() + 1, shape.end() - 1), shape.back()};
  const size_t groups = call.setting("groups", 1, x.channels);
  require(x.channels % groups == 0, "the groups do not divide the channels");
  const Norm norm = read_norm(call, in.norm, x.channels);
  const float* const residual = read_residual(call, in.residual, shape);
  const MapOutput y{call.output(shape), x.height, x.breadth, x.channels, residual, call.node.slope, 1};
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
