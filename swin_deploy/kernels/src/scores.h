// Attention weights for a block of queries: scores, bias, mask and softmax.
//
// Scores are kept as [key][query], with queries in the vector lanes, so softmax needs no horizontal sums.
// Weights replace them as [step of keys][query], unnormalised; the caller gets one over their sums.
#pragma once

#include "functions.h"
#include "head_operands.h"

namespace swin {
namespace {

// A block is a tile of queries, plus one more if exactly one would be left over.
constexpr size_t kScoreStride = kTileColumns + kLanes;

struct Scoring {
  Matrix keys;  // [area][steps]
  size_t area, steps;
  const float* bias;  // [key][query]
  const float* mask;  // likewise, or null
  float unit;         // of the scores
};

// Rounds a run of weights by rounding their running total. One by one, the many tiny weights of a large window would
// each round to zero, and their share would be lost.
template <class Math>
struct WeightRounder {
  Floats total = splat(0), rounded = splat(0);

  SWIN_INLINE Floats next(Floats weight) {
    if constexpr (is<Math, InFloats>) return rounded += weight, weight;
    const Floats before = rounded;
    total += weight;
    rounded = nearest(total);
    return rounded - before;
  }
};

// Turns one vector of queries' scores into weights.
template <class Math>
SWIN_INLINE inline Floats softmax(float* scores, size_t area, Floats highest) {
  const Floats shift = highest * splat(-kLog2E);
  WeightRounder<Math> rounder;
  const auto weigh = [&](size_t key, auto keys) SWIN_INLINE {
    Strip v;
    SWIN_EACH(i, kStrip)
      v[i] = fma(load(scores + (key + least(i, keys.value - 1)) * kScoreStride), splat(kLog2E), shift);
    scaled_exp2<Math>(v, kWeightSteps);
    SWIN_EACH(i, kStrip) v[i] = i < keys.value ? rounder.next(v[i]) : splat(0);
    constexpr size_t steps = ceil_div(decltype(keys)::value, Math::kInputs);
    SWIN_EACH(i, steps) {
      store(scores + (key / Math::kInputs + i) * kScoreStride,
            join<Math>([&](size_t part) SWIN_INLINE { return v[Math::kInputs * i + part]; }));
    }
  };
  size_t key = 0;
  for (; key + kStrip <= area; key += kStrip) weigh(key, Constant<kStrip>{});
  if (key < area) with_constant<kStrip - 1>(area - key, [&](auto keys) SWIN_INLINE { weigh(key, keys); });
  return splat(1) / rounder.rounded;
}

// A block of queries reads a little of every row of a table, which the hardware does not foresee.
SWIN_INLINE inline void prefetch_next_block(const float* entry) { __builtin_prefetch(entry + kTileColumns, 0, 2); }

// `transposed` holds the queries as [step][kTileColumns].
template <class Math>
inline void weigh_queries(const Scoring& s, Range queries, const float* transposed, float* scores, float* inverses) {
  const size_t area = s.area;
  const float* offsets = s.bias + queries.first;
  size_t stride = area;
  if (s.mask || queries.count % kLanes) {  // The tile reads whole vectors of a single table.
    for (size_t key = 0; key < area; ++key) {
      const float* const bias = offsets + key * area;
      const float* const mask = s.mask ? s.mask + key * area + queries.first : nullptr;
      for_vectors(queries.count, [&](size_t i, size_t n) SWIN_INLINE {
        prefetch_next_block(bias + i);
        Floats sum = load(bias + i, n);
        if (mask) {
          prefetch_next_block(mask + i);
          sum += load(mask + i, n);
        }
        store(scores + key * kScoreStride + i, sum);
      });
    }
    offsets = scores;
    stride = kScoreStride;
  }
  Floats highest[kTileVectors];
  for (Floats& v : highest) v = splat(-__builtin_inff());
  multiply_small<Math>({s.keys.data, s.keys.stride, 1}, area, s.steps, transposed, kTileColumns, queries.count,
                       [=, unit = splat(s.unit), &highest](size_t key, size_t i, Floats v) SWIN_INLINE {
                         prefetch_next_block(offsets + key * stride + i);
                         v = fma(v, unit, load(offsets + key * stride + i));
                         highest[i / kLanes] = max(highest[i / kLanes], v);
                         store(scores + key * kScoreStride + i, v);
                       });
  // Passing these through `inverses` lets the tile keep them in registers.
  SWIN_EACH(v, kTileVectors) store(inverses + v * kLanes, highest[v]);
  for (size_t i = 0; i < queries.count; i += kLanes)
    store(inverses + i, softmax<Math>(scores + i, area, load(inverses + i)));
}

// A 7x7 window leaves one query over, which would cost a whole vector. Here the keys take the lanes instead.
template <class Math>
inline float weigh_lone_query(const Scoring& s, size_t query, const float* laid, float* weights) {
  const size_t area = s.area, padded = round_up(area, kStrip * kLanes);
  float* const scores = scratch_matrix(Slot::kRow, 1, padded).data;
  for (size_t key = area / kLanes * kLanes; key < padded; key += kLanes) store(scores + key, splat(-1e30f));
  for (size_t key = 0; key < area; ++key) {
    scores[key] = s.bias[key * area + query] + (s.mask ? s.mask[key * area + query] : 0);
  }
  Floats highest = splat(-__builtin_inff());
  for_vectors(area, [&](size_t first, size_t count) SWIN_INLINE {
    typename Math::Sum sums[kLanes];
    SWIN_EACH(key, kLanes) sums[key] = typename Math::Sum{};
    for (size_t i = 0; i < s.steps; i += kLanes) {
      SWIN_EACH(key, kLanes) {
        sums[key] = Math::add(sums[key], load(laid + i), load(s.keys[first + least(key, count - 1)] + i));
      }
    }
    Floats dots[kLanes];
    SWIN_EACH(key, kLanes) dots[key] = Math::finish(sums[key]);
    const Floats v = fma(sum_each(dots), splat(s.unit), load(scores + first));
    highest = max(highest, v);
    store(scores + first, v);
  });
  const Floats shift = reduce_all(highest, max) * splat(-kLog2E);
  WeightRounder<Math> rounder;
  for (size_t first = 0; first < area; first += kStrip * kLanes) {
    Strip v;
    SWIN_EACH(i, kStrip) v[i] = fma(load(scores + first + i * kLanes), splat(kLog2E), shift);
    scaled_exp2<Math>(v, kWeightSteps);
    SWIN_EACH(i, kStrip) v[i] = rounder.next(v[i]);
    for (size_t i = 0; i < kStrip; i += Math::kInputs) {
      store(scores + (first + i * kLanes) / Math::kInputs,
            is<Math, InFloats> ? v[i] : pair_up(even_lanes(v[i], v[i | 1]), odd_lanes(v[i], v[i | 1])));
    }
  }
  for (size_t step = 0; Math::kInputs * step < area; ++step) weights[step * kScoreStride] = scores[step];
  return 1 / reduce_all(rounder.rounded, [](Floats a, Floats b) { return a + b; })[0];
}

}  // namespace
}  // namespace swin
