// Attention of windows whose keys are other tokens than their queries, as when they reach into the next windows.
#pragma once

#include "head.h"

namespace swin {
namespace {

template <class Math>
void gathered_attention(const GatheredAttentionProblem& p, Pool& pool) {
  const size_t depth = p.width / p.heads, queries = p.bias.queries, keys = p.bias.keys, windows = p.tokens / queries;
  const size_t parts = parts_of_heads(pool, p.heads * windows, queries);
  // One head's windows follow each other, so that its bias stays in cache.
  pool.for_each(p.heads * windows * parts, [&](size_t task) {
    const size_t head = task / parts / windows, window = task / parts % windows;
    const Matrix query = scratch_matrix(Slot::kTask, queries + 2 * keys, depth);
    const Matrix key = query.from(queries), value = key.from(keys);
    const auto copy = [=, &p](const int32_t* tokens, size_t count, size_t third, float factor, Matrix to) {
      const float* const start = p.qkv + third * p.width + head * depth;
      const size_t padding = p.tokens, stride = 3 * p.width;
      for (size_t i = 0; i < count; ++i) {
        const auto token = static_cast<size_t>(tokens[i]);
        for_vectors(depth, [=](size_t channel, size_t n) SWIN_INLINE {
          store(to[i] + channel,
                token == padding ? splat(0) : load(start + token * stride + channel, n) * splat(factor));
        });
      }
    };
    copy(p.queries + window * queries, queries, 0, p.scale, query);
    copy(p.keys + window * keys, keys, 1, 1, key);
    copy(p.keys + window * keys, keys, 2, 1, value);

    auto* const slots = static_cast<size_t*>(scratch(Slot::kPlaces, queries * sizeof(size_t)));
    for (size_t i = 0; i < queries; ++i) slots[i] = static_cast<size_t>(p.queries[window * queries + i]);
    Region region = p.bias;
    region.slots = slots;
    attend<Math>({query, key, value, {p.y + head * depth, p.width}, head, depth, task % parts, parts}, region, nullptr);
  });
}

}  // namespace
}  // namespace swin
