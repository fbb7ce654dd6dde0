// The small float products: attention scores, attention output and the patch embedding.
#pragma once

#include "lanes.h"

namespace swin {
namespace {

constexpr size_t kFloatTileVectors = 2;
constexpr size_t kFloatTileColumns = kFloatTileVectors * kLanes;

// The left operand is read one element at a time, so it may be stored either way round.
struct Strided {
  const float* data;
  size_t row_step, depth_step;
};

template <size_t Rows, size_t Vectors, class Sink>
SWIN_INLINE inline void float_tile(Strided left, const float* right, size_t right_stride, size_t depth,
                                   const Sink& sink) {
  Floats sums[Rows][Vectors];
  SWIN_UNROLL for (size_t r = 0; r < Rows; ++r) {
    SWIN_UNROLL for (size_t v = 0; v < Vectors; ++v) sums[r][v] = splat(0);
  }
  do {
    Floats columns[Vectors];
    SWIN_UNROLL for (size_t v = 0; v < Vectors; ++v) columns[v] = load(right + v * kLanes);
    SWIN_UNROLL for (size_t r = 0; r < Rows; ++r) {
      const Floats element = splat(left.data[r * left.row_step]);
      SWIN_UNROLL for (size_t v = 0; v < Vectors; ++v) sums[r][v] = fma(element, columns[v], sums[r][v]);
    }
    left.data += left.depth_step;
    right += right_stride;
  } while (--depth);
  SWIN_UNROLL for (size_t r = 0; r < Rows; ++r) {
    SWIN_UNROLL for (size_t v = 0; v < Vectors; ++v) sink(r, v * kLanes, sums[r][v]);
  }
}

// Hands left[rows][depth] * right[depth][columns] to sink(row, column, values), a whole vector at a time.
template <class Sink>
inline void multiply_floats(Strided left, size_t rows, size_t depth, const float* right, size_t right_stride,
                            size_t columns, const Sink sink) {
  for (size_t column = 0; column < columns; column += kFloatTileColumns) {
    with_constant<kFloatTileVectors>(ceil_div(columns - column, kLanes), [&](auto vectors) {
      for (size_t row = 0; row < rows; row += kTileRows) {
        with_constant<kTileRows>(rows - row, [&](auto height) {
          float_tile<height.value, decltype(vectors)::value>(
              {left.data + row * left.row_step, left.row_step, left.depth_step}, right + column, right_stride, depth,
              [=](size_t r, size_t c, Floats v) SWIN_INLINE { sink(row + r, column + c, v); });
        });
      }
    });
  }
}

}  // namespace
}  // namespace swin
