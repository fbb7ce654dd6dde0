// Multi-scale deformable attention: sample each level bilinearly, weigh the samples and add them up, storing none.
#pragma once

#include "functions.h"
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

// A task takes a run of queries. They read near each other, so their values stay in the cache.
inline void deformable_attention(const DeformableProblem& p, Pool& pool) {
  constexpr size_t kQueries = 128;
  const SampledLevels levels(p);
  const size_t samples = p.levels * p.points, width = p.heads * p.depth;
  for_blocks(pool, p.images * p.queries, 1, kQueries, 1, [&](Range queries, size_t) {
    alignas(64) float scale[2 * kMostSamples] = {}, base[2 * kMostSamples] = {};
    Corners corners;
    for (size_t index = queries.first; index < queries.end(); ++index) {
      const size_t image = index / p.queries, query = index % p.queries;
      for (size_t head = 0; head < p.heads; ++head) {
        if (!head || p.scale.strides[2]) spread(p, p.scale, image, query, head, scale);
        if (!head || p.base.strides[2]) spread(p, p.base, image, query, head, base);
        const size_t own = index * p.heads + head;
        place_samples(levels, samples, p.offsets + 2 * own * samples, scale, base, p.shares + own * samples, corners);
        const float* const values = p.values + image * p.tokens * width + head * p.depth;
        const auto add_up = [&](size_t first, auto vectors, size_t lanes) SWIN_INLINE {
          Floats sums[4][vectors.value] = {};
          for (size_t sample = 0; sample < samples; ++sample) {
            SWIN_EACH(corner, 4) {
              const float* const from = values + static_cast<size_t>(corners.tokens[corner][sample]) * width + first;
              const Floats share = splat(corners.shares[corner][sample]);
              SWIN_EACH(v, vectors.value) sums[corner][v] = fma(load(from + v * kLanes, lanes), share, sums[corner][v]);
            }
          }
          SWIN_EACH(v, vectors.value) {
            store(p.y + own * p.depth + first + v * kLanes, (sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]),
                  lanes);
          }
        };
        size_t first = 0;
        for (; first + 2 * kLanes <= p.depth; first += 2 * kLanes) add_up(first, Constant<2>{}, kLanes);
        for (; first < p.depth; first += kLanes) add_up(first, Constant<1>{}, least(kLanes, p.depth - first));
      }
    }
  });
}

}  // namespace
}  // namespace swin
