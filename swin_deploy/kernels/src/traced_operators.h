// Reading the inputs of the operators for the rest of a whole model, but for the convolutions and group norms.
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

constexpr size_t kMostThinWeights = 1024;

// A 1x1 convolution with few weights, for which rounding each pixel would cost more than products in floats do.
template <class Inputs, class Layer>
void run_thin_layer(Call& call, const Kernels& kernels, Layer layer, const float* x, Lengths shape, size_t outputs) {
  constexpr Inputs in{};
  const FastConvolution& direct = kernels.get(&Kernels::floats).others.direct;
  const size_t inputs = shape.back(), pixels = product_of(shape.begin(), shape.end() - 1);
  const FilterShape filter_shape{1, 1, inputs, outputs};
  const Lines filter = allocate_lines(direct.filter_bytes(filter_shape));
  direct.prepare(read_stored(call, layer, inputs, outputs), filter_shape, filter.get(), call);
  const Linear sizes{inputs, outputs, 0, nullptr, nullptr, read_bias(call, layer, outputs), nullptr};
  shape.back() = outputs;
  const float* const residual = read_residual(call, in.residual, shape);
  const MapOutput y{call.output(shape), 1, pixels, outputs, residual, call.node.slope, 1};
  direct.run({{x, 1, 1, pixels, inputs}, 1, 1, 0, sizes, filter.get(), y}, call);
}

// With no `second` layer, `first` gives the outputs.
template <class Inputs, class Layer>
void run_layers(Call& call, const Kernels& kernels, Layer first, const Layer* second) {
  constexpr Inputs in{};
  const Layers& layers = layers_for(first, kernels);
  Lengths shape;
  const float* const x = call.input_of_any_rank(in.x.slot, shape);
  const size_t inputs = shape.back(), outputs = call.setting("outputs", 1, kLargestSize);
  const bool has_norm = call.setting("norm", 0, 1);
  const Activation activation{call.node.slope, call.setting("activation", 0, 1) == 1};
  const bool is_thin = shape.size() >= 4 && inputs * round_up(outputs, kPanel) <= kMostThinWeights;
  if (is_thin && !second && !has_norm && !activation.gelu) {
    return run_thin_layer<Inputs>(call, kernels, first, x, shape, outputs);
  }
  const Linear layer = read_linear(call, layers, first, inputs, second ? read_size(call) : outputs);
  const Linear last = second ? read_linear(call, layers, *second, layer.outputs, outputs) : Linear{};
  const Norm norm = has_norm ? read_norm(call, in.norm, call.node.version == 2 ? outputs : inputs) : Norm{};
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
  OwnedAttention problem = read_attention<Inputs>(call, layers, {x, rows / tokens, tokens, shape.back()});
  if (call.setting("norm", 0, 1)) problem.norm = read_norm(call, in.norm, shape.back());
  problem.residual = read_residual(call, in.residual, shape);
  problem.y = call.output(shape);
  layers.attention(problem, call);
}

// The tokens of the whole batch count as one run.
template <class Inputs>
void run_gathered_attention(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  Lengths shape;
  const float* const qkv = call.input_of_any_rank(in.x.slot, shape);
  const size_t tokens = product_of(shape.begin(), shape.end() - 1), width = shape.back() / 3;
  const auto bias = call.input(in.position_bias.slot, "the position bias", {kAnyLength, kAnyLength, kAnyLength});
  const size_t heads = bias.shape[0], keys = bias.shape[1], queries = bias.shape[2];
  const auto gather = read_gather(call, in.gather, tokens);
  require(shape.back() % (3 * heads) == 0 && gather.shape[0] == tokens && tokens % queries == 0,
          "the position bias does not fit the windows or the width");
  call.input<int32_t>(in.scatter.slot, "the scatter index", {tokens});  // Only the standard operators need it.
  const auto index = call.input<int32_t>(in.keys.slot, "the keys' index", {tokens / queries * keys});
  const auto is_in_range = [=](int32_t token) { return static_cast<size_t>(token) <= tokens; };
  require(std::all_of(index.data, index.data + index.shape[0], is_in_range), "a key's index is out of range");
  const float scale = *call.input(in.scale.slot, "the scale", {1}).data;
  const auto tables = bias_tables(call, in.position_bias, bias.data, heads, keys, queries);
  shape.back() = width;
  kernels.get(in.kHalf ? &Kernels::pairs : &Kernels::floats)
      .gathered_attention(
          {qkv, tokens, width, heads, gather.data, index.data, tables->view().whole, scale, call.output(shape)}, call);
}

template <class Inputs>
void run_layer_norm(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  Lengths shape;
  const float* const x = call.input_of_any_rank(in.x.slot, shape);
  const size_t rows = product_of(shape.begin(), shape.end() - 1), width = shape.back();
  kernels.get(&Kernels::floats)
      .others.layer_norm({x, rows, width, read_norm(call, in.norm, width), call.output(shape)}, call);
}

template <class Inputs>
void run_channel_means(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  Lengths shape;
  const float* const x = call.input_of_any_rank(in.x.slot, shape);
  require(shape.size() >= 3, "x has the wrong shape");
  const size_t pixels = product_of(shape.begin() + 1, shape.end() - 1);
  std::fill(shape.begin() + 1, shape.end() - 1, 1);
  kernels.get(&Kernels::floats).others.channel_means({x, shape[0], pixels, shape.back(), call.output(shape)}, call);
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
void run_lone_gelu(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  Lengths shape;
  const float* const x = call.input_of_any_rank(in.x.slot, shape);
  kernels.get(&Kernels::floats).others.gelu({x, product_of(shape.begin(), shape.end()), call.output(shape)}, call);
}

// The setting `order` has a digit for each axis of the result: the number of that axis in x, from 1.
template <class Inputs>
void run_transposition(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  Lengths shape;
  TransposeProblem p{call.input_of_any_rank(in.x.slot, shape), {}, {}, nullptr};
  Lengths order(shape.size()), result;
  size_t digits = call.setting("order", 1, kLargestSize);
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis, digits /= 10) *axis = digits % 10 - 1;
  Lengths axes(shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  require(!digits && std::is_permutation(order.begin(), order.end(), axes.begin()), "the order does not fit x");
  for (const size_t axis : order) result.push_back(shape[axis]);

  // Axes that stay side by side become one, and those of one item are left out.
  std::fill_n(p.lengths, kMostTransposedAxes, 1);
  size_t first = kMostTransposedAxes;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    if (shape[*axis] == 1) continue;
    const size_t stride = product_of(shape.begin() + static_cast<ptrdiff_t>(*axis) + 1, shape.end());
    if (first == kMostTransposedAxes || stride != p.strides[first] * p.lengths[first]) p.strides[--first] = stride;
    p.lengths[first] *= shape[*axis];
  }
  p.y = call.output(result);
  kernels.get(&Kernels::floats).others.transposition(p, call);
}

template <class Inputs>
void run_short_softmax(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  Lengths shape;
  const float* const x = call.input_of_any_rank(in.x.slot, shape);
  const size_t rows = product_of(shape.begin(), shape.end() - 1);
  kernels.get(&Kernels::floats).others.short_softmax({x, rows, shape.back(), call.output(shape)}, call);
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
