// Attention weights for a block of queries: scores, bias, mask and softmax.
//
// Scores are kept as [key][query], with queries in the vector lanes, so softmax needs no sideways sums.
// Weights replace them as [pair of keys][query], unnormalised; the caller gets one over their sums.
#pragma once

#include "functions.h"
#include "pairs.h"

namespace swin {
namespace {

// A block is a tile of queries, and perhaps a lone one more.
constexpr size_t kScoreStride = kTileColumns + kLanes;

struct Scoring {
  Matrix keys;  // [area][pairs]
  size_t area, pairs;
  const float* bias;  // [key][query]
  const float* mask;  // likewise, or null
  float step;         // of the integer scores
};

// Rounds a run of weights by rounding their running total. One by one, the many faint keys of a large window would
// each round to zero, and their share would be lost.
struct WeightRounder {
  Floats total = splat(0), rounded = splat(0);

  SWIN_INLINE Floats next(Floats weight) {
    const Floats before = rounded;
    total += weight;
    rounded = nearest(total);
    return rounded - before;
  }
};

// Turns one vector of queries' scores into weights.
SWIN_INLINE inline Floats softmax(float* scores, size_t area, Floats highest) {
  const Floats shift = highest * splat(-kLog2E);
  WeightRounder rounder;
  const auto weigh = [&](size_t key, auto keys) SWIN_INLINE {
    Strip v;
    SWIN_EACH(i, kStrip)
      v[i] = fma(load(scores + (key + least(i, keys.value - 1)) * kScoreStride), splat(kLog2E), shift);
    scaled_exp2(v, kWeightSteps);
    SWIN_EACH(i, (keys.value + 1) / 2) {
      const Floats even = rounder.next(v[2 * i]), odd = 2 * i + 1 < keys.value ? rounder.next(v[2 * i + 1]) : splat(0);
      store(scores + (key / 2 + i) * kScoreStride, pair_up(even, odd));
    }
  };
  size_t key = 0;
  for (; key + kStrip <= area; key += kStrip) weigh(key, Constant<kStrip>{});
  if (key < area) with_constant<kStrip - 1>(area - key, [&](auto keys) SWIN_INLINE { weigh(key, keys); });
  return splat(1) / rounder.rounded;
}

// `transposed` holds the queries as [pair][kTileColumns].
inline void weigh_queries(const Scoring& s, Range queries, const float* transposed, float* scores, float* inverses) {
  const size_t area = s.area;
  const float* offsets = s.bias + queries.first;
  size_t stride = area;
  if (s.mask || queries.count % kLanes) {  // The tile reads whole vectors of a single table.
    const float* const mask = s.mask;
    for_vectors(queries.count, [&](size_t i, size_t n) SWIN_INLINE {
      for (size_t key = 0; key < area; ++key) {
        const Floats bias = load(offsets + key * area + i, n);
        store(scores + key * kScoreStride + i, mask ? bias + load(mask + key * area + queries.first + i, n) : bias);
      }
    });
    offsets = scores;
    stride = kScoreStride;
  }
  Floats highest[kTileVectors];
  for (Floats& v : highest) v = splat(-__builtin_inff());
  multiply_small<InPairs>({s.keys.data, s.keys.stride, 1}, area, s.pairs, transposed, kTileColumns, queries.count,
                          [=, step = splat(s.step), &highest](size_t key, size_t i, Floats v) SWIN_INLINE {
                            v = fma(v, step, load(offsets + key * stride + i));
                            highest[i / kLanes] = max(highest[i / kLanes], v);
                            store(scores + key * kScoreStride + i, v);
                          });
  // Passing these through `inverses` lets the tile keep them in registers.
  SWIN_EACH(v, kTileVectors) store(inverses + v * kLanes, highest[v]);
  for (size_t i = 0; i < queries.count; i += kLanes) store(inverses + i, softmax(scores + i, area, load(inverses + i)));
}

// A 7x7 window leaves one query over, which would cost a whole vector. Here the keys take the lanes instead.
inline float weigh_lone_query(const Scoring& s, size_t query, const float* paired, float* weights) {
  const size_t area = s.area, padded = round_up(area, kStrip * kLanes);
  float* const scores = scratch_matrix(Slot::kRow, 1, padded).data;
  for (size_t key = area / kLanes * kLanes; key < padded; key += kLanes) store(scores + key, splat(-1e30f));
  for (size_t key = 0; key < area; ++key) {
    scores[key] = s.bias[key * area + query] + (s.mask ? s.mask[key * area + query] : 0);
  }
  Floats highest = splat(-__builtin_inff());
  for_vectors(area, [&](size_t first, size_t count) SWIN_INLINE {
    Sums sums[kLanes];
    SWIN_EACH(key, kLanes) sums[key] = Sums{};
    for (size_t i = 0; i < s.pairs; i += kLanes) {
      SWIN_EACH(key, kLanes) {
        sums[key] = add_pair_dot(sums[key], load(paired + i), load(s.keys[first + least(key, count - 1)] + i));
      }
    }
    Floats dots[kLanes];
    SWIN_EACH(key, kLanes) dots[key] = to_floats(sums[key]);
    const Floats v = fma(sum_each(dots), splat(s.step), load(scores + first));
    highest = max(highest, v);
    store(scores + first, v);
  });
  const Floats shift = reduce_all(highest, max) * splat(-kLog2E);
  WeightRounder rounder;
  for (size_t first = 0; first < area; first += kStrip * kLanes) {
    Strip v;
    SWIN_EACH(i, kStrip) v[i] = fma(load(scores + first + i * kLanes), splat(kLog2E), shift);
    scaled_exp2(v, kWeightSteps);
    SWIN_EACH(i, kStrip) v[i] = rounder.next(v[i]);
    for (size_t i = 0; i < kStrip; i += 2) {
      store(scores + (first + i * kLanes) / 2, pair_up(even_lanes(v[i], v[i + 1]), odd_lanes(v[i], v[i + 1])));
    }
  }
  for (size_t pair = 0; 2 * pair < area; ++pair) weights[pair * kScoreStride] = scores[pair];
  return 1 / reduce_all(rounder.rounded, [](Floats a, Floats b) { return a + b; })[0];
}

}  // namespace
}  // namespace swin
