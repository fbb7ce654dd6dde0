// The class scores of MaskFormer and its successors, on one tile of their grid.
//
// Each query's logits are resampled to the grid, and made probabilities. A class's score is the sum of those, weighted
// by the class's share of each query. Bounds on the scores rule most classes out before they are summed.
#pragma once

#include "winners.h"

namespace {

// A probability of one. It is large so that products with small shares are not subnormal, which is slow.
constexpr float kCertain = 0x1p64f;
// This many classes are summed together.
constexpr size_t kGroup = 3;
// A minimax fit of 2 ** x from -0.5 to 0.5, within a relative 1e-7.
constexpr float kPowerOfTwo[] = {0.0013276492f, 0.00967554913f, 0.0555071329f, 0.240221196f, 0.693146967f, 1.00000007f};

// As PyTorch's, it is zero where the exponential overflows.
inline __m256 sigmoid(__m256 logits) {
  const __m256 power = clamped(_mm256_mul_ps(logits, _mm256_set1_ps(-1.44269504f)), -64, 128);
  const __m256i whole = _mm256_cvtps_epi32(power);
  const __m256 fraction = _mm256_sub_ps(power, _mm256_cvtepi32_ps(whole));
  __m256 rest = _mm256_set1_ps(kPowerOfTwo[0]);
  for (size_t i = 1; i < 6; ++i) rest = _mm256_fmadd_ps(rest, fraction, _mm256_set1_ps(kPowerOfTwo[i]));
  const __m256 scale = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_add_epi32(whole, _mm256_set1_epi32(127)), 23));
  return _mm256_div_ps(_mm256_set1_ps(kCertain), _mm256_fmadd_ps(rest, scale, _mm256_set1_ps(1)));
}

inline float least_of(__m256 values) {
  float least = values[0];
  for (size_t lane = 1; lane < kLanes; ++lane) least = values[lane] < least ? values[lane] : least;
  return least;
}

class QueryScores {
 public:
  // `shares` is [queries][classes].
  QueryScores(const Patch& logits, size_t queries, const float* shares, size_t classes)
      : logits_(logits), shares_(shares), queries_(queries), classes_(classes) {}

  bool has_memory() const {
    return matrix_.items && widened_.items && probabilities_.items && scores_.items && ranges_.items &&
           ceilings_.items && leads_.items && states_.items && indices_.items;
  }

  // Scores the classes that may win somewhere between the tile's cells. A class that has no rival is not scored.
  Classes contenders(const Stretch& down, const Stretch& across) {
    const Patch patch = logits_.read_by(down, across);
    bound_probabilities(patch);
    const size_t leader = bound_scores();
    if (!open_rivals_of(leader)) {
      indices_[0] = leader;
      return {indices_.items, 1};
    }
    find_probabilities(patch, down, across);
    score_open_classes(down.pixels);
    size_t count = 0;
    for (size_t index = 0; index < classes_; ++index) {
      if (states_[index] == State::kScored) indices_[count++] = index;
    }
    return {indices_.items, count};
  }

  // Where `contenders` leaves the scores of the tile that starts at this cell.
  Patch scores(size_t top, size_t left) const { return {scores_[0], kSide * kSide, kSide, kSide, kSide, top, left}; }

 private:
  enum class State : uint8_t { kRuledOut, kOpen, kScored };
  struct Range {
    float lowest, highest;
  };

  // A resampled logit lies between those of its cells.
  void bound_probabilities(const Patch& patch) {
    for (size_t query = 0; query < queries_; ++query) {
      const __m256 first = _mm256_set1_ps(*patch.at(query, 0));
      __m256 lowest = first, highest = first;
      for (size_t column = 0; column < patch.columns; column += kLanes) {
        const __m256i inside = first_lanes(patch.columns - column);
        for (size_t row = 0; row < patch.rows; ++row) {
          const __m256 loaded = _mm256_maskload_ps(patch.at(query, row) + column, inside);
          const __m256 cells = _mm256_blendv_ps(first, loaded, _mm256_castsi256_ps(inside));
          lowest = _mm256_min_ps(lowest, cells);
          highest = _mm256_max_ps(highest, cells);
        }
      }
      const __m256 ends = sigmoid(__m256{least_of(lowest), -least_of(-highest)});
      ranges_[query] = {ends[0], ends[1]};
    }
  }

  // Returns the class with the highest ceiling.
  size_t bound_scores() {
    std::memset(ceilings_.items, 0, classes_ * sizeof(float));
    for (size_t query = 0; query < queries_; ++query) {
      const float highest = ranges_[query].highest;
      for (size_t index = 0; index < classes_; ++index) ceilings_[index] += share(query, index) * highest;
    }
    for (size_t index = 0; index < classes_; ++index) states_[index] = State::kOpen;
    return highest_open();
  }

  // Rules out each class that is below the leader whatever the probabilities are. Returns whether any other is left.
  bool open_rivals_of(size_t leader) {
    std::memset(leads_.items, 0, classes_ * sizeof(float));
    for (size_t query = 0; query < queries_; ++query) {
      const Range range = ranges_[query];
      const float of_leader = share(query, leader);
      for (size_t index = 0; index < classes_; ++index) {
        const float lead = share(query, index) - of_leader;
        leads_[index] += lead * (lead > 0 ? range.highest : range.lowest);
      }
    }
    size_t open = classes_;
    for (size_t index = 0; index < classes_; ++index) {
      if (leads_[index] < 0) {
        states_[index] = State::kRuledOut;
        --open;
      }
    }
    return open > 1;
  }

  void find_probabilities(const Patch& patch, const Stretch& down, const Stretch& across) {
    spread(across, matrix_.items);
    for (size_t query = 0; query < queries_; ++query) {
      resample_across(patch, query, matrix_.items, widened_.items);
      for (size_t y = 0; y < down.pixels; ++y) {
        __m256 logits[kVectors];
        resample_down(down, y, widened_.items, logits);
        float* const row = probabilities_[y * queries_ + query];
        for (size_t v = 0; v < kVectors; ++v) _mm256_storeu_ps(row + v * kLanes, sigmoid(logits[v]));
      }
    }
  }

  // From the highest ceiling down. A pixel takes at least a quarter from one of its four cells, and no score is
  // negative. So a class wins nowhere if its ceiling is under a quarter of the best score of every cell.
  void score_open_classes(size_t rows) {
    Row best[kSide] = {};
    float floor = 0;
    for (size_t next = highest_open(); next < classes_ && !(ceilings_[next] < floor / 4);) {
      size_t group[kGroup];
      for (size_t& member : group) {
        member = next < classes_ ? next : group[0];
        states_[member] = State::kScored;
        next = highest_open();
      }
      floor = score_group(group, rows, best);
    }
  }

  // Raises each cell's best score, and returns the least of those.
  float score_group(const size_t (&group)[kGroup], size_t rows, Row* best) {
    __m256 least = _mm256_set1_ps(kLargest);
    for (size_t y = 0; y < rows; ++y) {
      __m256 sums[kGroup][kVectors] = {};
      for (size_t query = 0; query < queries_; ++query) {
        const float* const row = probabilities_[y * queries_ + query];
        for (size_t member = 0; member < kGroup; ++member) {
          const __m256 weight = _mm256_set1_ps(share(query, group[member]));
          for (size_t v = 0; v < kVectors; ++v) {
            sums[member][v] = _mm256_fmadd_ps(weight, _mm256_loadu_ps(row + v * kLanes), sums[member][v]);
          }
        }
      }
      for (size_t v = 0; v < kVectors; ++v) {
        __m256 highest = _mm256_loadu_ps(best[y] + v * kLanes);
        for (size_t member = 0; member < kGroup; ++member) {
          _mm256_storeu_ps(scores_[group[member] * kSide + y] + v * kLanes, sums[member][v]);
          highest = _mm256_max_ps(highest, sums[member][v]);
        }
        _mm256_storeu_ps(best[y] + v * kLanes, highest);
        least = _mm256_min_ps(least, highest);
      }
    }
    return least_of(least);
  }

  // The open class with the highest ceiling, or `classes_` if none is open.
  size_t highest_open() const {
    size_t found = classes_;
    for (size_t index = 0; index < classes_; ++index) {
      if (states_[index] == State::kOpen && (found == classes_ || ceilings_[index] > ceilings_[found])) found = index;
    }
    return found;
  }

  float share(size_t query, size_t index) const { return shares_[query * classes_ + index]; }

  const Patch logits_;
  const float* const shares_;
  const size_t queries_, classes_;
  const Scratch<Row> matrix_{logits_.columns}, widened_{logits_.rows};
  const Scratch<Row> probabilities_{kSide * queries_};  // [rows][queries]
  const Scratch<Row> scores_{classes_ * kSide};         // [classes][rows]
  const Scratch<Range> ranges_{queries_};               // Of each query's probabilities.
  const Scratch<float> ceilings_{classes_};             // The most that a class can score,
  const Scratch<float> leads_{classes_};                // and the most by which it can beat the leader.
  const Scratch<State> states_{classes_};
  const Scratch<size_t> indices_{classes_};
};

}  // namespace
