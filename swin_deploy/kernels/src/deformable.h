// Multi-scale deformable attention: sample each level bilinearly, weigh the samples and add them up, storing none.
#pragma once

#include "map_output.h"
#include "schedule.h"

namespace swin {
namespace {

// For each of a head's samples: the level that it reads, as floats, so that a vector of samples is placed at once.
struct SampledLevels {
  alignas(64) float heights[kMostSamples] = {}, breadths[kMostSamples] = {}, starts[kMostSamples] = {};

  explicit SampledLevels(const DeformableProblem& p) {
    size_t start = 0;
    for (size_t level = 0; level < p.levels; ++level) {
      const int32_t height = p.sides[2 * level], breadth = p.sides[2 * level + 1];
      for (size_t sample = level * p.points; sample < (level + 1) * p.points; ++sample) {
        heights[sample] = static_cast<float>(height);
        breadths[sample] = static_cast<float>(breadth);
        starts[sample] = static_cast<float>(start);
      }
      start += static_cast<size_t>(height) * static_cast<size_t>(breadth);
    }
  }
};

// One head's values of a broadcast tensor, as [samples][x, y].
inline void spread(const DeformableProblem& p, const Broadcast& from, size_t image, size_t query, size_t head,
                   float* to) {
  const size_t* const strides = from.strides;
  const float* const own = from.data + image * strides[0] + query * strides[1] + head * strides[2];
  for (size_t level = 0; level < p.levels; ++level) {
    for (size_t point = 0; point < p.points; ++point, to += 2) {
      to[0] = own[level * strides[3] + point * strides[4]];
      to[1] = own[level * strides[3] + point * strides[4] + strides[5]];
    }
  }
}

// The two neighbours of some places along an axis. One outside the level has no share, and an index that is inside.
struct Neighbours {
  Floats index[2], share[2];

  SWIN_INLINE Neighbours(Floats grid, Floats length) {
    const Floats place = fma(grid + splat(1), length * splat(0.5f), splat(-0.5f));
    const Floats rounded = nearest(place), below = rounded > place ? rounded - splat(1) : rounded;
    const Floats last = max(length - splat(1), splat(0));
    SWIN_EACH(side, 2) {
      const Floats own = below + splat(side);
      index[side] = min(max(own, splat(0)), last);
      // The comparisons are false for NaN, which therefore reaches the result.
      share[side] = (own < splat(0)) | (own > last) ? splat(0) : side ? place - below : splat(1) - (place - below);
    }
  }
};

// For each of four corners and each sample: its token, and its share in the result.
struct Corners {
  alignas(64) int32_t tokens[4][kMostSamples];
  alignas(64) float shares[4][kMostSamples];
};

inline void place_samples(const SampledLevels& levels, size_t samples, const float* offsets, const float* scale,
                          const float* base, const float* weights, Corners& corners) {
  for_vectors(samples, [&](size_t i, size_t n) SWIN_INLINE {
    const size_t front = least(2 * n, kLanes), back = 2 * n - front, at = 2 * i;
    const Floats first = fma(load(offsets + at, front), load(scale + at), load(base + at));
    const Floats second = fma(load(offsets + at + front, back), load(scale + at + kLanes), load(base + at + kLanes));
    const Floats breadth = load(levels.breadths + i), weight = load(weights + i, n);
    const Neighbours across(even_lanes(first, second), breadth),
        down(odd_lanes(first, second), load(levels.heights + i));
    SWIN_EACH(corner, 4) {
      const Floats token = fma(down.index[corner / 2], breadth, across.index[corner % 2]) + load(levels.starts + i);
      const Sums whole = __builtin_convertvector(token, Sums);
      __builtin_memcpy(corners.tokens[corner] + i, &whole, sizeof whole);
      store(corners.shares[corner] + i, down.share[corner / 2] * across.share[corner % 2] * weight);
    }
  });
}

// Adds up one head's samples, for `Vectors` of its channels. A token's values start every `width`.
template <size_t Vectors>
SWIN_INLINE inline void add_samples(const Corners& corners, size_t samples, const float* values, size_t width,
                                    size_t lanes, float* to) {
  Floats sums[4][Vectors] = {};
  for (size_t sample = 0; sample < samples; ++sample) {
    SWIN_EACH(corner, 4) {
      const float* const from = values + static_cast<size_t>(corners.tokens[corner][sample]) * width;
      const Floats share = splat(corners.shares[corner][sample]);
      SWIN_EACH(v, Vectors) sums[corner][v] = fma(load(from + v * kLanes, lanes), share, sums[corner][v]);
    }
  }
  SWIN_EACH(v, Vectors) store(to + v * kLanes, (sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]), lanes);
}

// A task takes a run of queries, one head at a time. Neighbours read nearly the same values, which then stay in the
// first-level cache. All their samples are placed before any is read, so that no read waits for its address.
inline void deformable_attention(const DeformableProblem& p, Pool& pool) {
  constexpr size_t kQueries = 128, kAtOnce = 8;
  const SampledLevels levels(p);
  const size_t samples = p.levels * p.points, width = p.heads * p.depth;
  const bool varies_by_head = p.scale.strides[2] || p.base.strides[2];
  for_blocks(pool, p.queries, kAtOnce, kQueries, p.images, [&](Range queries, size_t image) {
    alignas(64) float scales[kAtOnce][2 * kMostSamples] = {}, bases[kAtOnce][2 * kMostSamples] = {};
    Corners corners[kAtOnce];
    for (size_t start = queries.first; start < queries.end(); start += kAtOnce) {
      const size_t count = least(kAtOnce, queries.end() - start);
      for (size_t head = 0; head < p.heads; ++head) {
        const auto own = [&](size_t i) { return (image * p.queries + start + i) * p.heads + head; };
        for (size_t i = 0; i < count; ++i) {
          if (!head || varies_by_head) {
            spread(p, p.scale, image, start + i, head, scales[i]);
            spread(p, p.base, image, start + i, head, bases[i]);
          }
          const size_t at = own(i) * samples, later = own(i + kAtOnce) * samples;
          fetch(p.offsets + 2 * later, 2 * samples);
          fetch(p.shares + later, samples);
          fetch(p.y + own(i + kAtOnce) * p.depth, p.depth);
          place_samples(levels, samples, p.offsets + 2 * at, scales[i], bases[i], p.shares + at, corners[i]);
        }
        const float* const values = p.values + image * p.tokens * width + head * p.depth;
        for (size_t i = 0; i < count; ++i) {
          float* const to = p.y + own(i) * p.depth;
          size_t first = 0;
          for (; first + 2 * kLanes <= p.depth; first += 2 * kLanes) {
            add_samples<2>(corners[i], samples, values + first, width, kLanes, to + first);
          }
          for (; first < p.depth; first += kLanes) {
            add_samples<1>(corners[i], samples, values + first, width, least(kLanes, p.depth - first), to + first);
          }
        }
      }
    }
  });
}

}  // namespace
}  // namespace swin
