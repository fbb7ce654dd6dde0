// GroupNorm of a map with its channels last, with its residual and its activation.
#pragma once

#include "functions.h"
#include "schedule.h"

namespace swin {
namespace {

// Sums are taken over runs of this many pixels and then added in doubles, in an order that no thread count changes.
constexpr size_t kSummedPixels = 128;
// The hardware does not fetch across the end of a page.
constexpr size_t kFloatsAhead = 1024;

// For each channel of a run: its mean, and the sum of squares about that. Both are summed about the mean of the first
// few pixels, so that one pass loses no digits to a large mean.
inline void measure_run(const float* pixels, size_t count, size_t channels, float* means, float* squares) {
  constexpr size_t kAtOnce = 8;
  float* const origins = scratch_matrix(Slot::kRow, 1, channels).data;
  for_vectors(channels, [&](size_t i, size_t n) {
    Floats sum = splat(0);
    SWIN_EACH(pixel, kAtOnce) sum += load(pixels + least(pixel, count - 1) * channels + i, n);
    store(origins + i, sum * splat(1.0f / kAtOnce));
  });
  for (size_t first = 0; first < count; first += kAtOnce) {
    const size_t end = least(first + kAtOnce, count);
    for_vectors(channels, [&](size_t i, size_t n) SWIN_INLINE {
      const Floats origin = load(origins + i);
      Floats sum = splat(0), square = splat(0);
      for (size_t pixel = first; pixel < end; ++pixel) {
        const Floats gap = load(pixels + pixel * channels + i, n) - origin;
        __builtin_prefetch(pixels + pixel * channels + i + most(kFloatsAhead, kAtOnce * channels), 0, 2);
        sum += gap;
        square = fma(gap, gap, square);
      }
      store(means + i, first ? load(means + i) + sum : sum);
      store(squares + i, first ? load(squares + i) + square : square);
    });
  }
  for_vectors(channels, [&](size_t i, size_t) {
    const Floats sum = load(means + i), gap = sum / splat(static_cast<float>(count));
    store(means + i, load(origins + i) + gap);
    store(squares + i, max(splat(0), fma(-gap, sum, load(squares + i))));
  });
}

struct Moments {
  double mean, variance;
};

// Those of up to a panel of one image's channels. `runs` has the two rows of each of its runs.
inline void join_runs(Matrix runs, size_t area, Range channels, Moments* totals) {
  const float* const origins = runs[0] + channels.first;
  double sums[kPanel] = {}, squares[kPanel] = {};
  for (size_t run = 0; run * kSummedPixels < area; ++run) {
    const auto count = static_cast<double>(piece(run, kSummedPixels, area).count);
    const Matrix own = runs.from(2 * run, channels.first);
    for (size_t c = 0; c < kPanel; ++c) {
      const double gap = double{own[0][c]} - origins[c];
      sums[c] += count * gap;
      squares[c] += own[1][c] + count * gap * gap;
    }
  }
  for (size_t c = 0; c < channels.count; ++c) {
    const double gap = sums[c] / static_cast<double>(area);
    totals[channels.first + c] = {origins[c] + gap, squares[c] / static_cast<double>(area) - gap * gap};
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

  auto* const totals = static_cast<Moments*>(scratch(Slot::kInput, p.x.images * channels * sizeof(Moments)));
  const size_t panels = ceil_div(channels, kPanel);
  pool.for_each(p.x.images * panels, [&](size_t index) {
    const size_t image = index / panels;
    join_runs(moments.from(2 * image * runs), area, piece(index % panels, kPanel, channels), totals + image * channels);
  });

  // For each image: a row of means, and one of scales.
  const Matrix factors = scratch_matrix(Slot::kHidden, 2 * p.x.images, channels);
  for (size_t index = 0; index < p.x.images * p.groups; ++index) {
    const size_t image = index / p.groups;
    const Range own{index % p.groups * members, members};
    const auto average = [&](const auto& term) {
      double sum = 0;
      for (size_t c = own.first; c < own.end(); ++c) sum += term(totals[image * channels + c]);
      return sum / static_cast<double>(members);
    };
    const double mean = average([](Moments each) { return each.mean; });
    const double variance =
        average([&](Moments each) { return each.variance + (each.mean - mean) * (each.mean - mean); });
    for (size_t c = own.first; c < own.end(); ++c) {
      factors[2 * image][c] = static_cast<float>(mean);
      factors[2 * image + 1][c] = static_cast<float>(p.norm.gain[c] / __builtin_sqrt(variance + p.norm.epsilon));
    }
  }

  each_run([&](size_t run, size_t start, size_t count) {
    const Matrix own = factors.from(2 * (run / runs));
    const Floats slope = splat(p.y.slope);
    const float *const x = p.x.data, *const residual = p.y.residual, *const bias = p.norm.bias;
    float* const y = p.y.data;
    for (size_t at = start; at < start + count * channels; at += channels) {
      for_vectors(channels, [&](size_t i, size_t n) SWIN_INLINE {
        __builtin_prefetch(x + at + i + kFloatsAhead, 0, 2);
        Floats v = fma(load(x + at + i, n) - load(own[0] + i), load(own[1] + i), load(bias + i, n));
        if (residual) {
          __builtin_prefetch(residual + at + i + kFloatsAhead, 0, 2);
          v += load(residual + at + i, n);
        }
        store(y + at + i, sloped(v, slope), n);
      });
    }
  });
}

}  // namespace
}  // namespace swin
