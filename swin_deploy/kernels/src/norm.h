// LayerNorm.
#pragma once

#include "lanes.h"

namespace swin {
namespace {

// Normalises up to kLanes rows, whose statistics then share one vector, and hands each piece of the result
// to sink(row, offset, values, lanes). A null row is skipped.
template <class Sink>
SWIN_INLINE inline void normalise(const float* const* rows, size_t count, size_t width, const Norm& norm,
                                  const Sink& sink) {
  Floats totals[kLanes];
  const auto average = [&](const auto& add) SWIN_INLINE {
    for (size_t r = 0; r < kLanes; ++r) {
      Floats total = splat(0);
      if (r < count && rows[r]) {
        for_vectors(width, [&](size_t i, size_t n) { total = add(total, load(rows[r] + i, n), r, n); });
      }
      totals[r] = total;
    }
    return sum_each(totals) * splat(1.0f / static_cast<float>(width));
  };
  float means[kLanes], gains[kLanes];
  store(means, average([](Floats total, Floats x, size_t, size_t) { return total + x; }));
  const Floats variances = average([&](Floats total, Floats x, size_t r, size_t n) {
    const Floats centred = n == kLanes ? x - splat(means[r]) : keep_first(x - splat(means[r]), n);
    return fma(centred, centred, total);
  });
  store(gains, splat(1) / sqrt(variances + splat(norm.epsilon)));

  const float *const gain = norm.gain, *const bias = norm.bias;
  for (size_t r = 0; r < count; ++r) {
    const float* const row = rows[r];
    if (!row) continue;
    const Floats mean = splat(means[r]), scale = splat(gains[r]);
    for_vectors(width, [&](size_t i, size_t n) {
      sink(r, i, fma((load(row + i, n) - mean) * scale, load(gain + i, n), load(bias + i, n)), n);
    });
  }
}

// Normalises rows of `from` into rows of `to`.
inline void normalise_rows(Matrix from, Matrix to, size_t count, size_t width, const Norm& norm) {
  for (size_t first = 0; first < count; first += kLanes) {
    const size_t some = least(kLanes, count - first);
    const float* rows[kLanes];
    for (size_t r = 0; r < some; ++r) rows[r] = from[first + r];
    normalise(rows, some, width, norm, [=](size_t r, size_t i, Floats v, size_t n) { store(to[first + r] + i, v, n); });
  }
}

}  // namespace
}  // namespace swin
