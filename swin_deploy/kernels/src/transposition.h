// Any transpose of a large tensor. ONNX Runtime's own uses one thread.
#pragma once

#include "map_output.h"
#include "schedule.h"

namespace swin {
namespace {

// y[row][column] = x[column][row], for a block.
inline void swap_block(const float* x, size_t x_stride, Matrix y, size_t rows, size_t columns, bool streams = false) {
  constexpr size_t kColumnsAhead = 64;
  for (size_t done = 0; done < rows; done += kLanes) {
    // The last vector moves back rather than be a part of one.
    const size_t lanes = least(kLanes, rows), first = least(done, rows - lanes);
    for_vectors(columns, [&](size_t column, size_t count) SWIN_INLINE {
      Floats v[kLanes];
      SWIN_EACH(i, kLanes) __builtin_prefetch(x + (column + i + kColumnsAhead) * x_stride + first, 0, 2);
      SWIN_EACH(i, kLanes) v[i] = load(x + (column + least(i, count - 1)) * x_stride + first, lanes);
      transpose(v);
      SWIN_EACH(i, kLanes) {
        if (first + i >= done && i < lanes) {
          streams&& count == kLanes ? stream(y[first + i] + column, v[i]) : store(y[first + i] + column, v[i], count);
        }
      }
    });
  }
}

// The result is taken as matrices, whose columns are its last axis. Their rows are the source's last axis if that is
// another one.
inline void transposition(const TransposeProblem& p, Pool& pool) {
  constexpr size_t kLast = kMostTransposedAxes - 1, kBlockRows = 64, kBlockColumns = 256;
  size_t row_axis = kLast - 1, y_strides[kMostTransposedAxes], total = 1;
  for (size_t axis = kLast + 1; axis-- > 0; total *= p.lengths[axis]) y_strides[axis] = total;
  for (size_t axis = 0; axis < kLast; ++axis) {
    if (p.strides[axis] == 1 && p.lengths[axis] > 1) row_axis = axis;
  }
  const size_t rows = p.lengths[row_axis], columns = p.lengths[kLast];
  const size_t down = ceil_div(rows, kBlockRows), across = ceil_div(columns, kBlockColumns);
  const size_t matrices = total / rows / columns;
  for_blocks(pool, matrices * down * across, 1, 64, 1, [&](Range some, size_t) {
    for (size_t block = some.first; block < some.end(); ++block) {
      const Range own_rows = piece(block / matrices % down, kBlockRows, rows);
      const Range own_columns = piece(block / matrices / down, kBlockColumns, columns);
      const float* x = p.x + own_rows.first * p.strides[row_axis] + own_columns.first * p.strides[kLast];
      Matrix y = Matrix{p.y, y_strides[row_axis]}.from(own_rows.first, own_columns.first);
      for (size_t axis = kLast, rest = block % matrices; rest; --axis) {
        if (axis == kLast || axis == row_axis) continue;
        x += rest % p.lengths[axis] * p.strides[axis];
        y.data += rest % p.lengths[axis] * y_strides[axis];
        rest /= p.lengths[axis];
      }
      if (p.strides[kLast] != 1) {
        swap_block(x, p.strides[kLast], y, own_rows.count, own_columns.count,
                   total > kLargerThanCache && fills_lines(y.data, y.stride));
        continue;
      }
      for (size_t r = 0; r < own_rows.count; ++r, x += p.strides[row_axis]) {
        for_vectors(own_columns.count, [&](size_t i, size_t n) SWIN_INLINE { store(y[r] + i, load(x + i, n), n); });
      }
    }
    finish_streaming();
  });
}

}  // namespace
}  // namespace swin
