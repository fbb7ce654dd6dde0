// Polynomial GELU and exponential. Both are minimax fits, far finer than an INT8 step.
#pragma once

#include "lanes.h"

namespace swin {
namespace {

template <size_t N>
SWIN_INLINE inline Floats polynomial(Floats x, const float (&highest_first)[N]) {
  Floats y = splat(highest_first[0]);
  SWIN_UNROLL for (size_t i = 1; i < N; ++i) y = fma(y, x, splat(highest_first[i]));
  return y;
}

// x * Phi(x), within 2e-4. Phi - 1/2 is an odd polynomial on [-4, 4] that reaches 1/2 at the end.
inline Floats gelu(Floats x) {
  static constexpr float kOdd[] = {2.258844814e-08f, -1.588840927e-06f, 4.776419624e-05f, -8.121909044e-04f,
                                   8.763710856e-03f, -6.455447250e-02f, 3.978703502e-01f};
  const Floats floored = max(splat(-4), x);
  const Floats clamped = min(splat(4), floored);
  return floored * fma(clamped, polynomial(clamped * clamped, kOdd), splat(0.5f));
}

// 2 ** x for x <= 0, within a relative 1e-4. The floor keeps later products clear of slow subnormals.
inline Floats exp2(Floats x) {
  static constexpr float kFraction[] = {0.0551717449f, 0.24261132f, 0.693260975f, 0.999928037f};
  x = max(splat(-64), x);
  const Floats whole = nearest(x);
  return times_power_of_two(polynomial(x - whole, kFraction), whole);
}

}  // namespace
}  // namespace swin
