// Patch embedding and its norm, in floats. Each task takes one row of patches, or a piece of one.
#pragma once

#include "small_product.h"
#include "norm.h"
#include "schedule.h"

namespace swin {
namespace {

inline void embed(const EmbedProblem& p, Pool& pool) {
  const size_t down = p.height / p.patch, whole = p.breadth / p.patch, depth = p.channels * p.patch * p.patch;
  for_blocks(pool, whole, kTileRows, whole, p.images * down, [&](Range own, size_t strip) {
    const size_t across = own.count;
    const Matrix patches = scratch_matrix(Slot::kTask, across, depth);
    for (size_t line = 0; line < p.channels * p.patch; ++line) {
      const size_t plane = strip / down * p.channels + line / p.patch;
      const float* const pixels =
          p.image + (plane * p.height + strip % down * p.patch + line % p.patch) * p.breadth + own.first * p.patch;
      // With a constant length, copying a row of the usual patch is one instruction, not a call.
      const auto copy = [=, next_strip = p.patch * p.breadth](size_t patch) SWIN_INLINE {
        for (size_t column = 0; column < across; ++column) {
          __builtin_memcpy(patches[column] + line * patch, pixels + column * patch, patch * sizeof(float));
          __builtin_prefetch(pixels + column * patch + next_strip, 0, 2);
        }
      };
      p.patch == 4 ? copy(4) : copy(p.patch);
    }
    const Matrix tokens = scratch_matrix(Slot::kBranch, across, p.width);
    float* const y = p.y + (strip * whole + own.first) * p.width;
    for (size_t first = 0; first < p.width; first += kTileColumns) {
      const auto add_bias = [=, bias = p.bias, width = p.width](size_t row, size_t i, Floats v) {
        const size_t column = first + i;
        store(tokens[row] + column, v + load(bias + column, least(kLanes, width - column)));
        __builtin_prefetch(y + row * width + column, 1, 2);
      };
      multiply_small<InFloats>({patches.data, patches.stride, 1}, across, depth, p.weight + first,
                               round_up(p.width, kPanel), p.width - first, add_bias);
    }
    normalise_rows(tokens, {y, p.width}, across, p.width, p.norm, true);
  });
}

}  // namespace
}  // namespace swin
