// Resizing a map with its channels last, or planes, with nearest or linear sampling.
#pragma once

#include "map_output.h"
#include "schedule.h"

namespace swin {
namespace {

// The two pixels that a resized one reads along an axis, and their shares.
struct Blend {
  uint32_t first, second;
  float first_share, second_share;
};

// The arithmetic is in floats and in ONNX Runtime's order, so that `nearest` takes the very same pixels.
inline Blend blend_at(Sampling sampling, size_t index, size_t from, size_t to) {
  const auto i = static_cast<float>(index), before = static_cast<float>(from), after = static_cast<float>(to);
  float place = (i + 0.5f) / (after / before) - 0.5f;
  if (sampling == Sampling::kNearest) place = __builtin_floorf(i / (after / before));
  if (sampling == Sampling::kLinearCorners) place = to > 1 ? i * (before - 1) / (after - 1) : 0;
  place = place < 0 ? 0 : place > before - 1 ? before - 1 : place;
  const auto first = static_cast<uint32_t>(place);
  const float share = place - static_cast<float>(first);
  // A pixel with no share is not read, so that it cannot spread a NaN.
  return {first, share > 0 ? first + 1 : first, 1 - share, share};
}

// The blends of one axis. One more at each end has no shares, and stands for a convolution's padding.
inline const Blend* blends_along(Sampling sampling, size_t from, size_t to) {
  auto* const blends = static_cast<Blend*>(scratch(Slot::kTaps, (to + 2) * sizeof(Blend))) + 1;
  for (size_t i = 0; i < to; ++i) blends[i] = blend_at(sampling, i, from, to);
  blends[-1] = {blends[0].first, blends[0].first, 0, 0};
  blends[to] = {blends[to - 1].first, blends[to - 1].first, 0, 0};
  return blends;
}

SWIN_INLINE inline Floats blended(const Blend& blend, Floats first, Floats second) {
  return fma(first, splat(blend.first_share), second * splat(blend.second_share));
}

inline void resize_map(const ResizeProblem& p, Pool& pool) {
  const size_t channels = p.x.channels;
  const Blend* const across = blends_along(p.sampling, p.x.breadth, p.y.breadth);
  for_blocks(pool, p.x.images * p.y.height, 1, p.y.height, 1, [&](Range rows, size_t) {
    const Matrix mixed = scratch_matrix(Slot::kTask, p.x.breadth, channels);
    const Floats slope = splat(p.y.slope);
    for (size_t index = rows.first; index < rows.end(); ++index) {
      const size_t image = index / p.y.height;
      const Blend down = blend_at(p.sampling, index % p.y.height, p.x.height, p.y.height);
      for (size_t column = 0; column < p.x.breadth; ++column) {
        const float *const above = p.x.at(image, down.first, column), *const below = p.x.at(image, down.second, column);
        for_vectors(channels, [&](size_t i, size_t n) SWIN_INLINE {
          store(mixed[column] + i, blended(down, load(above + i, n), load(below + i, n)));
        });
      }
      for (size_t column = 0; column < p.y.breadth; ++column) {
        const Blend blend = across[column];
        const size_t at = (index * p.y.breadth + column) * channels;
        for_vectors(channels, [&](size_t i, size_t n) SWIN_INLINE {
          Floats v = blended(blend, load(mixed[blend.first] + i), load(mixed[blend.second] + i));
          if (p.y.residual) v += load(p.y.residual + at + i, n);
          store(p.y.data + at + i, sloped(v, slope), n);
        });
      }
    }
  });
}

// Each source row is resized across once, and kept while the rows of the result still read it.
inline void resize_planes(const ResizeProblem& p, Pool& pool) {
  const size_t breadth = p.y.breadth;
  const bool is_large = p.x.images * p.y.height * breadth > kLargerThanCache;
  const Blend* const across = blends_along(p.sampling, p.x.breadth, breadth);
  for_blocks(pool, p.x.images * p.y.height, 1, 4 * p.y.height, 1, [&](Range rows, size_t) {
    const Matrix kept = scratch_matrix(Slot::kTask, 2, breadth);
    const float* held[2] = {};
    const auto resized_row = [&](size_t plane, size_t row) {
      const float* const from = p.x.at(plane, row, 0);
      float* const to = kept[row % 2];
      if (held[row % 2] != from) {
        for (size_t i = 0; i < breadth; ++i) {
          to[i] = from[across[i].first] * across[i].first_share + from[across[i].second] * across[i].second_share;
        }
      }
      held[row % 2] = from;
      return to;
    };
    for (size_t index = rows.first; index < rows.end(); ++index) {
      const Blend down = blend_at(p.sampling, index % p.y.height, p.x.height, p.y.height);
      const float* const above = resized_row(index / p.y.height, down.first);
      const float* const below = resized_row(index / p.y.height, down.second);
      float* const to = p.y.data + index * breadth;
      const bool streams = is_large && reinterpret_cast<uintptr_t>(to) % sizeof(Floats) == 0;
      for_vectors(breadth, [&](size_t i, size_t n) SWIN_INLINE {
        const Floats v = blended(down, load(above + i), load(below + i));
        streams&& n == kLanes ? stream(to + i, v) : store(to + i, v, n);
      });
    }
    finish_streaming();
  });
}

}  // namespace
}  // namespace swin
