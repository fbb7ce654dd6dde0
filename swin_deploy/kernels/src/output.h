// An operator's last layer: multiply, normalise if the model is V2, add the residual and store.
#pragma once

#include "product.h"
#include "norm.h"
#include "schedule.h"

namespace swin {
namespace {

// place(row) is the token of `y` that a row belongs to. `residual` may be null.
template <class Math, class Place>
inline void write_output(Pool& pool, const QuantisedRows<Math>& input, const Linear& layer, const Norm& norm,
                         const float* residual, float* y, const Place& place) {
  const size_t width = layer.outputs;
  const auto finish = [&](Matrix branch, Range rows, Range columns) {
    for (size_t r = 0; r < rows.count; ++r) {
      const size_t token = place(rows.first + r);
      const float* const values = branch[r];
      const float* const before = residual ? residual + token * width + columns.first : nullptr;
      float* const after = y + token * width + columns.first;
      for_vectors(columns.count, [=](size_t i, size_t n) {
        store(after + i, before ? load(values + i) + load(before + i, n) : load(values + i), n);
      });
    }
  };
  const auto multiply_into_place = [&](Range rows, Range columns) {
    Target* const targets = scratch_targets(rows.count);
    for (size_t r = 0; r < rows.count; ++r) {
      const size_t at = place(rows.first + r) * width + columns.first;
      targets[r] = {y + at, residual ? residual + at : nullptr};
    }
    multiply(input, rows, layer, columns, targets);
  };
  // The norm needs whole rows, so V2 collects the product first.
  const Matrix whole = norm.after ? scratch_matrix(Slot::kBranch, input.rows, width) : Matrix{};
  for_products(pool, input.rows, chunk_rows(width), width, [&](Range rows, Range columns) {
    if (norm.after) return multiply(input, rows, layer, columns, whole.from(rows.first, columns.first));
    // A product is whole panels wide, and must not run on into the next token.
    const size_t direct = columns.count % kPanel ? columns.count / kTileColumns * kTileColumns : columns.count;
    if (direct) multiply_into_place(rows, {columns.first, direct});
    if (direct == columns.count) return;
    const Range rest{columns.first + direct, columns.count - direct};
    const Matrix part = scratch_matrix(Slot::kTask, rows.count, rest.count);
    multiply(input, rows, layer, rest, part);
    finish(part, rows, rest);
  });
  if (!norm.after) return;
  for_rows(pool, input.rows, [&](Range rows) {
    normalise_rows(whole.from(rows.first), whole.from(rows.first), rows.count, width, norm, is<Math, InFloats>);
    finish(whole.from(rows.first), rows, {0, width});
  });
}

}  // namespace
}  // namespace swin
