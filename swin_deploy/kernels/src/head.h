// Attention for one head of one window. Computes the weights for a block of queries, then the weighted values.
#pragma once

#include "scores.h"

namespace swin {
namespace {

struct Head {
  Matrix query, key, value;  // each [area][depth], in scratch
  size_t area, depth;
  const float* bias;  // [key][query]
  const float* mask;  // likewise, or null
};

// Scales each row to the given length, for V2's cosine attention. A zero row stays zero.
inline void set_length(Matrix rows, size_t count, size_t depth, float length) {
  for (size_t first = 0; first < count; first += kLanes) {
    const size_t some = least(kLanes, count - first);
    Floats squares[kLanes] = {};
    for (size_t r = 0; r < some; ++r) {
      for_vectors(depth, [&](size_t i, size_t n) {
        const Floats v = load(rows[first + r] + i, n);
        squares[r] = fma(v, v, squares[r]);
      });
    }
    float gains[kLanes];
    store(gains, splat(length) / max(splat(1e-12f), sqrt(sum_each(squares))));
    for (size_t r = 0; r < some; ++r) {
      float* const row = rows[first + r];
      for_vectors(depth, [&](size_t i, size_t n) { store(row + i, load(row + i, n) * splat(gains[r]), n); });
    }
  }
}

// out[query][channel] = the weighted values, divided by the query's sum of weights, times the channel's scale.
template <class Math>
inline void weigh_values(const Head& head, const float* weights, size_t queries, const float* inverses, Matrix values,
                         const float* units, Matrix out) {
  for (size_t first = 0; first < head.depth; first += kTileColumns) {
    for (size_t run = 0; run * kKeysPerSum < head.area; ++run) {
      const Range steps = piece(run, kKeysPerSum / Math::kInputs, ceil_div(head.area, Math::kInputs));
      multiply_small<Math>({weights + steps.first * kScoreStride, 1, kScoreStride}, queries, steps.count,
                           values[steps.first] + first, values.stride, head.depth - first,
                           [=, to = out.from(0, first), left = head.depth - first](size_t query, size_t i, Floats v)
                               SWIN_INLINE {
                                 const size_t lanes = least(kLanes, left - i);
                                 v = v * splat(inverses[query]) * load(units + first + i);
                                 store(to[query] + i, run ? v + load(to[query] + i, lanes) : v, lanes);
                               });
    }
  }
}

template <class Math>
__attribute__((noinline)) void attend(const Head& head, Matrix out) {
  const size_t area = head.area, depth = head.depth, steps = step_count<Math>(depth);
  const size_t value_rows = ceil_div(area, Math::kInputs), channels = Math::kInputs * steps;
  const size_t floats = area * kScoreStride + steps * (kTileColumns + area) + channels * (value_rows + 1);
  auto* const weights = static_cast<float*>(scratch(Slot::kScores, floats * sizeof(float)));
  const Matrix queries{weights + area * kScoreStride, kTileColumns}, keys{queries[steps], steps};
  const Matrix values{keys[area], channels};
  float* const value_units = values[value_rows];

  const Floats query_scale = score_scale<Math>(head.query, area, depth);
  const Floats key_scale = score_scale<Math>(head.key, area, depth);
  lay_keys<Math>(head.key, area, depth, key_scale, keys);
  lay_values<Math>(head.value, area, depth, values, value_units);
  const Scoring scoring{keys, area, steps, head.bias, head.mask, 1 / query_scale[0] / key_scale[0]};

  const bool lone = area > 1 && area % kLanes == 1;
  const size_t rest = area - lone, step = round_up(ceil_div(rest, ceil_div(rest, kTileColumns)), kLanes);
  for (size_t block = 0; block * step < rest; ++block) {
    Range own = piece(block, step, rest);
    float inverses[kScoreStride];
    lay_queries<Math>(head.query.from(own.first), own.count, depth, query_scale, queries);
    weigh_queries<Math>(scoring, own, queries.data, weights, inverses);
    if (lone && own.end() == rest) {
      lay_keys<Math>(head.query.from(rest), 1, depth, query_scale, queries);
      inverses[own.count] = weigh_lone_query<Math>(scoring, rest, queries.data, weights + own.count);
      ++own.count;
    }
    weigh_values<Math>(head, weights, own.count, inverses, values, value_units, out.from(own.first));
  }
}

}  // namespace
}  // namespace swin
