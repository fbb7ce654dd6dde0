// The attention half of a block: gather, norm, quantise, QKV, attend, requantise, project, residual.
// The gather's indices carry out the shift and the padding.
#pragma once

#include "head.h"
#include "output.h"

namespace swin {
namespace {

// The real tokens of a run of windows. Padding is zero after the norm, so only attention itself needs to see it.
struct Places {
  size_t first_window, count = 0;
  size_t* tokens;  // for each real row, its token in the residual stream
  size_t* slots;   // for each real row, its place among all the rows of the windows
  size_t* starts;  // for each window, its first real row; then the number of real rows

  Places(const AttentionProblem& p, Range windows) : first_window(windows.first) {
    const size_t rows = windows.count * p.area;
    tokens = static_cast<size_t*>(scratch(Slot::kPlaces, (2 * rows + windows.count + 1) * sizeof(size_t)));
    slots = tokens + rows, starts = slots + rows;
    for (size_t i = 0; i < windows.count; ++i) {
      const size_t image = (windows.first + i) / p.windows, area = p.area, real = p.x.tokens;
      const int32_t* const gather = p.gather + (windows.first + i) % p.windows * area;
      size_t row = starts[i] = count;
      for (size_t slot = 0; slot < area; ++slot) {
        const auto token = static_cast<size_t>(gather[slot]);
        tokens[row] = image * real + token, slots[row] = i * area + slot;
        row += token < real;
      }
      count = row;
    }
    starts[windows.count] = count;
  }
};

// One head's QKV product and attention for some of the windows.
template <class Math>
inline void run_head(const AttentionProblem& p, const QuantisedRows<Math>& input, const Places& places, Range windows,
                     size_t head, Matrix context) {
  const size_t depth = p.x.width / p.heads, pairs = p.area * p.area;
  const Range rows{windows.first * p.area, windows.count * p.area};
  const Range real{places.starts[windows.first], places.starts[windows.end()] - places.starts[windows.first]};
  if (!real.count) return;
  const size_t lead = 3 * depth * head % kPanel;  // columns of the previous head that share our first panel
  const Range columns{3 * depth * head - lead, lead + 3 * depth};
  const Matrix qkv = scratch_matrix(Slot::kTask, rows.count, columns.count);
  Target* const targets = scratch_targets(real.count);
  for (size_t r = 0, next = 0; r < rows.count; ++r) {
    if (next < real.count && places.slots[real.first + next] == rows.first + r) {
      targets[next++] = {qkv[r], nullptr};
    } else {
      for (size_t i = 0; i < columns.count; i += kLanes) store(qkv[r] + i, load(p.qkv.bias + columns.first + i));
    }
  }
  multiply(input, real, p.qkv, columns, targets);
  if (p.norm.after) {
    set_length(qkv.from(0, lead), rows.count, depth, p.logit_scale[head]);
    set_length(qkv.from(0, lead + depth), rows.count, depth, 1);
  }
  for (size_t i = 0; i < windows.count; ++i) {
    const Matrix own = qkv.from(i * p.area, lead);
    const auto kind = static_cast<size_t>(p.kinds[(places.first_window + windows.first + i) % p.windows]);
    attend<typename Math::InHead>({own, own.from(0, depth), own.from(0, 2 * depth), p.area, depth,
                                   p.position_bias + head * pairs, kind ? p.masks + kind * pairs : nullptr},
                                  context.from(rows.first + i * p.area, head * depth));
  }
}

template <class Math>
void attention(const AttentionProblem& p, Pool& threads) {
  const size_t width = p.x.width;
  schedule(threads, p.x.images * p.windows, p.area, width, [&](Range windows, Pool& pool) {
    const Places places(p, windows);
    if (!places.count) return;
    const auto input = scratch_quantised<Math>(Slot::kInput, places.count, width);
    const auto token = [&](size_t row, float*) { return p.x.data + places.tokens[row] * width; };
    for_rows(pool, places.count, [&](Range rows) { quantise_input(token, width, p.norm, input, rows); });

    const Matrix context = scratch_matrix(Slot::kBranch, windows.count * p.area, width);
    for_blocks(pool, windows.count, 1, most(chunk_rows(width) / p.area, 1), p.heads,
               [&](Range some, size_t head) { run_head(p, input, places, some, head, context); });

    const auto attended = [&](size_t row) { return context[places.slots[row]]; };
    for_rows(pool, places.count, [&](Range rows) { quantise_rows(attended, {0, width}, kUnchanged, input, rows); });
    write_output(pool, input, p.projection, p.norm, p.residual, p.y, [&](size_t row) { return places.tokens[row]; });
  });
}

}  // namespace
}  // namespace swin
