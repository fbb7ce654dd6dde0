// Reading the inputs of a GroupNorm, and of its two steps: finding its factors, and applying them.
#pragma once

#include <cmath>

#include "traced_operators.h"

namespace swin {

// A tensor with its channels last, as a map of one row for each image.
inline Map as_rows(const float* data, const Lengths& shape) {
  require(shape.size() >= 3, "x has the wrong shape");
  return {data, shape[0], 1, product_of(shape.begin() + 1, shape.end() - 1), shape.back()};
}

// That of a map's factors, which has as many axes as the map.
inline Lengths factors_shape(Lengths shape) {
  std::fill(shape.begin() + 1, shape.end() - 1, 1);
  shape[1] = 3;
  return shape;
}

// Those of a map of this shape.
inline const float* read_factors(Call& call, FloatInput factors, const Lengths& shape) {
  Lengths own;
  const float* const data = call.input_of_any_rank(factors.slot, own);
  require(own == factors_shape(shape), "the factors have the wrong shape");
  return data;
}

inline std::vector<Moments> moments_of(Call& call, const Kernels& kernels, const Map& rows) {
  std::vector<Moments> moments(rows.images * rows.channels);
  kernels.get(&Kernels::floats).others.measure({rows, moments.data()}, call);
  return moments;
}

// The factors with which the node's norm turns each group of channels into a mean of 0 and a variance of 1, and then
// applies its gain and bias. `moments` is [images][channels].
inline void write_factors(Call& call, AffineInput affine, const std::vector<Moments>& moments, size_t channels,
                          float* factors) {
  const size_t groups = call.setting("groups", 1, channels), members = channels / groups;
  require(channels % groups == 0, "the groups do not divide the channels");
  const Norm norm = read_norm(call, affine, channels);
  for (size_t first = 0; first < moments.size(); first += members) {
    const auto average = [&](const auto& term) {
      double sum = 0;
      for (size_t i = first; i < first + members; ++i) sum += term(moments[i]);
      return sum / static_cast<double>(members);
    };
    const double mean = average([](Moments each) { return each.mean; });
    const double variance =
        average([&](Moments each) { return each.variance + (each.mean - mean) * (each.mean - mean); });
    float* const own = factors + first / channels * 3 * channels;
    for (size_t c = first % channels; c < first % channels + members; ++c) {
      own[c] = static_cast<float>(mean);
      own[channels + c] = static_cast<float>(norm.gain[c] / std::sqrt(variance + norm.epsilon));
      own[2 * channels + c] = norm.bias[c];
    }
  }
}

// Writes the node's result from x, which has its factors.
inline void rescale_map(Call& call, const Kernels& kernels, Map x, const Lengths& shape, FloatInput added,
                        const float* residual_factors) {
  Map residual = x;
  residual.data = read_residual(call, added, shape);
  residual.factors = residual_factors;
  x.slope = call.node.slope;
  kernels.get(&Kernels::floats).others.rescale({x, residual, call.output(shape)}, call);
}

template <class Inputs>
void run_group_norm(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  Lengths shape;
  const float* const data = call.input_of_any_rank(in.x.slot, shape);
  Map x = as_rows(data, shape);
  std::vector<float> factors(3 * x.images * x.channels);
  write_factors(call, in.norm, moments_of(call, kernels, x), x.channels, factors.data());
  x.factors = factors.data();
  rescale_map(call, kernels, x, shape, in.residual, nullptr);
}

template <class Inputs>
void run_norm_factors(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  Lengths shape;
  const float* const data = call.input_of_any_rank(in.x.slot, shape);
  const Map x = as_rows(data, shape);
  write_factors(call, in.norm, moments_of(call, kernels, x), x.channels, call.output(factors_shape(shape)));
}

template <class Inputs>
void run_rescale(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  Lengths shape;
  const float* const data = call.input_of_any_rank(in.x.slot, shape);
  Map x = as_rows(data, shape);
  x.factors = read_factors(call, in.factors, shape);
  const bool rescales_residual = call.setting("rescales_residual", 0, 1);
  rescale_map(call, kernels, x, shape, in.residual,
              rescales_residual ? read_factors(call, in.residual_factors, shape) : nullptr);
}

}  // namespace swin
