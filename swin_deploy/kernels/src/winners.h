// The class with the highest resampled score at each pixel. No resampled score is stored beyond its tile.
#pragma once

#include "tiles.h"

namespace {

// The classes that may win, in rising order. Each is a plane of the scores.
struct Classes {
  const size_t* indices;
  size_t count;
};

// Pixels of one or two bytes.
struct Mask {
  uint8_t* corner;
  size_t row_bytes, pixel_bytes;

  Mask from(size_t top, size_t left) const {
    return {corner + top * row_bytes + left * pixel_bytes, row_bytes, pixel_bytes};
  }
};

inline size_t best_at_centre(const Patch& patch, const Classes& classes) {
  const auto score = [&](size_t index) { return patch.at(index, patch.rows / 2)[patch.columns / 2]; };
  size_t best = classes.indices[0];
  for (size_t i = 1; i < classes.count; ++i) {
    if (score(classes.indices[i]) > score(best)) best = classes.indices[i];
  }
  return best;
}

// No weight is negative, so a class that is below another in every cell wins nowhere.
inline bool is_always_below(const Patch& patch, size_t index, size_t other) {
  for (size_t column = 0; column < patch.columns; column += kLanes) {
    const __m256i inside = first_lanes(patch.columns - column);
    for (size_t row = 0; row < patch.rows; ++row) {
      const __m256 reaches = _mm256_cmp_ps(_mm256_maskload_ps(patch.at(index, row) + column, inside),
                                           _mm256_maskload_ps(patch.at(other, row) + column, inside), _CMP_GE_OQ);
      if (!_mm256_testz_ps(reaches, _mm256_castsi256_ps(inside))) return false;
    }
  }
  return true;
}

// The highest score so far at each pixel of a tile, and its class as a float. Of equal scores, the first stays.
struct Standings {
  Row scores[kSide], classes[kSide];

  explicit Standings(size_t leader) {
    for (size_t y = 0; y < kSide; ++y) {
      for (size_t x = 0; x < kSide; ++x) {
        scores[y][x] = -__builtin_inff();
        classes[y][x] = static_cast<float>(leader);
      }
    }
  }

  void challenge(size_t index, const Stretch& down, const Row* widened) {
    const __m256 challenger = _mm256_set1_ps(static_cast<float>(index));
    for (size_t y = 0; y < down.pixels; ++y) {
      __m256 sums[kVectors];
      resample_down(down, y, widened, sums);
      for (size_t v = 0; v < kVectors; ++v) {
        float *const score = scores[y] + v * kLanes, *const owner = classes[y] + v * kLanes;
        const __m256 best = _mm256_loadu_ps(score);
        const __m256 wins = _mm256_cmp_ps(sums[v], best, _CMP_GT_OQ);
        _mm256_storeu_ps(owner, _mm256_blendv_ps(_mm256_loadu_ps(owner), challenger, wins));
        _mm256_storeu_ps(score, _mm256_max_ps(sums[v], best));
      }
    }
  }

  template <class Index>
  void store(size_t rows, size_t columns, const Mask& mask) const {
    for (size_t y = 0; y < rows; ++y) {
      auto* const row = reinterpret_cast<Index*>(mask.from(y, 0).corner);
      for (size_t x = 0; x < columns; ++x) row[x] = static_cast<Index>(classes[y][x]);
    }
  }
};

inline Standings judge_tile(const Patch& patch, const Classes& classes, const Stretch& down, const Stretch& across,
                            Row* scratch) {
  Row *const matrix = scratch, *const widened = scratch + patch.columns;
  const size_t leader = best_at_centre(patch, classes);
  const auto is_rival = [&](size_t index) { return index != leader && !is_always_below(patch, index, leader); };
  Standings standings(leader);
  size_t first_rival = 0;
  while (first_rival < classes.count && !is_rival(classes.indices[first_rival])) ++first_rival;
  if (first_rival == classes.count) return standings;
  spread(across, matrix);
  for (size_t i = 0; i < classes.count; ++i) {
    const size_t index = classes.indices[i];
    if (index != leader && (i < first_rival || !is_rival(index))) continue;
    resample_across(patch, index, matrix, widened);
    standings.challenge(index, down, widened);
  }
  return standings;
}

// `scratch` has a row for each of the rows and columns of `scores`.
inline void mark_winners(const Patch& scores, const Classes& classes, const Axis& rows, const Axis& columns,
                         const Mask& mask, Row* scratch) {
  const auto store = mask.pixel_bytes == 1 ? &Standings::store<uint8_t> : &Standings::store<uint16_t>;
  for (size_t top = 0; top < rows.pixels; top += kSide) {
    const Stretch down(rows, top);
    for (size_t left = 0; left < columns.pixels; left += kSide) {
      const Stretch across(columns, left);
      const Standings standings = judge_tile(scores.read_by(down, across), classes, down, across, scratch);
      (standings.*store)(down.pixels, across.pixels, mask.from(top, left));
    }
  }
}

}  // namespace
