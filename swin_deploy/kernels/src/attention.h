// The attention half of a block: gather, norm, quantise, QKV, attend, requantise, project, residual.
// Shift and padding are nothing but the gather's indices.
#pragma once

#include "head.h"
#include "output.h"

namespace swin {
namespace {

// One head's QKV product and attention for some windows. `first_window` is that of the input's row 0.
inline void run_head(const AttentionProblem& p, const QuantisedRows& input, size_t first_window, Range windows,
                     size_t head, Matrix context) {
  const size_t depth = p.x.width / p.heads, pairs = p.area * p.area;
  const Range rows{windows.first * p.area, windows.count * p.area};
  const size_t lead = 3 * depth * head % kPanel;  // columns of the previous head that share our first panel
  const Matrix qkv = scratch_matrix(Slot::kTask, rows.count, lead + 3 * depth);
  multiply(input, rows, p.qkv, {3 * depth * head - lead, lead + 3 * depth}, qkv);
  if (p.norm.after) {
    set_length(qkv.from(0, lead), rows.count, depth, p.logit_scale[head]);
    set_length(qkv.from(0, lead + depth), rows.count, depth, 1);
  }
  for (size_t i = 0; i < windows.count; ++i) {
    const Matrix own = qkv.from(i * p.area, lead);
    const auto kind = static_cast<size_t>(p.kinds[(first_window + windows.first + i) % p.windows]);
    attend({own, own.from(0, depth), own.from(0, 2 * depth), p.area, depth, p.position_bias + head * pairs,
            kind ? p.masks + kind * pairs : nullptr},
           context.from(rows.first + i * p.area, head * depth));
  }
}

void attention(const AttentionProblem& p, Pool& threads) {
  const size_t width = p.x.width, slots = p.windows * p.area;
  schedule(threads, p.x.images * p.windows, p.area, width, [&](Range windows, Pool& pool) {
    const size_t count = windows.count * p.area;
    const size_t first_image = windows.first / p.windows, first_slot = windows.first % p.windows * p.area;
    const auto place = [&](size_t row) {
      size_t image = first_image, slot = first_slot + row;
      for (; slot >= slots; slot -= slots) ++image;
      const auto token = static_cast<size_t>(p.gather[slot]);
      return token < p.x.tokens ? image * p.x.tokens + token : kNowhere;
    };
    const auto token = [&](size_t row, float*) {
      const size_t at = place(row);
      return at == kNowhere ? nullptr : p.x.data + at * width;
    };

    const QuantisedRows input = scratch_quantised(Slot::kInput, count, width);
    for_rows(pool, count, [&](Range rows) { quantise_input(token, width, p.norm, input, rows); });

    const Matrix context = scratch_matrix(Slot::kBranch, count, width);
    for_blocks(pool, windows.count, 1, most(chunk_rows(width) / p.area, 1), p.heads,
               [&](Range some, size_t head) { run_head(p, input, windows.first, some, head, context); });

    for_rows(pool, count, [&](Range rows) {
      for (size_t group = 0; group * kGroup < width; ++group) {
        const Range columns = piece(group, kGroup, width);
        quantise_rows(context.from(rows.first, columns.first), columns.count, kUnchanged, input, rows, group);
      }
    });
    write_output(pool, input, p.projection, p.norm, p.x.data, p.y, place);
  });
}

}  // namespace
}  // namespace swin
