// The product of two activations. The right one is packed as weights are, a few panels at a time.
#pragma once

#include "linear.h"
#include "pack.h"

namespace swin {
namespace {

template <class Math>
void product_of_activations(const ProductProblem& p, Pool& pool) {
  const size_t steps = steps_for<Math>(p.depth), blocks = ceil_div(p.columns, kOutputColumns);
  const size_t rows = p.count * p.rows;
  const auto input = scratch_quantised<Math>(Slot::kInput, rows, p.depth);
  for_rows(pool, rows, [&](Range some) {
    quantise_rows([&](size_t row) { return p.left + row * p.depth; }, {0, p.depth}, kUnchanged, input, some);
  });
  for_blocks(pool, p.rows, kRowGrain, p.rows, p.count * blocks, [&](Range own, size_t task) {
    const size_t index = task / blocks;
    const Range columns = piece(task % blocks, kOutputColumns, p.columns);
    // A row of zeros for a bias, a row of scales, and the weights.
    auto* const zeros = static_cast<float*>(scratch(Slot::kHidden, (2 + steps) * kOutputColumns * sizeof(float)));
    float* const scales = zeros + kOutputColumns;
    auto* const weights = reinterpret_cast<int8_t*>(scales + kOutputColumns);
    for (size_t i = 0; i < kOutputColumns; i += kLanes) store(zeros + i, splat(0));
    const float* const right = p.right + index * p.depth * p.columns + columns.first;
    for (size_t first = 0; first < columns.count; first += kPanel) {
      const auto source = [&](size_t row, size_t lane) {
        const size_t i = first + lane;
        return i < columns.count ? load(right + row * p.columns + i, least(kLanes, columns.count - i)) : splat(0);
      };
      pack_panel<Math>(p.depth, source, weights + first / kPanel * steps * kPanelBytes, scales + first);
    }
    const Linear layer{p.depth, columns.count, steps, weights, scales, zeros, nullptr};
    for (size_t start = own.first; start < own.end(); start += kLongestChunk) {
      const Range some{index * p.rows + start, least(kLongestChunk, own.end() - start)};
      const Matrix sums = scratch_matrix(Slot::kTask, some.count, columns.count);
      multiply(input, some, layer, {0, columns.count}, sums);
      for (size_t r = 0; r < some.count; ++r) {
        float* const to = p.y + (some.first + r) * p.columns + columns.first;
        for_vectors(columns.count, [&](size_t i, size_t n) SWIN_INLINE { store(to + i, load(sums[r] + i), n); });
      }
    }
  });
}

}  // namespace
}  // namespace swin
