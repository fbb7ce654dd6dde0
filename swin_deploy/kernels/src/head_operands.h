// A head's queries, keys and values as its products read them: floats, or pairs of int16.
//
// Pairs keep 13 or 14 bits, more than FP16 has, and multiply twice as fast as floats. Their scales belong to one head
// of one window, so no image can affect another.
#pragma once

#include "small_product.h"

namespace swin {
namespace {

// In pairs, attention weights span 0 to about kWeightSteps, and values as far as kValueSteps either way. An int32 then
// holds the sum over kKeysPerSum keys, with 2% to spare.
constexpr float kWeightSteps = 8000, kValueSteps = 4095;
constexpr size_t kKeysPerSum = 64;

// The largest magnitude of quantised queries and keys at which their dot product still fits an int32.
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

// What the queries or the keys of a head are multiplied by, in every lane.
template <class Math>
inline Floats score_scale(Matrix from, size_t rows, size_t depth) {
  return is<Math, InFloats> ? splat(1) : score_steps(depth) / peak(from, rows, depth);
}

// How many steps a row takes once it is converted.
template <class Math>
inline size_t step_count(size_t width) {
  return ceil_div(width, Math::kInputs * kLanes) * kLanes;
}

// One vector of steps, from the kInputs vectors that part(0), part(1) give.
template <class Math, class Part>
SWIN_INLINE inline Floats join(const Part& part) {
  return is<Math, InFloats> ? part(0) : pair_up(part(0), part(1));
}

// Calls body(step, read) for each vector of steps in a row. read(row) gives it, scaled and padded with zeros.
template <class Math, class Body>
SWIN_INLINE inline void for_steps(size_t width, Floats scale, const Body& body) {
  size_t i = 0;
  for (; i + Math::kInputs * kLanes <= width; i += Math::kInputs * kLanes) {
    body(i / Math::kInputs, [=](const float* row) SWIN_INLINE {
      return join<Math>([=](size_t part) SWIN_INLINE { return load(row + i + part * kLanes) * scale; });
    });
  }
  if (i == width) return;
  const size_t low = least(kLanes, width - i), high = width - i - low;
  body(i / Math::kInputs, [=](const float* row) {
    return join<Math>([=](size_t part) { return load_part(row + i + part * kLanes, part ? high : low) * scale; });
  });
}

// to[key][step]
template <class Math>
inline void lay_keys(Matrix from, size_t rows, size_t width, Floats scale, Matrix to) {
  for_steps<Math>(width, scale, [&](size_t step, const auto& read) {
    for (size_t row = 0; row < rows; ++row) store(to[row] + step, read(from[row]));
  });
}

// to[step][query]. Spare lanes repeat the last query.
template <class Math>
inline void lay_queries(Matrix from, size_t rows, size_t width, Floats scale, Matrix to) {
  for_steps<Math>(width, scale, [&](size_t step, const auto& read) {
    for (size_t first = 0; first < rows; first += kLanes) {
      Floats block[kLanes];
      SWIN_EACH(i, kLanes) block[i] = read(from[least(first + i, rows - 1)]);
      transpose(block);
      SWIN_EACH(i, kLanes) store(to[step + i] + first, block[i]);
    }
  });
}

// to[step of keys][channel], with the size of each channel's unit in `units`.
template <class Math>
inline void lay_values(Matrix from, size_t rows, size_t width, Matrix to, float* units) {
  for_vectors(width, [&](size_t i, size_t n) {
    const Floats unit = is<Math, InFloats> ? splat(1) : column_peaks(from.from(0, i), rows, n) * splat(1 / kValueSteps);
    const Floats scale = splat(1) / unit;
    store(units + i, unit);
    for (size_t row = 0; row < rows; row += Math::kInputs) {
      store(to[row / Math::kInputs] + i, join<Math>([&](size_t part) SWIN_INLINE {
              return load(from[least(row + part, rows - 1)] + i, n) * scale;
            }));
    }
  });
}

}  // namespace
}  // namespace swin
