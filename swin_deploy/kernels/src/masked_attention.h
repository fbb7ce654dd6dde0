// Attention of any queries over any keys, with an added mask, in floats. The scores never leave the cache.
#pragma once

#include "functions.h"
#include "schedule.h"
#include "small_product.h"

namespace swin {
namespace {

constexpr float kMinusInfinity = -__builtin_inff();

// Copies rows to a matrix whose own can be read in whole vectors.
inline void copy_rows(const float* from, size_t stride, size_t rows, size_t columns, Matrix to) {
  for (size_t row = 0; row < rows; ++row) {
    for_vectors(columns, [&](size_t i, size_t n) SWIN_INLINE { store(to[row] + i, load(from + row * stride + i, n)); });
  }
}

// Where the mask of one query starts. `row` counts the queries of all the leading axes.
inline const float* mask_of(const MaskedAttentionProblem& p, size_t row) {
  const float* mask = p.mask.data;
  for (size_t axis = 5; axis-- > 0; row /= p.scores_shape[axis])
    mask += row % p.scores_shape[axis] * p.mask.strides[axis];
  return mask;
}

// Turns one query's products into shares, in place, and returns their sum. The row has room for whole strips.
inline Floats exponentiate(const MaskedAttentionProblem& p, const float* mask, float* scores) {
  const size_t padded = round_up(p.keys, kStrip * kLanes);
  for_vectors(p.keys, [&](size_t i, size_t n) SWIN_INLINE {
    const Floats added = !mask ? splat(0) : p.mask.strides[5] ? load(mask + i, n) : splat(*mask);
    store(scores + i, load(scores + i) + added);
  });
  for (size_t i = p.keys; i < padded; ++i) scores[i] = kMinusInfinity;
  Floats top = splat(kMinusInfinity), total = splat(0);
  for (size_t i = 0; i < padded; i += kLanes) top = max(load(scores + i), top);
  top = reduce_all(top, [](Floats a, Floats b) { return max(a, b); });
  for (size_t i = 0; i < padded; i += kStrip * kLanes) {
    Strip below, shares;
    SWIN_EACH(v, kStrip) shares[v] = below[v] = (load(scores + i + v * kLanes) - top) * splat(kLog2E);
    scaled_exp2<InFloats>(shares, 1);
    SWIN_EACH(v, kStrip) {
      store(scores + i + v * kLanes, shares[v]);
      total += below[v] == below[v] ? shares[v] : below[v];  // The exponential may lose a NaN.
    }
  }
  return reduce_all(total, [](Floats a, Floats b) { return a + b; });
}

inline void masked_attention(const MaskedAttentionProblem& p, Pool& pool) {
  constexpr size_t kCachedScores = 200000, kMostRows = 64, kKeysAtOnce = 128;
  const size_t longest = most(least(kCachedScores / p.keys, kMostRows), kTileRows);
  for_blocks(pool, p.queries, kTileRows, longest, p.count, [&](Range rows, size_t index) {
    const size_t first = index * p.queries + rows.first;
    const Matrix scores = scratch_matrix(Slot::kScores, rows.count, round_up(p.keys, kStrip * kLanes));
    const Matrix block = scratch_matrix(Slot::kTask, most(p.depth, kKeysAtOnce), kTileColumns);
    const Matrix sums = scratch_matrix(Slot::kBranch, rows.count, p.width);
    const Matrix totals = scratch_matrix(Slot::kRow, rows.count, kLanes);
    for (size_t key = 0; key < p.keys; key += kTileColumns) {
      const size_t count = least(kTileColumns, p.keys - key);
      copy_rows(p.key + index * p.depth * p.keys + key, p.keys, p.depth, count, block);
      multiply_small<InFloats>({p.query + first * p.depth, p.depth, 1}, rows.count, p.depth, block.data, block.stride,
                               count, [&](size_t r, size_t c, Floats v) SWIN_INLINE { store(scores[r] + key + c, v); });
    }
    for (size_t r = 0; r < rows.count; ++r) {
      store(totals[r], exponentiate(p, p.mask.data ? mask_of(p, first + r) : nullptr, scores[r]));
      for (size_t i = 0; i < p.width; i += kLanes) store(sums[r] + i, splat(0));
    }
    for (size_t column = 0; column < p.width; column += kTileColumns) {
      const size_t columns = least(kTileColumns, p.width - column);
      const Matrix own = sums.from(0, column);
      for (size_t key = 0; key < p.keys; key += kKeysAtOnce) {
        const size_t count = least(kKeysAtOnce, p.keys - key);
        copy_rows(p.value + (index * p.keys + key) * p.width + column, p.width, count, columns, block);
        multiply_small<InFloats>(
            {scores.data + key, scores.stride, 1}, rows.count, count, block.data, block.stride, columns,
            [&](size_t r, size_t c, Floats v) SWIN_INLINE { store(own[r] + c, load(own[r] + c) + v); });
      }
    }
    for (size_t r = 0; r < rows.count; ++r) {
      float* const to = p.y + (first + r) * p.width;
      for_vectors(p.width,
                  [&](size_t i, size_t n) SWIN_INLINE { store(to + i, load(sums[r] + i) / load(totals[r]), n); });
    }
  });
}

}  // namespace
}  // namespace swin
