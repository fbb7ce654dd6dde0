// Reading the inputs of the convolutions, and choosing their algorithm.
#pragma once

#include "norm_operators.h"

namespace swin {

// The algorithm for a convolution, or null if gathering is fastest. It depends on the map, never on the batch.
inline const FastConvolution* fast_algorithm(const ConvolutionProblem& p, const Stored& stored, const Layers& own,
                                             const Kernels& kernels) {
  // Fewer channels than these leave most of a vector empty.
  constexpr size_t kFewestChannels = 16;
  // With more weights for a tap, products in floats cost more than gathering and rounding do.
  constexpr size_t kMostDirectWeights = 256;
  // Winograd's filter is four times as large, which a map of few tiles spends more time fetching than it saves.
  constexpr size_t kFewestPixels = 400;
  // With more channels, a sum of bytes over all nine taps could overflow.
  constexpr size_t kMostByteChannels = 7000;
  const Depth& depth = p.depth;
  if (p.side != 3 || p.stride != 1 || p.pad != 1 || depth.side * p.channels() < kFewestChannels) {
    const bool is_thin = p.channels() < kFewestChannels && p.channels() * p.y.channels <= kMostDirectWeights;
    return is_thin ? &kernels.get(&Kernels::floats).others.direct : nullptr;
  }
  const bool is_flat = depth.side == 1 && depth.stride == 1 && depth.pad == 0;
  if (stored.bytes && own.fast.run && is_flat) return p.channels() <= kMostByteChannels ? &own.fast : nullptr;
  if (depth.after * p.x.height * p.x.breadth < kFewestPixels) return nullptr;
  // Rounding a tile of one vector costs more than 16 bits save.
  if (p.channels() <= kFewestChannels && p.y.channels <= 2 * kFewestChannels && depth.side == 1) {
    return &kernels.get(&Kernels::floats).fast;
  }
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

// The map whose channels follow those of x, which has this shape.
inline Map read_joined(Call& call, FloatInput joined, const Lengths& shape, Map x) {
  Lengths own;
  x.data = call.input_of_any_rank(joined.slot, own);
  require(std::equal(shape.begin(), shape.end() - 1, own.begin(), own.end() - 1), "the joined map has the wrong shape");
  x.channels = own.back();
  return x;
}

// Gives a problem the filter of a `fast` algorithm.
template <class Layer>
void read_filter(Call& call, Layer layer, const Stored& stored, const FastConvolution& fast, bool is_volume,
                 ConvolutionProblem& p) {
  const FilterShape filter{p.side, p.depth.side, p.channels(), stored.outputs};
  p.layer = {stored.inputs, stored.outputs, 0, nullptr, stored.scale, read_bias(call, layer, stored.outputs), nullptr};
  // The key has all that x adds to the choice of the algorithm, as each one lays out its filter in its own way.
  p.filter = call.packed({layer.weight, filter.slices, filter.channels, is_volume}, fast.filter_bytes(filter),
                         [&](CacheLine* lines) { fast.prepare(stored, filter, lines, call); });
}

// A convolution that is ready to run, with the shapes of its input and its result.
struct Convolution {
  ConvolutionProblem problem;
  void (*run)(const ConvolutionProblem&, Pool&);
  Lengths shape, result;
};

// x is [images, rows, columns, channels], or [images, slices, rows, columns, channels]. `joined` may be null.
template <class Inputs>
Convolution read_convolution(Call& call, const Kernels& kernels, const FloatInput* joined) {
  constexpr Inputs in{};
  const Layers& layers = layers_for(in.layer, kernels);
  Lengths shape;
  const float* const data = call.input_of_any_rank(in.x.slot, shape);
  require(shape.size() == 4 || shape.size() == 5, "x has the wrong shape");
  const bool is_volume = shape.size() == 5;
  ConvolutionProblem p{};
  if (is_volume) p.depth = read_depth(call, shape[1]);
  p.x = {data, shape[0] * p.depth.before, shape.end()[-3], shape.end()[-2], shape.back()};
  if (joined) p.joined = read_joined(call, *joined, shape, p.x);
  p.side = call.setting("side", 1, kLongestFilter);
  p.stride = call.setting("stride", 1, kLongestFilter);
  p.pad = call.setting("pad", 0, kLongestFilter);
  const size_t outputs = call.setting("outputs", 1, kLargestSize), shuffle = call.setting("shuffle", 1, kLongestFilter);
  const size_t slices = is_volume ? shuffle : 1, spread = slices * shuffle * shuffle;
  require(shuffle == 1 || (outputs % spread == 0 && outputs / spread * shuffle % kPanel == 0),
          "the outputs do not fit the shuffle");
  const Stored stored = read_stored(call, in.layer, p.side * p.side * p.depth.side * p.channels(), outputs);

  const size_t height = convolved_length(p.x.height, p.side, p.stride, p.pad);
  const size_t breadth = convolved_length(p.x.breadth, p.side, p.stride, p.pad);
  Lengths result{shape[0], height * shuffle, breadth * shuffle, outputs / spread};
  if (is_volume) result.insert(result.begin() + 1, p.depth.after * slices);
  const float* const residual = read_residual(call, in.residual, result);
  p.y = {call.output(result), height, breadth, outputs, residual, call.node.slope, shuffle, slices};

  const FastConvolution* const fast = fast_algorithm(p, stored, layers, kernels);
  if (fast) {
    read_filter(call, in.layer, stored, *fast, is_volume, p);
  } else {
    p.layer = read_linear(call, layers, in.layer, stored.inputs, outputs);
  }
  return {p, fast ? fast->run : layers.convolution, shape, result};
}

// As `read_convolution`, for an operator whose settings say whether x is joined, and whether it is rescaled.
template <class Inputs>
Convolution read_rescaling_convolution(Call& call, const Kernels& kernels) {
  static constexpr Inputs in{};
  Convolution found = read_convolution<Inputs>(call, kernels, call.setting("joins", 0, 1) ? &in.joined : nullptr);
  if (call.setting("rescales", 0, 1)) {
    found.problem.x.factors = read_factors(call, in.factors, found.shape);
    found.problem.x.slope = *call.input(in.input_slope.slot, "the input's slope", {1}).data;
  }
  return found;
}

// The same convolution of one image or volume of the batch.
inline ConvolutionProblem of_image(ConvolutionProblem p, size_t image) {
  for (Map* const x : {&p.x, &p.joined}) {
    x->data = x->at(image * p.depth.before, 0, 0);
    x->images = p.depth.before;
    if (x->factors) x->factors = x->factors_of(image);
  }
  p.y.data += image * p.depth.after * p.y.height * p.y.breadth * p.y.channels;
  return p;
}

// Runs a convolution, and gives the moments of its result.
inline std::vector<Moments> run_and_measure(Call& call, const Kernels& kernels, const Convolution& convolution) {
  // A smaller result is still in the cache afterwards, and has too few cells for many threads.
  constexpr size_t kFewestPixels = size_t{1} << 16;
  const MapOutput& y = convolution.problem.y;
  const Map rows = as_rows(y.data, convolution.result);
  if (rows.breadth < kFewestPixels || y.residual || y.slope != 1 || y.shuffle > 1) {
    convolution.run(convolution.problem, call);
    return moments_of(call, kernels, rows);
  }
  std::vector<Moments> moments(rows.images * rows.channels);
  for (size_t image = 0; image < rows.images; ++image) {
    ConvolutionProblem own = of_image(convolution.problem, image);
    own.y.moments = moments.data() + image * rows.channels;
    convolution.run(own, call);
  }
  return moments;
}

template <class Inputs>
void run_convolution(Call& call, const Kernels& kernels) {
  const Convolution convolution = read_convolution<Inputs>(call, kernels, nullptr);
  convolution.run(convolution.problem, call);
}

template <class Inputs>
void run_joined_convolution(Call& call, const Kernels& kernels) {
  static constexpr Inputs in{};
  const Convolution convolution = read_convolution<Inputs>(call, kernels, &in.joined);
  convolution.run(convolution.problem, call);
}

template <class Inputs>
void run_rescaling_convolution(Call& call, const Kernels& kernels) {
  const Convolution convolution = read_rescaling_convolution<Inputs>(call, kernels);
  convolution.run(convolution.problem, call);
}

// Its second result is the factors of the norm that follows it.
template <class Inputs>
void run_measuring_convolution(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  const Convolution convolution = read_rescaling_convolution<Inputs>(call, kernels);
  write_factors(call, in.norm, run_and_measure(call, kernels, convolution), convolution.result.back(),
                call.output(factors_shape(convolution.result), 1));
}

// The result is [images, outputs, rows, columns].
template <class Inputs>
void run_convolution_to_planes(Call& call, const Kernels& kernels) {
  // With more channels, a sum of int16 times bytes over all nine taps could overflow.
  constexpr size_t kMostByteChannels = 56;
  constexpr Inputs in{};
  const Map x = read_map(call, in.x);
  const size_t outputs = call.setting("outputs", 1, kLargestSize), side = call.setting("side", 3, 3);
  const Stored stored = read_stored(call, in.layer, side * side * x.channels, outputs);
  float* const y = call.output({x.images, outputs, x.height, x.breadth});
  ConvolutionProblem p{x, side, 1, 1, {}, nullptr, {y, x.height, x.breadth, outputs, nullptr, call.node.slope, 1}};
  const bool takes_bytes = stored.bytes && x.channels <= kMostByteChannels;
  const FastConvolution& planar = kernels.get(takes_bytes ? &Kernels::bytes : &Kernels::floats).planar;
  read_filter(call, in.layer, stored, planar, false, p);
  planar.run(p, call);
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

}  // namespace swin
