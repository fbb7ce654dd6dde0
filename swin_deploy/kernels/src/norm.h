// LayerNorm, for up to kLanes rows at a time, whose statistics then share one vector.
#pragma once

#include "lanes.h"

namespace swin {
namespace {

// Up to kLanes rows. Whole strips can be read, because the spare entries repeat the last row.
struct RowBlock {
  const float* rows[kLanes];
  size_t count;

  template <class Row>
  RowBlock(size_t some, const Row& row) : count(some) {
    for (size_t r = 0; r < kLanes; ++r) rows[r] = r < some ? row(r) : rows[some - 1];
  }
  SWIN_INLINE void read(size_t first, size_t offset, size_t lanes, Strip& v) const {
    SWIN_EACH(r, kStrip) v[r] = load(rows[first + r] + offset, lanes);
  }
};

class Normaliser {
 public:
  // One pass finds both moments. Taking them about a row's first value keeps a large mean from cancelling, but can
  // still lose two digits. A second pass, about the mean, is `exact` to rounding.
  Normaliser(const RowBlock& block, size_t width, const Norm& norm, bool exact) : gain_(norm.gain), bias_(norm.bias) {
    for (size_t r = 0; r < kLanes; ++r) means_[r] = block.rows[r][0];
    measure(block, width, norm);
    if (exact) measure(block, width, norm);
  }

  // Gives a function that normalises pieces of the strip that starts at row `first`. Spare lanes end as zero.
  SWIN_INLINE auto operator()(size_t first) const {
    Strip means, scales;
    SWIN_EACH(r, kStrip) means[r] = splat(means_[first + r]), scales[r] = splat(scales_[first + r]);
    return [means, scales, gain = gain_, bias = bias_](size_t offset, size_t lanes, Strip& v) SWIN_INLINE {
      const Floats g = load(gain + offset, lanes), b = load(bias + offset, lanes);
      SWIN_EACH(r, kStrip) v[r] = fma((v[r] - means[r]) * scales[r], g, b);
    };
  }

 private:
  __attribute__((noinline)) void measure(const RowBlock& block, size_t width, const Norm& norm) {
    Floats sums[kLanes], squares[kLanes];
    SWIN_EACH(strip, kLanes / kStrip) {
      const size_t first = strip * kStrip;
      Strip sum{}, square{}, v;
      for_vectors(first < block.count ? width : 0, [&](size_t i, size_t n) SWIN_INLINE {
        block.read(first, i, n, v);
        SWIN_EACH(r, kStrip) {
          v[r] -= splat(means_[first + r]);
          if (n < kLanes) v[r] = keep_first(v[r], n);
          sum[r] += v[r];
          square[r] = fma(v[r], v[r], square[r]);
        }
      });
      SWIN_EACH(r, kStrip) sums[first + r] = sum[r], squares[first + r] = square[r];
    }
    const Floats share = splat(1.0f / static_cast<float>(width)), offset = sum_each(sums) * share;
    const Floats variance = max(splat(0), sum_each(squares) * share - offset * offset);
    store(means_, load(means_) + offset);
    store(scales_, splat(1) / sqrt(variance + splat(norm.epsilon)));
  }

  const float *gain_, *bias_;
  float means_[kLanes], scales_[kLanes];
};

// Normalises rows of `from` into rows of `to`, which may be the same.
inline void normalise_rows(Matrix from, Matrix to, size_t count, size_t width, const Norm& norm, bool exact) {
  for (size_t start = 0; start < count; start += kLanes) {
    const RowBlock block(least(kLanes, count - start), [&](size_t r) { return from[start + r]; });
    const Normaliser normaliser(block, width, norm, exact);
    for (size_t first = 0; first < block.count; first += kStrip) {
      const auto normalise = normaliser(first);
      for_vectors(width, [&](size_t i, size_t n) SWIN_INLINE {
        Strip v;
        block.read(first, i, n, v);
        normalise(i, n, v);
        SWIN_EACH(r, kStrip) store(to[least(start + first + r, count - 1)] + i, v[r], n);
      });
    }
  }
}

}  // namespace
}  // namespace swin
