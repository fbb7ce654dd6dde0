// The three ways to multiply. Every algorithm is a template over one of them.
//
// Each adds one step of four bytes to every lane of a sum, so they share their tiles and the layout of their weights.
#pragma once

#include <type_traits>

#include "lanes.h"

namespace swin {
namespace {

template <class Math, class Other>
constexpr bool is = std::is_same_v<Math, Other>;

// kInputs fill a step, and kGroupInputs are summed in registers. One call of `add` takes kSteps steps.
// A head's own products use InHead.
struct InFloats {
  using Sum = Floats;
  using InHead = InFloats;
  static constexpr size_t kInputs = 1, kSteps = 1, kGroupInputs = kGroup;
  static Sum add(Sum sum, Floats a, Floats b) { return fma(a, b, sum); }
  static Sum add(Sum sum, const Ints* a, const Ints* b) { return add(sum, Floats(*a), Floats(*b)); }
  static Floats finish(Sum sum) { return sum; }
};

// int16. Input i is paired with input i + kLanes.
struct InPairs {
  using Sum = Sums;
  using InHead = InPairs;
  static constexpr size_t kInputs = 2, kSteps = 1, kGroupInputs = kGroup;
  static Sum add(Sum sum, Floats a, Floats b) { return add_pair_dot(sum, a, b); }
  static Sum add(Sum sum, const Ints* a, const Ints* b) { return add(sum, Floats(*a), Floats(*b)); }
  static Floats finish(Sum sum) { return to_floats(sum); }

  // The step of a group with this largest magnitude and this sum of squares. No partial dot product exceeds the
  // product of the two lengths. With both at most 46,000, and 10 more from rounding, an int32 cannot overflow.
  static Floats step(Floats peak, Floats squares) {
    const Floats step = max(peak * splat(1 / 32766.0f), sqrt(squares) * splat(1 / 46000.0f));
    return max(splat(1e-20f), fma(step, splat(0), step));  // Integers cannot hold NaN or infinity, so the step is NaN.
  }
};

// uint8 activations and int8 weights.
struct InBytes {
  using Sum = Sums;
  using InHead = InPairs;
  static constexpr size_t kInputs = kQuad, kSteps = kDotQuads, kGroupInputs = kGroup;
  static Sum add(Sum sum, const Ints* a, const Ints* b) { return add_dot(sum, a, b); }
  static Floats finish(Sum sum) { return to_floats(sum); }
};

template <class Math>
constexpr size_t kGroupSteps = Math::kGroupInputs / Math::kInputs;

}  // namespace
}  // namespace swin
