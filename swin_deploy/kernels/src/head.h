// One head of one window: scores, bias, mask, softmax and the weighted values.
//
// Scores are kept as [key][query], with queries in the vector lanes, so softmax needs no sideways sums.
#pragma once

#include "float_product.h"
#include "functions.h"

namespace swin {
namespace {

constexpr size_t kQueryBlock = kFloatTileColumns;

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

// to[channel][query] = query[queries][channel]. Spare lanes repeat the last query.
inline void transpose_queries(const Head& head, Range queries, Matrix to) {
  for (size_t first = 0; first < queries.count; first += kLanes) {
    for (size_t channel = 0; channel < head.depth; channel += kLanes) {
      Floats block[kLanes];
      SWIN_UNROLL for (size_t i = 0; i < kLanes; ++i) {
        block[i] = load(head.query[queries.first + least(first + i, queries.count - 1)] + channel);
      }
      transpose(block);
      SWIN_UNROLL for (size_t i = 0; i < kLanes; ++i) store(to[channel + i] + first, block[i]);
    }
  }
}

// Turns one vector of queries' scores into unnormalised probabilities, and returns one over their sums.
SWIN_INLINE inline Floats softmax(const Head& head, Matrix scores, size_t query, size_t lanes) {
  const size_t area = head.area;
  const float *const bias = head.bias + query, *const mask = head.mask ? head.mask + query : nullptr;
  // Spare lanes may read on into the next row, except in the last rows.
  const auto offsets = [=](const float* table, size_t key) {
    return (area - key) * area >= query + kLanes ? load(table + key * area) : load_part(table + key * area, lanes);
  };
  const auto biased = [=](size_t key) {
    Floats score = load(scores[key]) + offsets(bias, key);
    if (mask) score += offsets(mask, key);
    store(scores[key], score);
    return score;
  };
  // Two running maxima hide the instruction's latency.
  Floats even = biased(0), odd = even;
  for (size_t key = 1; key < area; key += 2) {
    odd = max(odd, biased(key));
    if (key + 1 < area) even = max(even, biased(key + 1));
  }
  const Floats highest = max(even, odd), log2_e = splat(1.44269504f);
  Floats total = splat(0);
  for (size_t key = 0; key < area; ++key) {
    const Floats weight = exp2((load(scores[key]) - highest) * log2_e);
    store(scores[key], weight);
    total += weight;
  }
  return splat(1) / total;
}

inline void attend(const Head& head, Matrix out) {
  const size_t padded_depth = round_up(head.depth, kLanes);
  auto* const memory =
      static_cast<float*>(scratch(Slot::kScores, (padded_depth + head.area) * kQueryBlock * sizeof(float)));
  const Matrix transposed{memory, kQueryBlock}, scores = transposed.from(padded_depth);
  for (size_t block = 0; block * kQueryBlock < head.area; ++block) {
    const Range queries = piece(block, kQueryBlock, head.area);
    transpose_queries(head, queries, transposed);
    multiply_floats(
        {head.key.data, head.key.stride, 1}, head.area, head.depth, transposed.data, kQueryBlock, queries.count,
        [to = scores.data](size_t key, size_t query, Floats v) { store(to + key * kQueryBlock + query, v); });
    float inverses[kQueryBlock];
    for_vectors(queries.count, [&](size_t i, size_t n) {
      store(inverses + i, softmax(head, scores.from(0, i), queries.first + i, n));
    });
    multiply_floats(
        {scores.data, 1, kQueryBlock}, queries.count, head.area, head.value.data, head.value.stride, head.depth,
        [to = out.from(queries.first), depth = head.depth, &inverses](size_t query, size_t channel, Floats v) {
          store(to[query] + channel, v * splat(inverses[query]), least(kLanes, depth - channel));
        });
  }
}

}  // namespace
}  // namespace swin
