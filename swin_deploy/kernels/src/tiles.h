// Resampling planes of floats in AVX2, one square tile of the result at a time. images/resample.py makes the taps.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

// Each pixel along an axis is the weighted sum of `taps` cells. `Axis` in images/resample.py has the same fields.
struct Axis {
  const int32_t* cells;  // [pixels][taps]
  const float* weights;  // [pixels][taps]
  size_t pixels, taps;
};

namespace {

constexpr size_t kLanes = 8, kVectors = 4, kSide = kLanes * kVectors;  // A tile is kSide pixels square.
// Stands in for infinity, which a weight of zero would turn into NaN.
constexpr float kLargest = 1e30f;

using Row = float[kSide];

// An array on the heap, whose `items` is null if memory ran out.
template <class Item>
struct Scratch {
  Item* const items;

  explicit Scratch(size_t count)
      : items(static_cast<Item*>(std::aligned_alloc(64, (count * sizeof(Item) / 64 + 1) * 64))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { std::free(items); }
  Item& operator[](size_t index) const { return items[index]; }
};

inline Axis part_of(const Axis& axis, size_t start, size_t count) {
  return {axis.cells + start * axis.taps, axis.weights + start * axis.taps, count, axis.taps};
}

// A tile's pixels along an axis, and the cells that they read.
struct Stretch : Axis {
  size_t first_cell, cell_count;

  Stretch(const Axis& axis, size_t start)
      : Axis(part_of(axis, start, axis.pixels - start < kSide ? axis.pixels - start : kSide)) {
    int32_t lowest = cells[0], highest = cells[0];
    for (size_t i = 0; i < pixels * taps; ++i) {
      lowest = cells[i] < lowest ? cells[i] : lowest;
      highest = cells[i] > highest ? cells[i] : highest;
    }
    first_cell = lowest;
    cell_count = highest - lowest + 1;
  }
};

// A rectangle of cells in each of some planes. `corner` is the first plane's cell in row `top` and column `left`.
struct Patch {
  const float* corner;
  size_t plane_stride, row_stride, rows, columns;
  size_t top = 0, left = 0;

  const float* at(size_t plane, size_t row) const { return corner + plane * plane_stride + row * row_stride; }

  Patch read_by(const Stretch& down, const Stretch& across) const {
    const float* const first = at(0, down.first_cell - top) + (across.first_cell - left);
    return {first, plane_stride, row_stride, down.cell_count, across.cell_count, down.first_cell, across.first_cell};
  }
};

// Each cell's weight in each of a tile's columns.
inline void spread(const Stretch& across, Row* matrix) {
  std::memset(matrix, 0, across.cell_count * sizeof(Row));
  for (size_t i = 0; i < across.pixels * across.taps; ++i) {
    matrix[across.cells[i] - across.first_cell][i / across.taps] += across.weights[i];
  }
}

inline __m256i first_lanes(size_t count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

// NaN stays NaN.
inline __m256 clamped(__m256 x, float lowest, float highest) {
  return _mm256_min_ps(_mm256_set1_ps(highest), _mm256_max_ps(_mm256_set1_ps(lowest), x));
}

inline void resample_across(const Patch& patch, size_t plane, const Row* matrix, Row* widened) {
  for (size_t row = 0; row < patch.rows; ++row) {
    __m256 sums[kVectors] = {};
    for (size_t column = 0; column < patch.columns; ++column) {
      const __m256 cell = clamped(_mm256_set1_ps(patch.at(plane, row)[column]), -kLargest, kLargest);
      for (size_t v = 0; v < kVectors; ++v) {
        sums[v] = _mm256_fmadd_ps(cell, _mm256_loadu_ps(matrix[column] + v * kLanes), sums[v]);
      }
    }
    for (size_t v = 0; v < kVectors; ++v) _mm256_storeu_ps(widened[row] + v * kLanes, sums[v]);
  }
}

// The tile's row `y`, from the rows that `resample_across` made.
inline void resample_down(const Stretch& down, size_t y, const Row* widened, __m256 (&sums)[kVectors]) {
  for (__m256& sum : sums) sum = _mm256_setzero_ps();
  for (size_t i = y * down.taps; i < (y + 1) * down.taps; ++i) {
    const float* const row = widened[down.cells[i] - down.first_cell];
    const __m256 weight = _mm256_set1_ps(down.weights[i]);
    for (size_t v = 0; v < kVectors; ++v) sums[v] = _mm256_fmadd_ps(weight, _mm256_loadu_ps(row + v * kLanes), sums[v]);
  }
}

}  // namespace
