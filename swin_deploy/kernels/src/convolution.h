// Any convolution, as a linear layer over each pixel's gathered neighbours.
//
// This reads every input once for each tap, so it suits few channels and small maps, and any other filter than 3x3.
#pragma once

#include "linear.h"
#include "map_output.h"

namespace swin {
namespace {

inline const float* gather_neighbours(const ConvolutionProblem& p, size_t pixel, float* to) {
  const size_t channels = p.x.channels, area = p.y.height * p.y.breadth;
  const size_t image = pixel / area, top = pixel % area / p.y.breadth * p.stride, left = pixel % p.y.breadth * p.stride;
  float* next = to;
  for (size_t down = 0; down < p.side; ++down) {
    for (size_t across = 0; across < p.side; ++across, next += channels) {
      const size_t row = top + down - p.pad, column = left + across - p.pad;  // These wrap round in the padding.
      const float* const from = row < p.x.height && column < p.x.breadth ? p.x.at(image, row, column) : nullptr;
      for_vectors(channels, [&](size_t i, size_t n) { store(next + i, from ? load(from + i, n) : splat(0)); });
    }
  }
  return to;
}

template <class Math>
void gathered_convolution(const ConvolutionProblem& p, Pool& threads) {
  const size_t area = p.y.height * p.y.breadth, inputs = p.layer.inputs, outputs = p.y.channels;
  const Norm none{nullptr, nullptr, 0, true};
  schedule_rows(threads, p.x.images * area, kShortestChunk, kLongestChunk, [&](Range chunk, Pool& pool) {
    const auto input = scratch_quantised<Math>(Slot::kInput, chunk.count, inputs);
    for_rows(pool, chunk.count, [&](Range rows) {
      const auto neighbours = [&](size_t row, float* spare) { return gather_neighbours(p, chunk.first + row, spare); };
      quantise_input(neighbours, inputs, none, input, rows);
    });
    const size_t blocks = ceil_div(outputs, kOutputColumns);
    for_blocks(pool, chunk.count, kRowGrain, 2 * kLongestChunk, blocks, [&](Range rows, size_t block) {
      const Range columns = piece(block, kOutputColumns, outputs);
      const Matrix sums = scratch_matrix(Slot::kTask, rows.count, columns.count);
      multiply(input, rows, p.layer, columns, sums);
      for (size_t r = 0; r < rows.count;) {
        const size_t pixel = chunk.first + rows.first + r, row = pixel % area / p.y.breadth, left = pixel % p.y.breadth;
        const size_t run = least(rows.count - r, p.y.breadth - left);
        for (size_t i = 0; i < columns.count; i += kLanes) {
          const ChannelWriter write(p.y, pixel / area, columns.first + i);
          for (size_t step = 0; step < run; ++step) write(row, left + step, load(sums[r + step] + i));
        }
        r += run;
      }
    });
  });
}

}  // namespace
}  // namespace swin
