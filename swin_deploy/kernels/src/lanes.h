// Loops and shuffles built on the vector layer.
#pragma once

#include "problem.h"

#define SWIN_UNROLL _Pragma("GCC unroll 16")
#define SWIN_EACH(i, count) SWIN_UNROLL for (size_t i = 0; i < (count); ++i)
#ifdef __OPTIMIZE__
#define SWIN_INLINE __attribute__((always_inline))
#else  // Forced inlining would only make the sanitizer builds slow to compile.
#define SWIN_INLINE
#endif

namespace swin {
namespace {

constexpr size_t kTileColumns = kTileVectors * kLanes;

// Long chains of dependent instructions run this many at a time, in step, to hide their latency.
constexpr size_t kStrip = most(kLanes / 4, 2);
using Strip = Floats[kStrip];

// A half-open run of rows or columns.
struct Range {
  size_t first, count;
  size_t end() const { return first + count; }
};

// Piece `index` of `total` items that are cut every `step`.
inline Range piece(size_t index, size_t step, size_t total) {
  return {index * step, least(step, total - index * step)};
}

template <size_t N>
struct Constant {
  static constexpr size_t value = N;
};

// Calls body(Constant<count>), for a count of 1 to Most, so that tile loops unroll into registers.
template <size_t Most, class Body>
SWIN_INLINE inline void with_constant(size_t count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(Constant<Most>{});
}

inline Floats load(const float* from, size_t count) { return count == kLanes ? load(from) : load_part(from, count); }
inline void store(float* to, Floats v, size_t count) { count == kLanes ? store(to, v) : store_part(to, v, count); }

// Calls body(offset, lanes) over `length` floats. Only the last call can have fewer than kLanes.
template <class Body>
SWIN_INLINE inline void for_vectors(size_t length, const Body& body) {
  size_t i = 0;
  for (; i + kLanes <= length; i += kLanes) body(i, kLanes);
  if (i < length) body(i, length - i);
}

// Reduces kLanes vectors at once: lane i of the result combines the lanes of v[i]. This costs a third of
// reducing them one by one, and the order of operations is the same for every i. Overwrites v.
template <class Combine>
SWIN_INLINE inline Floats reduce_each(Floats* v, const Combine& combine) {
  SWIN_UNROLL for (size_t half = kLanes / 2; half > 0; half /= 2) {
    SWIN_EACH(i, half) {
      v[i] = combine(even_lanes(v[2 * i], v[2 * i + 1]), odd_lanes(v[2 * i], v[2 * i + 1]));
    }
  }
  return v[0];
}

SWIN_INLINE inline Floats sum_each(Floats* v) {
  return reduce_each(v, [](Floats a, Floats b) { return a + b; });
}

// Combines all the lanes of v, in every lane.
template <class Combine>
SWIN_INLINE inline Floats reduce_all(Floats v, const Combine& combine) {
  SWIN_UNROLL for (size_t round = 1; round < kLanes; round *= 2) v = combine(even_lanes(v, v), odd_lanes(v, v));
  return v;
}

// One round of a transpose: the first half of the vectors get all the even lanes, and the second half the odd ones.
template <size_t Count>
SWIN_INLINE inline void unzip(Floats* v) {
  Floats next[Count];
  SWIN_EACH(i, Count / 2) {
    next[i] = even_lanes(v[2 * i], v[2 * i + 1]);
    next[i + Count / 2] = odd_lanes(v[2 * i], v[2 * i + 1]);
  }
  SWIN_EACH(i, Count) v[i] = next[i];
}

// Transposes kLanes rows of `Count` floats in place, so that each vector is a column.
template <size_t Count = kLanes>
SWIN_INLINE inline void transpose(Floats* v) {
  SWIN_UNROLL for (size_t round = 1; round < Count; round *= 2) unzip<Count>(v);
}

// Rows of floats in memory.
struct Matrix {
  float* data;
  size_t stride;
  float* operator[](size_t row) const { return data + row * stride; }
  Matrix from(size_t row, size_t column = 0) const { return {data + row * stride + column, stride}; }
};

// Rows are padded to whole panels, and by one more so that they do not all share a cache set.
inline Matrix scratch_matrix(Slot slot, size_t rows, size_t columns) {
  const size_t stride = round_up(columns, kPanel) + kPanel;
  return {static_cast<float*>(scratch(slot, rows * stride * sizeof(float))), stride};
}

}  // namespace
}  // namespace swin
