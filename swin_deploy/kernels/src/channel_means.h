// The mean of each channel of a map, as a global average pool takes it.
#pragma once

#include "schedule.h"

namespace swin {
namespace {

// Sums are taken over runs of pixels and then added in doubles, in an order that no thread count changes.
inline void channel_means(const ChannelMeansProblem& p, Pool& pool) {
  constexpr size_t kRunPixels = 64, kAtOnce = 8;
  const size_t channels = p.channels, runs = ceil_div(p.pixels, kRunPixels);
  const Matrix sums = scratch_matrix(Slot::kBranch, p.images * runs, channels);
  const auto sum_run = [=](size_t index) {
    const Range run = piece(index % runs, kRunPixels, p.pixels);
    const float* const x = p.x + (index / runs * p.pixels + run.first) * channels;
    for (size_t first = 0; first < run.count; first += kAtOnce) {
      for_vectors(channels, [=](size_t i, size_t n) SWIN_INLINE {
        Floats sum = first ? load(sums[index] + i) : splat(0);
        for (size_t pixel = first; pixel < least(first + kAtOnce, run.count); ++pixel)
          sum += load(x + pixel * channels + i, n);
        store(sums[index] + i, sum);
      });
    }
  };
  for_blocks(pool, p.images * runs, 1, p.images * runs, 1, [&](Range some, size_t) {
    for (size_t index = some.first; index < some.end(); ++index) sum_run(index);
  });
  for_rows(pool, p.images * channels, [&](Range some) {
    for (size_t i = some.first; i < some.end(); ++i) {
      const Matrix own = sums.from(i / channels * runs, i % channels);
      double total = 0;
      for (size_t run = 0; run < runs; ++run) total += *own[run];
      p.y[i] = static_cast<float>(total / static_cast<double>(p.pixels));
    }
  });
}

}  // namespace
}  // namespace swin
