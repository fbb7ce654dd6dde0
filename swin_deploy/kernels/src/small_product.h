// The small products, which need no packing: the patch embedding in floats, and attention.
#pragma once

#include "arithmetic.h"

namespace swin {
namespace {

// The left operand is read one element at a time, so it may be stored either way round.
struct Strided {
  const float* data;
  size_t row_step, depth_step;
};

template <class Math, size_t Rows, size_t Vectors, class Sink>
SWIN_INLINE inline void small_tile(Strided left, const float* right, size_t right_stride, size_t depth,
                                   const Sink& sink) {
  typename Math::Sum sums[Rows][Vectors];
  SWIN_EACH(r, Rows) {
    SWIN_EACH(v, Vectors) sums[r][v] = typename Math::Sum{};
  }
  do {
    Floats columns[Vectors];
    SWIN_EACH(v, Vectors) columns[v] = load(right + v * kLanes);
    SWIN_EACH(r, Rows) {
      const Floats element = splat(left.data[r * left.row_step]);
      SWIN_EACH(v, Vectors) sums[r][v] = Math::add(sums[r][v], element, columns[v]);
    }
    left.data += left.depth_step;
    right += right_stride;
  } while (--depth);
  SWIN_EACH(r, Rows) {
    SWIN_EACH(v, Vectors) sink(r, v * kLanes, Math::finish(sums[r][v]));
  }
}

// Hands left[rows][depth] * right[depth][columns] to sink(row, column, values), a whole vector at a time.
// Only the first kTileColumns columns are computed.
template <class Math, class Sink>
SWIN_INLINE inline void multiply_small(Strided left, size_t rows, size_t depth, const float* right, size_t right_stride,
                                       size_t columns, const Sink& sink) {
  with_constant<kTileVectors>(ceil_div(columns, kLanes), [&](auto vectors) SWIN_INLINE {
    for (size_t row = 0; row < rows; row += kTileRows) {
      with_constant<kTileRows>(rows - row, [&](auto height) SWIN_INLINE {
        small_tile<Math, height.value, decltype(vectors)::value>(
            {left.data + row * left.row_step, left.row_step, left.depth_step}, right, right_stride, depth,
            [&](size_t r, size_t c, Floats v) SWIN_INLINE { sink(row + r, c, v); });
      });
    }
  });
}

}  // namespace
}  // namespace swin
