// The class with the highest resampled score at each pixel, in AVX2. No resampled score is stored beyond its tile.
// tasks/winners.py makes the taps, and does the same in NumPy.
#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace {

constexpr size_t kLanes = 8, kVectors = 4, kSide = kLanes * kVectors;  // A tile is kSide pixels square.
// Stands in for minus infinity, which a weight of zero would turn into NaN.
constexpr float kLowest = -1e30f;

// Each pixel along an axis is the weighted sum of `taps` cells.
struct Axis {
  const int32_t* cells;  // [pixels][taps]
  const float* weights;  // [pixels][taps]
  size_t pixels, taps;
};

// A tile's pixels along an axis, and the cells that they read.
struct Stretch : Axis {
  size_t first_cell, cell_count;

  Stretch(const Axis& axis, size_t start) : Axis(axis) {
    cells += start * taps;
    weights += start * taps;
    pixels = pixels - start < kSide ? pixels - start : kSide;
    int32_t lowest = cells[0], highest = cells[0];
    for (size_t i = 0; i < pixels * taps; ++i) {
      lowest = cells[i] < lowest ? cells[i] : lowest;
      highest = cells[i] > highest ? cells[i] : highest;
    }
    first_cell = lowest;
    cell_count = highest - lowest + 1;
  }
};

using Row = float[kSide];

// The cells that one tile reads. `at` gives a row of one class.
struct Patch {
  const float* corner;
  size_t classes, class_stride, row_stride, rows, columns;

  const float* at(size_t index, size_t row) const { return corner + index * class_stride + row * row_stride; }

  size_t best_at_centre() const {
    size_t best = 0;
    for (size_t index = 1; index < classes; ++index) {
      if (at(index, rows / 2)[columns / 2] > at(best, rows / 2)[columns / 2]) best = index;
    }
    return best;
  }

  // No weight is negative, so a class that is below another in every cell wins nowhere.
  bool is_always_below(size_t index, size_t other) const {
    const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    for (size_t column = 0; column < columns; column += kLanes) {
      const __m256i inside = _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(columns - column)), lanes);
      for (size_t row = 0; row < rows; ++row) {
        const __m256 reaches = _mm256_cmp_ps(_mm256_maskload_ps(at(index, row) + column, inside),
                                             _mm256_maskload_ps(at(other, row) + column, inside), _CMP_GE_OQ);
        if (!_mm256_testz_ps(reaches, _mm256_castsi256_ps(inside))) return false;
      }
    }
    return true;
  }
};

// Each cell's weight in each of a tile's columns.
void spread(const Stretch& across, Row* matrix) {
  std::memset(matrix, 0, across.cell_count * sizeof(Row));
  for (size_t i = 0; i < across.pixels * across.taps; ++i) {
    matrix[across.cells[i] - across.first_cell][i / across.taps] += across.weights[i];
  }
}

void resample_across(const Patch& patch, size_t index, const Row* matrix, Row* widened) {
  for (size_t row = 0; row < patch.rows; ++row) {
    __m256 sums[kVectors] = {};
    for (size_t column = 0; column < patch.columns; ++column) {
      const __m256 score = _mm256_max_ps(_mm256_set1_ps(patch.at(index, row)[column]), _mm256_set1_ps(kLowest));
      for (size_t v = 0; v < kVectors; ++v) {
        sums[v] = _mm256_fmadd_ps(score, _mm256_loadu_ps(matrix[column] + v * kLanes), sums[v]);
      }
    }
    for (size_t v = 0; v < kVectors; ++v) _mm256_storeu_ps(widened[row] + v * kLanes, sums[v]);
  }
}

// The highest score so far at each pixel of a tile, and its class as a float. Of equal scores, the first stays.
struct Standings {
  Row scores[kSide], classes[kSide];

  void challenge(size_t index, const Stretch& down, const Row* widened) {
    const __m256 challenger = _mm256_set1_ps(static_cast<float>(index));
    for (size_t y = 0; y < down.pixels; ++y) {
      __m256 sums[kVectors] = {};
      for (size_t i = y * down.taps; i < (y + 1) * down.taps; ++i) {
        const float* const row = widened[down.cells[i] - down.first_cell];
        const __m256 weight = _mm256_set1_ps(down.weights[i]);
        for (size_t v = 0; v < kVectors; ++v) sums[v] = _mm256_fmadd_ps(weight, _mm256_loadu_ps(row + v * kLanes), sums[v]);
      }
      for (size_t v = 0; v < kVectors; ++v) {
        float *const score = scores[y] + v * kLanes, *const owner = classes[y] + v * kLanes;
        const __m256 best = _mm256_loadu_ps(score);
        const __m256 wins = _mm256_cmp_ps(sums[v], best, _CMP_GT_OQ);
        _mm256_storeu_ps(owner, _mm256_blendv_ps(_mm256_loadu_ps(owner), challenger, wins));
        _mm256_storeu_ps(score, _mm256_max_ps(sums[v], best));
      }
    }
  }
};

// `scratch` has a row for each of the patch's rows and columns.
void judge_tile(const Patch& patch, const Stretch& down, const Stretch& across, Row* scratch, Standings& standings) {
  Row *const matrix = scratch, *const widened = scratch + patch.columns;
  const size_t leader = patch.best_at_centre();
  for (size_t y = 0; y < kSide; ++y) {
    for (size_t x = 0; x < kSide; ++x) {
      standings.scores[y][x] = -__builtin_inff();
      standings.classes[y][x] = static_cast<float>(leader);
    }
  }
  size_t first_rival = 0;
  while (first_rival < patch.classes && (first_rival == leader || patch.is_always_below(first_rival, leader))) {
    ++first_rival;
  }
  if (first_rival == patch.classes) return;
  spread(across, matrix);
  for (size_t index = 0; index < patch.classes; ++index) {
    if (index != leader && (index < first_rival || patch.is_always_below(index, leader))) continue;
    resample_across(patch, index, matrix, widened);
    standings.challenge(index, down, widened);
  }
}

template <class Index>
void store_tile(const Standings& standings, size_t rows, size_t columns, uint8_t* corner, size_t row_bytes) {
  for (size_t y = 0; y < rows; ++y) {
    auto* const row = reinterpret_cast<Index*>(corner + y * row_bytes);
    for (size_t x = 0; x < columns; ++x) row[x] = static_cast<Index>(standings.classes[y][x]);
  }
}

}  // namespace

// `scores` is [classes][height][width], and `mask` has one or two bytes a pixel. Returns 0 if memory ran out.
extern "C" __attribute__((visibility("default"))) int swin_deploy_winners(
    const float* scores, size_t classes, size_t height, size_t width, const int32_t* row_cells,
    const float* row_weights, size_t rows, const int32_t* column_cells, const float* column_weights, size_t columns,
    size_t taps, uint8_t* mask, size_t row_bytes, size_t pixel_bytes) {
  auto* const scratch = static_cast<Row*>(std::malloc((height + width) * sizeof(Row)));
  if (!scratch) return 0;
  const auto store = pixel_bytes == 1 ? store_tile<uint8_t> : store_tile<uint16_t>;
  Standings standings;
  for (size_t top = 0; top < rows; top += kSide) {
    const Stretch down({row_cells, row_weights, rows, taps}, top);
    for (size_t left = 0; left < columns; left += kSide) {
      const Stretch across({column_cells, column_weights, columns, taps}, left);
      const float* const corner = scores + down.first_cell * width + across.first_cell;
      const Patch patch{corner, classes, height * width, width, down.cell_count, across.cell_count};
      judge_tile(patch, down, across, scratch, standings);
      store(standings, down.pixels, across.pixels, mask + top * row_bytes + left * pixel_bytes, row_bytes);
    }
  }
  std::free(scratch);
  return 1;
}
