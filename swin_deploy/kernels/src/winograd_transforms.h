// The transforms of Winograd's F(4x4, 3x3), along one axis.
//
// The points are 0, 2/3, -2/3, 3/2, -3/2 and infinity, which keep the transformed values alike in size.
#pragma once

#include "lanes.h"

namespace swin {
namespace {

constexpr size_t kTileSide = 4, kReach = 6, kPlaces = kReach * kReach;
constexpr float kNear = 2.0f / 3, kFar = 1.5f;

// Each point's weights for a filter's three taps.
constexpr float kNearShare = 1 / (2 * kNear * kNear * (kNear * kNear - kFar * kFar));
constexpr float kFarShare = 1 / (2 * kFar * kFar * (kFar * kFar - kNear * kNear));
constexpr float kFilterTransform[kReach][3] = {
    {1, 0, 0},
    {kNearShare, kNearShare * kNear, kNearShare * kNear * kNear},
    {kNearShare, -kNearShare * kNear, kNearShare * kNear * kNear},
    {kFarShare, kFarShare * kFar, kFarShare * kFar * kFar},
    {kFarShare, -kFarShare * kFar, kFarShare * kFar * kFar},
    {0, 0, 1},
};

SWIN_INLINE inline void transform_inputs(const Floats (&d)[kReach], Floats (&v)[kReach]) {
  const Floats both = splat(-kNear * kNear - kFar * kFar);
  const Floats near_even = fma(d[2], splat(-kFar * kFar), d[4]), near_odd = fma(d[1], splat(-kFar * kFar), d[3]);
  const Floats far_even = fma(d[2], splat(-kNear * kNear), d[4]), far_odd = fma(d[1], splat(-kNear * kNear), d[3]);
  v[0] = fma(d[2], both, d[0] + d[4]);
  v[1] = fma(near_odd, splat(kNear), near_even);
  v[2] = fma(near_odd, splat(-kNear), near_even);
  v[3] = fma(far_odd, splat(kFar), far_even);
  v[4] = fma(far_odd, splat(-kFar), far_even);
  v[5] = fma(d[3], both, d[1] + d[5]);
}

SWIN_INLINE inline void transform_back(const Floats (&m)[kReach], Floats (&y)[kTileSide]) {
  const Floats near_sum = m[1] + m[2], near_gap = m[1] - m[2], far_sum = m[3] + m[4], far_gap = m[3] - m[4];
  y[0] = m[0] + near_sum + far_sum;
  y[1] = fma(near_gap, splat(kNear), far_gap * splat(kFar));
  y[2] = fma(near_sum, splat(kNear * kNear), far_sum * splat(kFar * kFar));
  y[3] = fma(near_gap, splat(kNear * kNear * kNear), fma(far_gap, splat(kFar * kFar * kFar), m[5]));
}

}  // namespace
}  // namespace swin
