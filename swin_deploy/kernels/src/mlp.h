// The MLP half of a block: norm, quantise, fc1, GELU, requantise, fc2, residual.
#pragma once

#include "functions.h"
#include "output.h"

namespace swin {
namespace {

void mlp(const MlpProblem& p, Pool& threads) {
  const size_t width = p.x.width, hidden = p.expand.outputs;
  schedule(threads, p.x.images * p.x.tokens, 1, width, [&](Range tokens, Pool& pool) {
    const QuantisedRows input = scratch_quantised(Slot::kInput, tokens.count, width);
    for_rows(pool, tokens.count, [&](Range rows) {
      const auto token = [&](size_t row, float*) { return p.x.data + (tokens.first + row) * width; };
      quantise_input(token, width, p.norm, input, rows);
    });

    // A task makes one whole group of fc2's inputs, so the hidden layer leaves its core only as bytes.
    const QuantisedRows activated = scratch_quantised(Slot::kHidden, tokens.count, hidden);
    for_blocks(pool, tokens.count, kTileRows, chunk_rows(width), ceil_div(hidden, kGroup),
               [&](Range rows, size_t group) {
                 const Range columns = piece(group, kGroup, hidden);
                 const Matrix expanded = scratch_matrix(Slot::kTask, rows.count, columns.count);
                 multiply(input, rows, p.expand, columns, expanded);
                 const auto activate = [](size_t) { return [](size_t, size_t, Strip& v) SWIN_INLINE { gelu(v); }; };
                 quantise_rows(expanded, columns.count, activate, activated, rows, group);
               });

    write_output(pool, activated, p.contract, p.norm, p.x.data, p.y, [&](size_t row) { return tokens.first + row; });
  });
}

}  // namespace
}  // namespace swin
