// The MLP half of a block: norm, quantise, fc1, GELU, requantise, fc2, residual.
#pragma once

#include "functions.h"
#include "output.h"

namespace swin {
namespace {

template <class Math>
void mlp(const MlpProblem& p, Pool& threads) {
  const size_t width = p.x.width, hidden = p.expand.outputs;
  schedule(threads, p.x.images * p.x.tokens, 1, width, [&](Range tokens, Pool& pool) {
    const auto input = scratch_quantised<Math>(Slot::kInput, tokens.count, width);
    for_rows(pool, tokens.count, [&](Range rows) {
      const auto token = [&](size_t row, float*) { return p.x.data + (tokens.first + row) * width; };
      quantise_input(token, width, p.norm, input, rows);
    });

    Lookahead next = rows_after(p.x.data, width, tokens, p.x.images * p.x.tokens);
    // A task makes whole groups of fc2's inputs, so the hidden layer leaves its core already quantised.
    const auto activated = scratch_quantised<Math>(Slot::kHidden, tokens.count, hidden);
    for_blocks(
        pool, tokens.count, kTileRows, chunk_rows(width), ceil_div(hidden, kGroup), [&](Range rows, size_t group) {
          const Range columns = piece(group, kGroup, hidden);
          const Matrix expanded = scratch_matrix(Slot::kTask, rows.count, columns.count);
          multiply(input, rows, p.expand, columns, expanded, next.if_any());
          const auto activate = [](size_t) { return [](size_t, size_t, Strip& v) SWIN_INLINE { gelu<Math>(v); }; };
          quantise_rows([&](size_t row) { return expanded[row - rows.first]; }, columns, activate, activated, rows);
        });

    write_output(pool, activated, p.contract, p.norm, p.x.data, p.y, [&](size_t row) { return tokens.first + row; });
  });
}

}  // namespace
}  // namespace swin
