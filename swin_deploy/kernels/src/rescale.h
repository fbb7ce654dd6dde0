// Applying a map's factors: in a pass of its own, or as a convolution reads the map.
#pragma once

#include "map_output.h"
#include "schedule.h"

namespace swin {
namespace {

// What a map's factors and slope do to one vector of an image's channels.
class Rescaler {
 public:
  Rescaler(const Map& x, size_t image, size_t channel, size_t lanes) : slope_(splat(x.slope)) {
    const float* const factors = x.factors_of(image) + channel;
    mean_ = load(factors, lanes);
    scale_ = load(factors + x.channels, lanes);
    bias_ = load(factors + 2 * x.channels, lanes);
  }

  SWIN_INLINE Floats without_slope(Floats v) const { return fma(v - mean_, scale_, bias_); }
  SWIN_INLINE Floats operator()(Floats v) const { return sloped(without_slope(v), slope_); }

 private:
  Floats slope_, mean_, scale_, bias_;
};

__attribute__((noinline)) void rescale_pixel(const Map& map, size_t image, const float* from, float* to) {
  const Map x = map;
  for_vectors(x.channels,
              [&](size_t i, size_t n) SWIN_INLINE { store(to + i, Rescaler(x, image, i, n)(load(from + i, n)), n); });
}

// Copies the channels of a pixel as a convolution sees them.
SWIN_INLINE inline void copy_pixel(const Map& x, size_t image, const float* from, float* to) {
  if (x.factors) return rescale_pixel(x, image, from, to);
  for_vectors(x.channels, [&](size_t i, size_t n) SWIN_INLINE { store(to + i, load(from + i, n), n); });
}

inline void rescale(const RescaleProblem& problem, Pool& pool) {
  constexpr size_t kRunPixels = 128;
  const size_t area = problem.x.height * problem.x.breadth, runs = ceil_div(area, kRunPixels);
  for_blocks(pool, problem.x.images * runs, 1, runs, 1, [&](Range some, size_t) {
    const RescaleProblem p = problem;  // With a copy, the compiler need not read it again after every store.
    const size_t channels = p.x.channels;
    for (size_t run = some.first; run < some.end(); ++run) {
      const size_t image = run / runs;
      const Range pixels = piece(run % runs, kRunPixels, area);
      for (size_t pixel = pixels.first; pixel < pixels.end(); ++pixel) {
        for_vectors(channels, [&](size_t i, size_t n) SWIN_INLINE {
          const size_t at = (image * area + pixel) * channels + i;
          __builtin_prefetch(p.x.data + at + kFloatsAhead, 0, 2);
          Floats v = Rescaler(p.x, image, i, n).without_slope(load(p.x.data + at, n));
          if (p.residual.data) {
            __builtin_prefetch(p.residual.data + at + kFloatsAhead, 0, 2);
            const Floats other = load(p.residual.data + at, n);
            v += p.residual.factors ? Rescaler(p.residual, image, i, n).without_slope(other) : other;
          }
          store(p.y + at, sloped(v, splat(p.x.slope)), n);
        });
      }
    }
  });
}

}  // namespace
}  // namespace swin
