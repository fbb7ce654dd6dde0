// Polynomial GELU and exponential, each in place on a strip. Both are minimax fits, far finer than an INT8 step.
#pragma once

#include "lanes.h"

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

// x * Phi(x) = max(x, 0) - |x| * Phi(-|x|), within 5e-4. The fourth root of that tail is nearly a cubic.
SWIN_INLINE inline void gelu(Strip& x) {
  static constexpr float kRoot[] = {0.0120449247f, -0.0511716892f, -0.173067972f, 0.84302356f};
  Strip size, tail;
  SWIN_EACH(i, kStrip) size[i] = min(splat(3.98837637f), abs(x[i]));
  polynomial(size, kRoot, tail);
  SWIN_EACH(i, kStrip) tail[i] *= tail[i];
  SWIN_EACH(i, kStrip) x[i] = fma(-(size[i] * tail[i]), tail[i], max(splat(0), x[i]));
}

// scale * 2 ** x for x <= 0, within a relative 1e-4. The floor keeps clear of slow subnormals.
SWIN_INLINE inline void scaled_exp2(Strip& x, float scale) {
  const float terms[] = {0.0551717449f * scale, 0.24261132f * scale, 0.693260975f * scale, 0.999928037f * scale};
  Strip whole, fraction;
  SWIN_EACH(i, kStrip) x[i] = max(splat(-64), x[i]);
  SWIN_EACH(i, kStrip) whole[i] = x[i] + splat(kRounder);
  SWIN_EACH(i, kStrip) fraction[i] = fma(whole[i], splat(-1), splat(kRounder)) + x[i];
  polynomial(fraction, terms, x);
  SWIN_EACH(i, kStrip) x[i] = times_power_of_two(x[i], whole[i]);
}

}  // namespace
}  // namespace swin
