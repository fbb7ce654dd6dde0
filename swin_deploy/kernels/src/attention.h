// The attention half of a block: gather, norm, quantise, QKV, attend, requantise, project, residual.
// The gather's indices carry out the shift and the padding.
#pragma once

#include "head.h"
#include "output.h"

namespace swin {
namespace {

constexpr size_t kSmallestRoundedArea = 64;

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

// The tokens of as many windows again, as far as the image goes.
inline Lookahead tokens_after(const AttentionProblem& p, Range windows) {
  const size_t image = windows.end() / p.windows, first = windows.end() % p.windows;
  if (image == p.x.images) return {};
  return {p.x.data + image * p.x.tokens * p.x.width, p.x.width, least(windows.count, p.windows - first) * p.area,
          p.gather + first * p.area};
}

// The attention of a run of windows, from their quantised input to their `context`, which has a row for every slot.
template <class Math>
struct WindowRun {
  const AttentionProblem& p;
  const QuantisedRows<Math>& input;
  const Places& places;
  size_t windows;
  Matrix context;
  Lookahead* next;
  size_t depth = p.x.width / p.heads;

  // A task takes some heads of some windows from their QKV product to the end, while those are in cache.
  void by_heads(Pool& pool) const {
    // A product is whole panels wide. Heads that would share a panel stay together, if a thread has them all.
    size_t together = 1;
    while (pool.width() == 1 && together < p.heads && together * 3 * depth % kPanel) ++together;
    const size_t longest = most(chunk_rows(p.x.width) / p.area, 1);
    for_blocks(pool, windows, 1, longest, ceil_div(p.heads, together), [&](Range some, size_t i) {
      const Range heads = piece(i, together, p.heads);
      const size_t first = 3 * depth * heads.first / kPanel * kPanel;
      const Range columns{first, 3 * depth * heads.end() - first};
      const Matrix qkv = scratch_matrix(Slot::kTask, some.count * p.area, columns.count);
      fill_padding(some, columns, qkv);
      project({places.starts[some.first], places.starts[some.end()] - places.starts[some.first]}, columns, qkv, some);
      for (size_t window = 0; window < some.count; ++window) {
        for (size_t head = heads.first; head < heads.end(); ++head) {
          const Matrix own = qkv.from(window * p.area, 3 * depth * head - first);
          if (p.norm.after) set_lengths(own, head);
          attend_part(own, some.first + window, head, 0, 1);
        }
      }
    });
  }

  // For more threads than heads. The product is a phase of its own, and then a task is some of one head's queries.
  void by_queries(Pool& pool) const {
    const size_t outputs = 3 * p.x.width, heads = windows * p.heads;
    const Matrix qkv = scratch_matrix(Slot::kHidden, windows * p.area, outputs);
    for_products(pool, input.rows, chunk_rows(p.x.width), outputs, [&](Range rows, Range columns) {
      if (!rows.first) fill_padding({0, windows}, columns, qkv.from(0, columns.first));
      project(rows, columns, qkv.from(0, columns.first), {0, windows});
    });
    const auto head_at = [&](size_t i) { return qkv.from(i / p.heads * p.area, 3 * depth * (i % p.heads)); };
    if (p.norm.after) pool.for_each(heads, [&](size_t i) { set_lengths(head_at(i), i % p.heads); });
    const size_t parts = parts_of_heads(pool, heads, p.area);
    pool.for_each(heads * parts, [&](size_t task) {
      const size_t i = task / parts;
      attend_part(head_at(i), i / p.heads, i % p.heads, task % parts, parts);
    });
  }

 private:
  // In these two, `qkv` starts at the first of `some` windows, and at the first of the columns.
  void project(Range rows, Range columns, Matrix qkv, Range some) const {
    if (!rows.count) return;
    Target* const targets = scratch_targets(rows.count);
    for (size_t r = 0; r < rows.count; ++r)
      targets[r] = {qkv[places.slots[rows.first + r] - some.first * p.area], nullptr};
    multiply(input, rows, p.qkv, columns, targets, next);
  }

  void fill_padding(Range some, Range columns, Matrix qkv) const {
    size_t real = places.starts[some.first];
    const size_t end = places.starts[some.end()], rows = some.count * p.area;
    for (size_t r = 0; r < rows && end - real < rows - r; ++r) {
      if (real < end && places.slots[real] == some.first * p.area + r) {
        ++real;
      } else {
        for (size_t i = 0; i < columns.count; i += kLanes) store(qkv[r] + i, load(p.qkv.bias + columns.first + i));
      }
    }
  }

  // In these two, `qkv` starts at one head of one window.
  void set_lengths(Matrix qkv, size_t head) const {
    set_length(qkv, p.area, depth, p.logit_scale[head]);
    set_length(qkv.from(0, depth), p.area, depth, 1);
  }

  void attend_part(Matrix qkv, size_t window, size_t head, size_t part, size_t parts) const {
    const Matrix out = context.from(window * p.area, head * depth);
    const auto kind = static_cast<size_t>(p.kinds[(places.first_window + window) % p.windows]);
    // Mixing in bytes would save a small window too little to pay for its rounding. And V2 has no norm before its
    // values, so they may differ too much in size to share a scale as bytes.
    const bool keeps_bits = p.area < kSmallestRoundedArea || p.norm.after;
    const auto attend_in = keeps_bits ? attend_window<typename Math::InScores> : attend_window<Math>;
    attend_in({qkv, qkv.from(0, depth), qkv.from(0, 2 * depth), out, head, depth, part, parts}, p.bias, p.masks, kind);
  }
};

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
    Lookahead next = tokens_after(p, windows);
    const WindowRun<Math> run{p, input, places, windows.count, context, next.if_any()};
    if (are_enough_tasks(pool, windows.count * p.heads)) {
      run.by_heads(pool);
    } else {
      run.by_queries(pool);
    }

    const auto attended = [&](size_t row) { return context[places.slots[row]]; };
    for_rows(pool, places.count, [&](Range rows) { quantise_rows(attended, {0, width}, kUnchanged, input, rows); });
    write_output(pool, input, p.projection, p.norm, p.residual, p.y, [&](size_t row) { return places.tokens[row]; });
  });
}

}  // namespace
}  // namespace swin
