// Patch merging: gather four neighbours, norm, quantise, reduce.
#pragma once

#include "output.h"

namespace swin {
namespace {

template <class Math>
void merge(const MergeProblem& p, Pool& threads) {
  const size_t width = p.x.width;
  schedule(threads, p.x.images * p.merged, 1, 2 * width, [&](Range tokens, Pool& pool) {
    const auto joined = [&](size_t row, float* spare) {
      const size_t image = (tokens.first + row) / p.merged, place = (tokens.first + row) % p.merged;
      for (size_t corner = 0; corner < 4; ++corner) {
        const auto token = static_cast<size_t>(p.gather[4 * place + corner]);
        const float* const from = token < p.x.tokens ? p.x.data + (image * p.x.tokens + token) * width : nullptr;
        for_vectors(width, [&](size_t i, size_t n) {
          store(spare + corner * width + i, from ? load(from + i, n) : splat(0), n);
        });
      }
      return spare;
    };
    const auto input = scratch_quantised<Math>(Slot::kInput, tokens.count, 4 * width);
    for_rows(pool, tokens.count, [&](Range rows) { quantise_input(joined, 4 * width, p.norm, input, rows); });
    write_output(pool, input, p.reduction, p.norm, nullptr, p.y, [&](size_t row) { return tokens.first + row; });
  });
}

}  // namespace
}  // namespace swin
