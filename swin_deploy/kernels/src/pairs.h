// A head's queries, keys and values as pairs of int16.
//
// They keep 13 or 14 bits, far finer than the INT8 layers on either side, and multiply twice as fast as floats.
// Scales belong to one head of one window, so no image can affect another.
#pragma once

#include "small_product.h"

namespace swin {
namespace {

// Attention weights span 0 to about kWeightSteps, and values as far as kValueSteps either way. An int32 then holds
// the sum over kKeysPerSum keys, with 2% to spare.
constexpr float kWeightSteps = 8000, kValueSteps = 4095;
constexpr size_t kKeysPerSum = 64;

// How far queries and keys may reach for their dot product to fit an int32.
inline Floats score_steps(size_t depth) {
  return min(splat(32767), sqrt(splat(2.147e9f / static_cast<float>(depth)))) - splat(1);
}

// The largest magnitude in each of `lanes` columns: never zero, and NaN if there is one.
SWIN_INLINE inline Floats column_peaks(Matrix from, size_t rows, size_t lanes) {
  const auto size = [=](size_t row) { return abs(load(from[row], lanes)); };
  Floats peaks = splat(1e-15f);
  size_t row = 0;
  for (; row + 4 <= rows; row += 4) {
    peaks = larger(peaks, larger(larger(size(row), size(row + 1)), larger(size(row + 2), size(row + 3))));
  }
  for (; row < rows; ++row) peaks = larger(peaks, size(row));
  return peaks;
}

// The largest magnitude of all, in every lane.
inline Floats peak(Matrix from, size_t rows, size_t width) {
  Floats peaks = splat(0);
  for_vectors(width, [&](size_t i, size_t n) { peaks = larger(peaks, column_peaks(from.from(0, i), rows, n)); });
  return reduce_all(peaks, larger);
}

// Rows become this many pairs: channel i goes with channel i + kLanes.
inline size_t paired_width(size_t width) { return round_up(width, 2 * kLanes) / 2; }

// Calls body(pair, read) for each vector of pairs in a row. read(row) gives it, scaled and padded with zeros.
template <class Body>
SWIN_INLINE inline void for_pairs(size_t width, Floats scale, const Body& body) {
  size_t i = 0;
  for (; i + 2 * kLanes <= width; i += 2 * kLanes) {
    body(i / 2, [=](const float* row) { return pair_up(load(row + i) * scale, load(row + i + kLanes) * scale); });
  }
  if (i == width) return;
  const size_t low = least(kLanes, width - i), high = width - i - low;
  body(i / 2, [=](const float* row) {
    return pair_up(load_part(row + i, low) * scale, load_part(row + i + kLanes, high) * scale);
  });
}

// to[key][pair]
inline void pair_keys(Matrix from, size_t rows, size_t width, Floats scale, Matrix to) {
  for_pairs(width, scale, [&](size_t pair, const auto& read) {
    for (size_t row = 0; row < rows; ++row) store(to[row] + pair, read(from[row]));
  });
}

// to[pair][query]. Spare lanes repeat the last query.
inline void pair_queries(Matrix from, size_t rows, size_t width, Floats scale, Matrix to) {
  for_pairs(width, scale, [&](size_t pair, const auto& read) {
    for (size_t first = 0; first < rows; first += kLanes) {
      Floats block[kLanes];
      SWIN_EACH(i, kLanes) block[i] = read(from[least(first + i, rows - 1)]);
      transpose(block);
      SWIN_EACH(i, kLanes) store(to[pair + i] + first, block[i]);
    }
  });
}

// to[pair of keys][channel], with the size of each channel's step in `steps`.
inline void pair_values(Matrix from, size_t rows, size_t width, Matrix to, float* steps) {
  for_vectors(width, [&](size_t i, size_t n) {
    const Floats step = column_peaks(from.from(0, i), rows, n) * splat(1 / kValueSteps), scale = splat(1) / step;
    store(steps + i, step);
    for (size_t row = 0; row < rows; row += 2) {
      store(to[row / 2] + i,
            pair_up(load(from[row] + i, n) * scale, load(from[least(row + 1, rows - 1)] + i, n) * scale));
    }
  });
}

}  // namespace
}  // namespace swin
