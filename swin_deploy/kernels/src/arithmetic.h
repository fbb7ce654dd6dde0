// The three arithmetics: floats, pairs of int16, and bytes. Every algorithm is a template over one of them.
//
// A step is four bytes of inputs: one float, two int16 or four bytes. Each arithmetic adds one step's products to
// every lane of a sum, so all three share the same register tiles and the same layout of weights.
#pragma once

#include <type_traits>

#include "lanes.h"

namespace swin {
namespace {

template <class Math, class Other>
constexpr bool is = std::is_same_v<Math, Other>;

// Each arithmetic defines kInputs, the inputs in a step; kGroupInputs, the inputs that are summed in registers;
// kSteps, the steps that one call of `add` takes; and the arithmetics of attention's two products. InScores multiplies
// queries by keys, and InMixing multiplies attention weights by values.
struct InFloats {
  using Sum = Floats;
  using InScores = InFloats;
  using InMixing = InFloats;
  static constexpr size_t kInputs = 1, kSteps = 1, kGroupInputs = kGroup;
  static Sum add(Sum sum, Floats a, Floats b) { return fma(a, b, sum); }
  static Sum add(Sum sum, const Ints* a, const Ints* b) { return add(sum, Floats(*a), Floats(*b)); }
  static Floats finish(Sum sum) { return sum; }
};

// int16. Input i is paired with input i + kLanes.
struct InPairs {
  using Sum = Sums;
  using InScores = InPairs;
  using InMixing = InPairs;
  static constexpr size_t kInputs = 2, kSteps = 1, kGroupInputs = kGroup;
  static Sum add(Sum sum, Floats a, Floats b) { return add_pair_dot(sum, a, b); }
  static Sum add(Sum sum, const Ints* a, const Ints* b) { return add(sum, Floats(*a), Floats(*b)); }
  static Floats finish(Sum sum) { return to_floats(sum); }

  // The quantisation step for a group, from its largest magnitude and sum of squares. No partial dot product exceeds
  // the product of the two norms. With both at most 46,000, and 10 more from rounding, an int32 cannot overflow.
  static Floats step(Floats peak, Floats squares) {
    const Floats step = max(peak * splat(1 / 32766.0f), sqrt(squares) * splat(1 / 46000.0f));
    return max(splat(1e-20f), fma(step, splat(0), step));  // Integers cannot hold NaN or infinity, so the step is NaN.
  }

  // Writes a vector of each of a panel's steps. weights(input) gives those of one input, in units of the step.
  template <class Weights>
  static void store_weights(float* to, size_t steps, const Weights& weights) {
    for (size_t pair = 0; pair < steps; ++pair) {
      const size_t input = pair + pair / kLanes * kLanes;
      store(to + pair * kPanel, pair_up(weights(input), weights(input + kLanes)));
    }
  }

  // Writes `count` values, a multiple of two vectors, as one group of a row.
  static void store_inputs(uint8_t* to, const float* values, size_t count, Floats inverse) {
    for (size_t i = 0; i < count; i += 2 * kLanes) {
      store(reinterpret_cast<float*>(to) + i / 2,
            pair_up(load(values + i) * inverse, load(values + i + kLanes) * inverse));
    }
  }
};

// uint8 activations and int8 weights.
struct InBytes {
  using Sum = Sums;
  // The exponential would magnify the rounding of bytes, whereas mixing averages it. But mixing takes the full range
  // of a byte, which saturates without VNNI.
  using InScores = InPairs;
  using InMixing = std::conditional_t<kDotQuads == 1, InBytes, InPairs>;
  static constexpr size_t kInputs = kQuad, kSteps = kDotQuads, kGroupInputs = kGroup;
  static Sum add(Sum sum, const Ints* a, const Ints* b) { return add_dot(sum, a, b); }
  static Sum add(Sum sum, Floats a, Floats b) {
    const Ints left[kSteps] = {Ints(a)}, right[kSteps] = {Ints(b)};
    return add_dot(sum, left, right);
  }
  static Floats finish(Sum sum) { return to_floats(sum); }
};

template <class Math>
constexpr size_t kGroupSteps = Math::kGroupInputs / Math::kInputs;

}  // namespace
}  // namespace swin
