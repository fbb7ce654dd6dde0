// A softmax of many short rows. They are transposed, so that each lane has a row and nothing is summed across lanes.
#pragma once

#include "functions.h"
#include "schedule.h"
#include "transposition.h"

namespace swin {
namespace {

// `values` has a row for each class, and a strip of columns.
inline void softmax_down(Matrix values, size_t classes) {
  Strip top, total{};
  SWIN_EACH(v, kStrip) top[v] = load(values[0] + v * kLanes);
  for (size_t i = 1; i < classes; ++i) {
    SWIN_EACH(v, kStrip) top[v] = max(load(values[i] + v * kLanes), top[v]);
  }
  for (size_t i = 0; i < classes; ++i) {
    // Squaring the root reaches the smallest floats, which the exponential does not.
    Strip below, root;
    SWIN_EACH(v, kStrip) root[v] = below[v] = (load(values[i] + v * kLanes) - top[v]) * splat(kLog2E / 2);
    scaled_exp2<InFloats>(root, 1);
    SWIN_EACH(v, kStrip) {
      root[v] = below[v] < splat(-63) ? splat(0) : root[v];
      const Floats share = below[v] == below[v] ? root[v] * root[v] : below[v];  // The exponential may lose a NaN.
      store(values[i] + v * kLanes, share);
      total[v] += share;
    }
  }
  SWIN_EACH(v, kStrip) total[v] = splat(1) / total[v];
  for (size_t i = 0; i < classes; ++i) {
    SWIN_EACH(v, kStrip) store(values[i] + v * kLanes, load(values[i] + v * kLanes) * total[v]);
  }
}

inline void short_softmax(const SoftmaxProblem& p, Pool& pool) {
  constexpr size_t kRows = kStrip * kLanes;
  for_blocks(pool, p.rows, kRows, 32 * kRows, 1, [&](Range some, size_t) {
    const Matrix values = scratch_matrix(Slot::kTask, p.classes, kRows);
    for (size_t first = some.first; first < some.end(); first += kRows) {
      const size_t count = least(kRows, some.end() - first);
      swap_block(p.x + first * p.classes, p.classes, values, p.classes, count);
      softmax_down(values, p.classes);
      swap_block(values.data, values.stride, {p.y + first * p.classes, p.classes}, count, p.classes);
    }
  });
}

}  // namespace
}  // namespace swin
