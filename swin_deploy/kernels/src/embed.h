// Patch embedding and its norm, in floats, one row of patches a task.
#pragma once

#include "float_product.h"
#include "norm.h"

namespace swin {
namespace {

void embed(const EmbedProblem& p, Pool& pool) {
  const size_t down = p.height / p.patch, across = p.breadth / p.patch, depth = p.channels * p.patch * p.patch;
  pool.for_each(p.images * down, [&](size_t strip) {
    const Matrix patches = scratch_matrix(Slot::kTask, across, depth);
    for (size_t line = 0; line < p.channels * p.patch; ++line) {
      const size_t plane = strip / down * p.channels + line / p.patch;
      const float* const pixels = p.image + (plane * p.height + strip % down * p.patch + line % p.patch) * p.breadth;
      for (size_t column = 0; column < across; ++column) {
        float* const to = patches[column] + line * p.patch;
        // A constant length makes the usual patch one move instead of a call.
        p.patch == 4 ? __builtin_memcpy(to, pixels + column * 4, 4 * sizeof(float))
                     : __builtin_memcpy(to, pixels + column * p.patch, p.patch * sizeof(float));
      }
    }
    const Matrix tokens = scratch_matrix(Slot::kBranch, across, p.width);
    multiply_floats({patches.data, patches.stride, 1}, across, depth, p.weight, round_up(p.width, kPanel), p.width,
                    [tokens, bias = p.bias, width = p.width](size_t row, size_t column, Floats v) {
                      store(tokens[row] + column, v + load(bias + column, least(kLanes, width - column)));
                    });
    normalise_rows(tokens, {p.y + strip * across * p.width, p.width}, across, p.width, p.norm);
  });
}

}  // namespace
}  // namespace swin
