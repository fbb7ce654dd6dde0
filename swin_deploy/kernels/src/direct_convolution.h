// A convolution of a few channels, such as an image's, computed directly and in floats.
//
// For a run of one row of the result, the inputs that it reaches are laid out column by column. A pixel's inputs are
// then one stretch of that, and the next pixel's overlap them, so nothing is gathered for each pixel.
#pragma once

#include "moments.h"
#include "pack.h"
#include "schedule.h"
#include "small_product.h"

namespace swin {
namespace {

// The filter is [column][row][slice][channel][padded outputs].
inline size_t direct_filter_bytes(FilterShape shape) {
  return shape.side * shape.side * shape.slices * shape.channels * round_up(shape.outputs, kPanel) * sizeof(float);
}

inline void prepare_direct_filter(const Stored& stored, FilterShape shape, void* filter, Pool&) {
  const size_t padded = round_up(shape.outputs, kPanel), members = shape.slices * shape.channels;
  for (size_t input = 0; input < stored.inputs; ++input) {
    const size_t row = input / members / shape.side, column = input / members % shape.side;
    float* const to = static_cast<float*>(filter) + ((column * shape.side + row) * members + input % members) * padded;
    for (size_t i = 0; i < padded; i += kLanes) store(to + i, stored_weights(stored, input, i));
  }
}

// `to` has a row for each of these columns of the padded map.
inline void lay_out_columns(const ConvolutionProblem& p, size_t image, size_t row, Range columns, Matrix to) {
  size_t next = 0;
  for (size_t down = 0; down < p.side; ++down) {
    for (size_t tap = 0; tap < p.depth.side; ++tap) {
      p.for_each_map(0, p.channels(), [&](const Map& x, size_t, size_t channels, size_t) {
        const float* const line = x.pixel_of(p.depth.input_slice(x, image, tap), row * p.stride + down - p.pad, 0);
        const size_t breadth = line ? x.breadth : 0, first = columns.first - p.pad;
        for (size_t channel = 0; channel < channels; ++channel, ++next) {
          for (size_t i = 0; i < columns.count; ++i) {
            to[i][next] = first + i < breadth ? line[(first + i) * channels + channel] : 0;
          }
          if (!x.factors) continue;
          const float* const factors = x.factors_of(image / p.depth.after) + channel;
          for (size_t i = 0; i < columns.count; ++i) {
            const float value = (to[i][next] - factors[0]) * factors[channels] + factors[2 * channels];
            if (first + i < breadth) to[i][next] = value < 0 ? value * x.slope : value;
          }
        }
      });
    }
  }
}

constexpr size_t kLongestRun = 20 * kTileRows;

// A run's inputs, with a row for each pixel, up to a whole tile of them.
inline Strided inputs_of_run(const ConvolutionProblem& p, size_t image, size_t row, Range run) {
  if (p.is_pointwise() && !p.joined.channels && !p.x.factors && run.count % kTileRows == 0) {
    return {p.x.at(image, row, run.first), p.x.channels, 1};
  }
  const size_t width = p.side * p.depth.side * p.channels();
  const Range columns{run.first * p.stride, (round_up(run.count, kTileRows) - 1) * p.stride + p.side};
  auto* const inputs = static_cast<float*>(scratch(Slot::kTask, columns.count * width * sizeof(float)));
  lay_out_columns(p, image, row, columns, {inputs, width});
  return {inputs, p.stride * width, 1};
}

template <size_t Vectors>
inline void convolve_run(const ConvolutionProblem& p, Strided inputs, size_t image, size_t row, Range run,
                         size_t channel, Tally tally) {
  constexpr size_t kPixelsAhead = 4 * kTileRows;
  const float* const weights = static_cast<const float*>(p.filter) + channel;
  const float* const bias = p.layer.bias + channel;
  const size_t padded = round_up(p.y.channels, kPanel);
  ChannelWriter writers[Vectors];
  SWIN_EACH(v, Vectors) writers[v] = {p.y, image, channel + v * kLanes, is_large(p.y, p.slices())};
  alignas(64) float sums[kLongestRun][Vectors * kLanes];
  for (size_t first = 0; first < run.count; first += kTileRows, inputs.data += kTileRows * inputs.row_step) {
    if (p.is_pointwise()) fetch(inputs.data + kPixelsAhead * inputs.row_step, kTileRows * inputs.row_step);
    small_tile<InFloats, kTileRows, Vectors>(inputs, weights, padded, p.layer.inputs,
                                             [&](size_t r, size_t c, Floats v)
                                                 SWIN_INLINE { store(sums[first + r] + c, v + load(bias + c)); });
    for (size_t pixel = first; pixel < least(first + kTileRows, run.count); ++pixel) {
      SWIN_EACH(v, Vectors) {
        writers[v].prefetch(row, run.first + pixel + kPixelsAhead);
        writers[v](row, run.first + pixel, load(sums[pixel] + v * kLanes));
      }
    }
  }
  for (size_t i = 0; tally && i < Vectors * kLanes; i += kLanes) {
    tally.add(channel + i, {sums[0] + i, Vectors * kLanes}, run.count);
  }
}

inline void direct_convolution(const ConvolutionProblem& p, Pool& pool) {
  constexpr size_t kCellRuns = 4;
  const size_t runs = ceil_div(p.y.breadth, kLongestRun), total = p.slices() * p.y.height * runs;
  const Tallies tallies(p.y.moments, p.y.channels, ceil_div(total, kCellRuns));
  for_blocks(pool, total, kCellRuns, 64, 1, [&](Range some, size_t) {
    for (size_t i = some.first; i < some.end(); ++i) {
      const size_t image = i / runs / p.y.height, row = i / runs % p.y.height;
      const Range run = piece(i % runs, kLongestRun, p.y.breadth);
      const Strided inputs = inputs_of_run(p, image, row, run);
      for (size_t channel = 0; channel < p.y.channels; channel += kTileColumns) {
        with_constant<kTileVectors>(ceil_div(p.y.channels - channel, kLanes), [&](auto vectors) {
          convolve_run<vectors.value>(p, inputs, image, row, run, channel, tallies[i / kCellRuns]);
        });
      }
    }
    finish_streaming();
  });
  tallies.finish(pool);
}

}  // namespace
}  // namespace swin
