// A head's queries, keys and values as its products read them: floats, pairs of int16, or for values also bytes.
//
// Pairs keep 13 or 14 bits, more than FP16 has, and multiply twice as fast as floats. All scales belong to one head
// of one window, so no image can affect another.
#pragma once

#include "functions.h"

namespace swin {
namespace {

constexpr size_t kBlockKeys = 64;

// Attention weights span 0 to about kWeightSteps, and values as far as kValueSteps either way. In pairs, an int32 then
// holds the sum over a block of keys, with 2% to spare.
template <class Math>
constexpr float kWeightSteps = is<Math, InFloats>  ? 1
                               : is<Math, InPairs> ? 8000
                                                   : 254;
template <class Math>
constexpr float kValueSteps = is<Math, InPairs> ? 4095 : 127;

using Bits = uint32_t __attribute__((vector_size(sizeof(Floats))));

// Makes a vector of steps from a vector for each of their parts, in which a whole number starts at bit `First`.
template <class Math, int First>
SWIN_INLINE inline Floats join_parts(const Floats* parts) {
  Bits joined = Bits(parts[0]) >> First;
  SWIN_UNROLL for (int start = 32 / Math::kInputs; start < 32; start += 32 / Math::kInputs) {
    const Bits part = Bits(*++parts) << (start - First);
    joined ^= (joined ^ part) & (~0u << start);
  }
  return Floats(joined);
}

// Every `from` below is in scratch, and so can be read in whole vectors.

// The largest magnitude in each of `lanes` columns: never zero, and NaN if there is one.
SWIN_INLINE inline Floats column_peaks(Matrix from, size_t rows, size_t lanes) {
  const auto size = [=](size_t row) { return abs(load(from[row])); };
  Floats peaks = splat(0);
  size_t row = 0;
  for (; row + 4 <= rows; row += 4) {
    peaks = larger(peaks, larger(larger(size(row), size(row + 1)), larger(size(row + 2), size(row + 3))));
  }
  for (; row < rows; ++row) peaks = larger(peaks, size(row));
  return larger(keep_first(peaks, lanes), splat(1e-15f));
}

// What the queries or the keys of a head are multiplied by, in every lane. Their dot product then just fits an int32.
template <class Math>
inline Floats score_scale(Matrix from, size_t rows, size_t depth) {
  if (is<Math, InFloats>) return splat(1);
  Floats peaks = splat(0);
  for (size_t i = 0; i < depth; i += kLanes) {
    peaks = larger(peaks, column_peaks(from.from(0, i), rows, least(kLanes, depth - i)));
  }
  const Floats steps = min(splat(32767), sqrt(splat(2.147e9f / static_cast<float>(depth)))) - splat(1);
  return steps / reduce_all(peaks, larger);
}

// The lengths of the first kLanes rows. Spare lanes repeat the last.
inline Floats lengths_of(Matrix from, size_t rows, size_t depth) {
  Floats squares[kLanes] = {};
  for (size_t i = 0; i < depth; i += kLanes) {
    SWIN_EACH(r, kLanes) {
      const Floats v = keep_first(load(from[least(r, rows - 1)] + i), least(kLanes, depth - i));
      squares[r] = fma(v, v, squares[r]);
    }
  }
  return sqrt(sum_each(squares));
}

// Makes a vector of steps of two vectors, or for floats of the first. Only so many lanes of each are kept.
template <class Math>
class Joiner {
 public:
  Joiner(Floats scale, size_t first_lanes, size_t second_lanes)
      : scale_(scale), first_(kept(first_lanes) & (is<Math, InFloats> ? -1 : 0xFFFF)), second_(kept(second_lanes)) {}

  SWIN_INLINE Floats operator()(const float* first, const float* second) const {
    if constexpr (is<Math, InFloats>) return Floats(Sums(load(first)) & first_);
    const auto whole = [&](const float* from) SWIN_INLINE { return Sums(fma(load(from), scale_, splat(kRounder))); };
    return Floats((whole(first) & first_) | (whole(second) << 16 & second_));
  }

 private:
  static Sums kept(size_t lanes) { return keep_first(splat(1), lanes) != splat(0); }

  Floats scale_;
  Sums first_, second_;
};

// Calls body(step, read) for each vector of steps in a row. read(row) gives it, scaled and padded with zeros.
// A last, shorter run of channels is paired within itself, so a row takes no more steps than it must.
template <class Math, class Body>
SWIN_INLINE inline void for_steps(size_t depth, Floats scale, const Body& body) {
  for (size_t i = 0; i < depth; i += Math::kInputs * kLanes) {
    const size_t channels = least(Math::kInputs * kLanes, depth - i), steps = ceil_div(channels, Math::kInputs);
    const Joiner<Math> join(scale, steps, channels - steps);
    body(i / Math::kInputs, [=](const float* row) SWIN_INLINE { return join(row + i, row + i + steps); });
  }
}

// to[key][step]
template <class Math>
__attribute__((noinline)) void lay_keys(Matrix from, size_t rows, size_t depth, Floats scale, Matrix to) {
  for_steps<Math>(depth, scale, [=](size_t step, const auto read) SWIN_INLINE {
    for (size_t row = 0; row < rows; ++row) store(to[row] + step, read(from[row]));
  });
}

// to[step][kTileColumns]. Spare lanes repeat the last query.
template <class Math>
__attribute__((noinline)) void lay_queries(Matrix from, size_t rows, size_t depth, Floats scale, float* to) {
  const float* const last = from[rows - 1];
  for_steps<Math>(depth, scale, [=](size_t step, const auto read) SWIN_INLINE {
    const float* row = from.data;
    for (size_t first = 0; first < rows; first += kLanes) {
      Floats block[kLanes];
      SWIN_EACH(i, kLanes) {
        block[i] = read(row < last ? row : last);
        row += from.stride;
      }
      transpose(block);
      SWIN_EACH(i, kLanes) store(to + (step + i) * kTileColumns + first, block[i]);
    }
  });
}

// to[step of keys][channel], with the size of each channel's unit in `units`. A last step repeats the last key.
template <class Math>
__attribute__((noinline)) void lay_values(Matrix from, size_t rows, size_t depth, Matrix to, float* units) {
  for (size_t i = 0; i < depth; i += kLanes) {
    const size_t lanes = least(kLanes, depth - i), whole = rows / Math::kInputs;
    const Matrix own = from.from(0, i);
    const Floats unit = is<Math, InFloats> ? splat(1) : column_peaks(own, rows, lanes) * splat(1 / kValueSteps<Math>);
    const Floats scale = splat(1) / unit;
    store(units + i, unit);
    const auto lay = [=](size_t step, size_t count) SWIN_INLINE {
      if constexpr (is<Math, InFloats>) return store(to[step] + i, keep_first(load(own[step]), lanes));
      Floats parts[Math::kInputs];
      SWIN_EACH(part, Math::kInputs) {
        parts[part] = fma(load(own[step * Math::kInputs + least(part, count - 1)]), scale, splat(kRounder));
      }
      store(to[step] + i, keep_first(join_parts<Math, 0>(parts), lanes));
    };
    for (size_t step = 0; step < whole; ++step) lay(step, Math::kInputs);
    if (rows % Math::kInputs) lay(whole, rows % Math::kInputs);
  }
}

}  // namespace
}  // namespace swin
