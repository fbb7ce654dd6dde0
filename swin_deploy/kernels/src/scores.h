// The scores of a block of queries and a block of keys: their products, bias and mask.
#pragma once

#include "small_product.h"
#include "softmax.h"

namespace swin {
namespace {

// These products have few constants, which leaves AVX-512 the registers for one more row.
constexpr size_t kHeadRows = kLanes == 16 ? kTileRows + 1 : kTileRows;

// Calls tile(first, Constant<height>) over `count` rows. Tiles are full or one short wherever those two add up to it.
template <class Tile>
SWIN_INLINE inline void for_tiles(size_t count, const Tile& tile) {
  size_t row = 0;
  const auto repeat = [&](auto height, const auto& is_wanted) SWIN_INLINE {
    for (; row + height.value <= count && is_wanted(count - row); row += height.value) tile(row, height);
  };
  const auto always = [](size_t) { return true; };
  repeat(Constant<kHeadRows - 1>{}, [](size_t left) { return left % kHeadRows != 0; });
  repeat(Constant<kHeadRows>{}, always);
  repeat(Constant<(kHeadRows - 1) / 2>{}, always);
  repeat(Constant<1>{}, always);
}

// A region of one head of one window, ready to be scored.
struct Scoring {
  Matrix keys;  // [key][step]
  size_t size, steps;
  float unit;          // of the keys' products with the queries
  const float* table;  // the bias of a key and a query is table[rows[key] + query]
  const size_t* rows;
  const float* mask;  // [key][query], or null
};

// Where the scores of each key of a block start.
struct ScoreRows {
  size_t starts[kBlockKeys] = {};
  constexpr ScoreRows() {
    for (size_t key = 0; key < kBlockKeys; ++key) starts[key] = key * kScoreStride;
  }
};
constexpr ScoreRows kScoreRows;

// Writes the sum of a block's bias and mask.
inline void add_mask(const Scoring& s, Range queries, Range keys, float* to) {
  for (size_t key = keys.first; key < keys.end(); ++key, to += kScoreStride) {
    const float *const bias = s.table + s.rows[key] + queries.first, *const mask =
                                                                         s.mask + key * s.size + queries.first;
    for_vectors(queries.count, [=](size_t i, size_t n) SWIN_INLINE {
      __builtin_prefetch(mask + i + kTileColumns, 0, 2);  // The hardware does not foresee the next block of queries.
      store(to + i, fma(load(mask + i, n), splat(kScoreUnit), load(bias + i)));
    });
  }
}

// The tables of a large window's heads do not all fit the cache, so each tile fetches the bias of the next.
template <size_t Vectors>
SWIN_INLINE inline void fetch_bias(const Scoring& s, size_t key, size_t query) {
  constexpr size_t lines = ceil_div(Vectors * kLanes, kPanel) + 1;
  const float* const bias = s.table + s.rows[least(key, s.size - 1)] + query;
  SWIN_EACH(line, lines) __builtin_prefetch(bias + line * kPanel);
}

// `transposed` holds the queries as [step][kTileColumns]. `peaks` gets the highest score of each.
template <class Math, size_t Vectors>
__attribute__((noinline)) void score_queries(const Scoring s, Range queries, Range keys, const float* transposed,
                                             float* scores, float* peaks) {
  if (s.mask) add_mask(s, queries, keys, scores);
  const float* const offsets = s.mask ? scores : s.table + queries.first;
  const size_t* const rows = s.mask ? kScoreRows.starts : s.rows + keys.first;
  const Matrix laid = s.keys.from(keys.first);
  const Floats unit = splat(s.unit);
  Floats highest[Vectors];
  SWIN_EACH(v, Vectors) highest[v] = splat(-__FLT_MAX__);
  for_tiles(keys.count, [&](size_t first, auto height) SWIN_INLINE {
    Floats products[height.value][Vectors];
    small_tile<Math, height.value, Vectors>({laid[first], laid.stride, 1}, transposed, kTileColumns, s.steps,
                                            [&](size_t r, size_t i, Floats v)
                                                SWIN_INLINE { products[r][i / kLanes] = v; });
    float* const to = scores + first * kScoreStride;
    SWIN_EACH(r, height.value) {
      const float* const own = offsets + rows[first + r];
      fetch_bias<Vectors>(s, keys.first + first + height.value + r, queries.first);
      SWIN_EACH(v, Vectors) {
        const Floats score = fma(products[r][v], unit, load(own + v * kLanes));
        highest[v] = max(score, highest[v]);
        store(to + r * kScoreStride + v * kLanes, score);
      }
    }
  });
  SWIN_EACH(v, Vectors) store(peaks + v * kLanes, highest[v]);
}

// A 7x7 window leaves one query over, whose products would cost a whole vector each. Here the keys take the lanes
// instead, and are one block. Each score then fills a vector.
template <class Math>
__attribute__((noinline)) void score_last_query(const Scoring s, const float* laid, float* scores, float* peaks) {
  const size_t size = s.size, query = size - 1;
  alignas(64) float products[kBlockKeys];
  for_vectors(size, [&](size_t first, size_t count) SWIN_INLINE {
    typename Math::Sum sums[kLanes];
    SWIN_EACH(key, kLanes) sums[key] = typename Math::Sum{};
    for (size_t i = 0; i < s.steps; i += kLanes) {
      SWIN_EACH(key, kLanes) {
        sums[key] = Math::add(sums[key], load(laid + i), load(s.keys[first + least(key, count - 1)] + i));
      }
    }
    Floats dots[kLanes];
    SWIN_EACH(key, kLanes) dots[key] = Math::finish(sums[key]);
    store(products + first, sum_each(dots) * splat(s.unit));
  });
  for (size_t key = 0; s.mask && key < size; ++key) products[key] += s.mask[key * size + query] * kScoreUnit;
  Floats highest = splat(-__FLT_MAX__);
  for (size_t key = 0; key < size; ++key) {
    const Floats score = splat(products[key]) + splat(s.table[s.rows[key] + query]);
    highest = max(score, highest);
    store(scores + key * kScoreStride, score);
  }
  store(peaks, highest);
}

}  // namespace
}  // namespace swin
