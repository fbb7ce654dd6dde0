// Polynomial GELU and exponential, each in place on a strip. All are minimax fits, whose error is
// below the rounding error of the arithmetic that uses them.
#pragma once

#include "arithmetic.h"

namespace swin {
namespace {

constexpr float kLog2E = 1.44269504f;
// Adding this rounds a float to a whole number, and leaves that number in its low bits.
constexpr float kRounder = 0x1.8p23f;

template <size_t N>
SWIN_INLINE inline void polynomial(const Strip& x, const float (&highest_first)[N], Strip& y) {
  SWIN_EACH(i, kStrip) y[i] = splat(highest_first[0]);
  SWIN_EACH(power, N - 1) {
    SWIN_EACH(i, kStrip) y[i] = fma(y[i], x[i], splat(highest_first[power + 1]));
  }
}

// x * Phi(x) = max(x, 0) - |x| * Phi(-|x|). A root of that tail is nearly a polynomial, up to where it vanishes.
template <size_t Squarings, size_t N>
SWIN_INLINE inline void gelu(Strip& x, float reach, const float (&root)[N]) {
  Strip size, tail;
  SWIN_EACH(i, kStrip) size[i] = min(splat(reach), abs(x[i]));
  polynomial(size, root, tail);
  SWIN_EACH(squaring, Squarings - 1) {
    SWIN_EACH(i, kStrip) tail[i] *= tail[i];
  }
  SWIN_EACH(i, kStrip) x[i] = fma(-(size[i] * tail[i]), tail[i], max(splat(0), x[i]));
}

template <class Math>
SWIN_INLINE inline void gelu(Strip& x) {
  if constexpr (is<Math, InBytes>) {  // within 5e-4
    gelu<2>(x, 3.98837637f, {0.0120449247f, -0.0511716892f, -0.173067972f, 0.84302356f});
  } else if constexpr (!is<Math, InFloats>) {  // within 2e-6
    gelu<3>(x, 5.0f, {-0.000191415447f, 0.0019437209f, -0.00112104508f, -0.0317033695f, -0.0915023091f, 0.917005819f});
  } else {  // within 1e-7
    gelu<3>(x, 5.6f,
            {-2.90628273e-07f, 7.39944112e-06f, -5.97622771e-05f, 3.2692448e-05f, 0.00150728103f, -0.000674951932f,
             -0.0319264334f, -0.0914578398f, 0.917004045f});
  }
}

// ReLU and its leaky relative. NaN stays NaN.
SWIN_INLINE inline Floats sloped(Floats x, Floats slope) { return x < splat(0) ? x * slope : x; }

template <class Math>
SWIN_INLINE inline void activate(Strip& x, Activation activation) {
  if (activation.gelu) return gelu<Math>(x);
  SWIN_EACH(i, kStrip) x[i] = sloped(x[i], splat(activation.slope));
}

// scale * 2 ** x for x <= 0, within a relative 1e-4, or 1e-7 in floats. The floor keeps clear of slow subnormals.
template <class Math>
SWIN_INLINE inline void scaled_exp2(Strip& x, float scale) {
  Strip whole, fraction;
  SWIN_EACH(i, kStrip) x[i] = max(splat(-64), x[i]);
  SWIN_EACH(i, kStrip) whole[i] = x[i] + splat(kRounder);
  SWIN_EACH(i, kStrip) fraction[i] = fma(whole[i], splat(-1), splat(kRounder)) + x[i];
  if constexpr (is<Math, InFloats>) {
    polynomial(fraction,
               {0.0013276492f * scale, 0.00967554913f * scale, 0.0555071329f * scale, 0.240221196f * scale,
                0.693146967f * scale, 1.00000007f * scale},
               x);
  } else {
    polynomial(fraction, {0.0551717449f * scale, 0.24261132f * scale, 0.693260975f * scale, 0.999928037f * scale}, x);
  }
  SWIN_EACH(i, kStrip) x[i] = times_power_of_two(x[i], whole[i]);
}

}  // namespace
}  // namespace swin
