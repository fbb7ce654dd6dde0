// A linear layer outside a Swin block, or two with an activation between them, with their norm and residual.
#pragma once

#include "functions.h"
#include "output.h"

namespace swin {
namespace {

constexpr size_t kShortestChunk = 96, kLongestChunk = 224;

template <class Math>
inline void activate_rows(Matrix rows, size_t count, size_t width, Activation activation) {
  if (!activation.gelu && activation.slope == 1) return;
  for (size_t first = 0; first < count; first += kStrip) {
    for_vectors(width, [&](size_t i, size_t n) SWIN_INLINE {
      Strip v;
      SWIN_EACH(r, kStrip) v[r] = load(rows[least(first + r, count - 1)] + i, n);
      activate<Math>(v, activation);
      SWIN_EACH(r, kStrip) store(rows[least(first + r, count - 1)] + i, v[r], n);
    });
  }
}

// `y` and `residual` start at the first of the input's rows.
template <class Math>
inline void last_layer(Pool& pool, const QuantisedRows<Math>& input, const Linear& layer, const float* residual,
                       Activation activation, Matrix y) {
  // A thread that has all the columns takes them together, as it then writes whole rows.
  const size_t across = pool.width() > 1 ? task_columns(pool, layer.outputs) : 4 * kOutputColumns;
  const size_t whole = layer.outputs / kPanel * kPanel;
  const size_t blocks = ceil_div(layer.outputs, across);
  for_blocks(pool, input.rows, row_grain(pool), kLongestChunk, blocks, [&](Range rows, size_t i) {
    const Range columns = piece(i, across, layer.outputs);
    const Range in_place{columns.first, least(columns.end(), whole) - columns.first};
    const auto residual_at = [&](size_t r, size_t column) {
      return residual ? residual + (rows.first + r) * y.stride + column : nullptr;
    };
    if (in_place.count) {
      Target* const targets = scratch_targets(rows.count);
      for (size_t r = 0; r < rows.count; ++r) {
        targets[r] = {y[rows.first + r] + columns.first, residual_at(r, columns.first)};
      }
      multiply(input, rows, layer, in_place, targets);
    }
    // A product is whole panels wide, and must not run on into the next row.
    if (const size_t rest = columns.count - in_place.count) {
      const Matrix part = scratch_matrix(Slot::kTask, rows.count, rest);
      multiply(input, rows, layer, {whole, rest}, part);
      for (size_t r = 0; r < rows.count; ++r) {
        const float* const before = residual_at(r, whole);
        for (size_t c = 0; c < rest; ++c) y[rows.first + r][whole + c] = part[r][c] + (before ? before[c] : 0);
      }
    }
    activate_rows<Math>(y.from(rows.first, columns.first), rows.count, columns.count, activation);
  });
}

// A task makes whole groups of the second layer's inputs, so they leave its core already quantised.
template <class Math>
inline QuantisedRows<Math> hidden_layer(Pool& pool, const QuantisedRows<Math>& input, const Linear& layer,
                                        Activation activation, Lookahead& next) {
  const auto hidden = scratch_quantised<Math>(Slot::kHidden, input.rows, layer.outputs);
  const size_t groups = ceil_div(layer.outputs, kGroup);
  for_blocks(pool, input.rows, row_grain(pool), kLongestChunk, groups, [&](Range rows, size_t group) {
    const Range columns = piece(group, kGroup, layer.outputs);
    const Matrix expanded = scratch_matrix(Slot::kTask, rows.count, columns.count);
    multiply(input, rows, layer, columns, expanded, next.if_any());
    const auto transform = [=](size_t) {
      return [=](size_t, size_t, Strip& v) SWIN_INLINE { activate<Math>(v, activation); };
    };
    quantise_rows([&](size_t row) { return expanded[row - rows.first]; }, columns, transform, hidden, rows);
  });
  return hidden;
}

template <class Math>
void linear(const LinearProblem& p, Pool& threads) {
  const size_t inputs = p.layer.inputs, outputs = (p.second ? *p.second : p.layer).outputs;
  const bool norm_after = p.norm && p.norm->after;
  const Norm before = p.norm ? *p.norm : Norm{nullptr, nullptr, 0, true};
  schedule_rows(threads, p.rows, kShortestChunk, kLongestChunk, [&](Range chunk, Pool& pool) {
    const auto input = scratch_quantised<Math>(Slot::kInput, chunk.count, inputs);
    for_rows(pool, chunk.count, [&](Range rows) {
      quantise_input([&](size_t row, float*) { return p.x + (chunk.first + row) * inputs; }, inputs, before, input,
                     rows);
    });
    const Matrix y{p.y + chunk.first * outputs, outputs};
    const float* const residual = p.residual ? p.residual + chunk.first * outputs : nullptr;
    if (p.second) {
      Lookahead next = rows_after(p.x, inputs, chunk, p.rows);
      last_layer(pool, hidden_layer(pool, input, p.layer, p.activation, next), *p.second, residual, {1, false}, y);
    } else {
      last_layer(pool, input, p.layer, residual, p.activation, y);
    }
    if (!norm_after) return;
    for_rows(pool, chunk.count, [&](Range rows) {
      normalise_rows(y.from(rows.first), y.from(rows.first), rows.count, outputs, *p.norm, true);
    });
  });
}

}  // namespace
}  // namespace swin
