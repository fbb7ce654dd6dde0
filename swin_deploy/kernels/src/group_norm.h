// GroupNorm of a map with its channels last, with its residual and its activation.
#pragma once

#include "functions.h"
#include "schedule.h"

namespace swin {
namespace {

// Sums are taken over runs of this many pixels and then added in doubles, in an order that no thread count changes.
constexpr size_t kSummedPixels = 128;

// For each channel of a run: its mean, and the sum of squares about that. A second pass finds the run in the cache.
inline void measure_run(const float* pixels, size_t count, size_t channels, float* means, float* squares) {
  for_vectors(channels, [&](size_t i, size_t) { store(means + i, splat(0)), store(squares + i, splat(0)); });
  for (size_t pixel = 0; pixel < count; ++pixel) {
    for_vectors(channels, [&](size_t i, size_t n) SWIN_INLINE {
      store(means + i, load(means + i) + load(pixels + pixel * channels + i, n));
    });
  }
  for_vectors(channels,
              [&](size_t i, size_t) { store(means + i, load(means + i) / splat(static_cast<float>(count))); });
  for (size_t pixel = 0; pixel < count; ++pixel) {
    for_vectors(channels, [&](size_t i, size_t n) SWIN_INLINE {
      const Floats gap = load(pixels + pixel * channels + i, n) - load(means + i);
      store(squares + i, fma(gap, gap, load(squares + i)));
    });
  }
}

inline void group_norm(const GroupNormProblem& p, Pool& pool) {
  const size_t area = p.x.height * p.x.breadth, channels = p.x.channels, members = channels / p.groups;
  const size_t runs = ceil_div(area, kSummedPixels);
  const Matrix moments = scratch_matrix(Slot::kBranch, 2 * p.x.images * runs, channels);
  const auto each_run = [&](const auto& task) {
    for_blocks(pool, p.x.images * runs, 1, runs, 1, [&](Range some, size_t) {
      for (size_t run = some.first; run < some.end(); ++run) {
        const Range pixels = piece(run % runs, kSummedPixels, area);
        task(run, (run / runs * area + pixels.first) * channels, pixels.count);
      }
    });
  };
  each_run([&](size_t run, size_t start, size_t count) {
    measure_run(p.x.data + start, count, channels, moments[2 * run], moments[2 * run + 1]);
  });

  // For each image: a row of means, and one of scales.
  const Matrix factors = scratch_matrix(Slot::kHidden, 2 * p.x.images, channels);
  for (size_t index = 0; index < p.x.images * p.groups; ++index) {
    const size_t image = index / p.groups;
    const Range own{index % p.groups * members, members};
    const auto average = [&](const auto& term) {
      double sum = 0;
      for (size_t run = 0; run < runs; ++run) {
        const auto count = static_cast<double>(piece(run, kSummedPixels, area).count);
        const Matrix pair = moments.from(2 * (image * runs + run));
        for (size_t c = own.first; c < own.end(); ++c) sum += term(count, pair[0][c], pair[1][c]);
      }
      return sum / static_cast<double>(area * members);
    };
    const double mean = average([](double count, double own_mean, double) { return count * own_mean; });
    const double variance = average([&](double count, double own_mean, double squares) {
      return squares + count * (own_mean - mean) * (own_mean - mean);
    });
    for (size_t c = own.first; c < own.end(); ++c) {
      factors[2 * image][c] = static_cast<float>(mean);
      factors[2 * image + 1][c] = static_cast<float>(p.norm.gain[c] / __builtin_sqrt(variance + p.norm.epsilon));
    }
  }

  each_run([&](size_t run, size_t start, size_t count) {
    const Matrix own = factors.from(2 * (run / runs));
    const Floats slope = splat(p.y.slope);
    for (size_t at = start; at < start + count * channels; at += channels) {
      for_vectors(channels, [&](size_t i, size_t n) SWIN_INLINE {
        Floats v = fma(load(p.x.data + at + i, n) - load(own[0] + i), load(own[1] + i), load(p.norm.bias + i, n));
        if (p.y.residual) v += load(p.y.residual + at + i, n);
        store(p.y.data + at + i, sloped(v, slope), n);
      });
    }
  });
}

}  // namespace
}  // namespace swin
