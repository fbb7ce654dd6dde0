// Any convolution, as a linear layer over each pixel's gathered neighbours.
//
// This reads every input once for each tap, so it suits few channels and small maps, and any other filter than 3x3.
#pragma once

#include "linear.h"
#include "moments.h"
#include "rescale.h"

namespace swin {
namespace {

// As `gather_neighbours`, where a pixel reads only its own place.
inline const float* own_pixel(const ConvolutionProblem& p, size_t pixel, float* to) {
  constexpr size_t kPixelsAhead = 32;
  const bool copies = p.joined.channels || p.x.factors;
  const size_t image = p.x.factors ? pixel / (p.depth.before * p.x.height * p.x.breadth) : 0;
  p.for_each_map(0, p.channels(), [&](const Map& x, size_t, size_t channels, size_t before) {
    const float* const from = x.data + pixel * channels;
    fetch(from + kPixelsAhead * channels, channels);
    if (copies) copy_pixel(x, image, from, to + before);
  });
  return copies ? to : p.x.data + pixel * p.x.channels;
}

inline const float* gather_neighbours(const ConvolutionProblem& p, size_t pixel, float* to) {
  const size_t area = p.y.height * p.y.breadth, width = p.channels();
  const size_t image = pixel / area, top = pixel % area / p.y.breadth * p.stride, left = pixel % p.y.breadth * p.stride;
  // With copies of these and of the map, the compiler need not read them again after every store.
  const size_t side = p.side, taps = p.depth.side, pad = p.pad;
  const bool is_joined = p.joined.channels;
  p.for_each_map(0, width, [&](const Map x, size_t, size_t channels, size_t before) {
    const float* slices[kLongestFilter];
    for (size_t tap = 0; tap < taps; ++tap) slices[tap] = p.depth.input_slice(x, image, tap);
    float* next = to + before;
    for (size_t down = 0; down < side; ++down) {
      for (size_t across = 0; across < side; ++across) {
        for (size_t tap = 0; tap < taps; ++tap, next += width) {
          const float* const from = x.pixel_of(slices[tap], top + down - pad, left + across - pad);
          if (from && x.factors) {
            rescale_pixel(x, image / p.depth.after, from, next);
            continue;
          }
          for_vectors(channels, [&](size_t i, size_t n) {
            store(next + i, from ? load(from + i, n) : splat(0), is_joined ? n : kLanes);
          });
        }
      }
    }
  });
  return to;
}

// As `gather_neighbours`, where a pixel is one vector at most and nothing is padded, as in a patch embedding.
inline const float* gather_thin_neighbours(const ConvolutionProblem& p, size_t pixel, float* to) {
  constexpr size_t kPixelsAhead = 8;
  const size_t area = p.y.height * p.y.breadth, channels = p.x.channels, side = p.side, taps = p.depth.side;
  const size_t pitch = p.x.breadth * channels, slice = p.x.height * pitch, ahead = kPixelsAhead * p.stride * channels;
  const float* line = p.x.pixel_of(p.depth.input_slice(p.x, pixel / area, 0), pixel % area / p.y.breadth * p.stride,
                                   pixel % p.y.breadth * p.stride);
  float* next = to;
  for (size_t down = 0; down < side; ++down, line += pitch) {
    for (size_t tap = 0; tap < taps; ++tap) __builtin_prefetch(line + tap * slice + ahead);
    for (size_t across = 0; across < side; ++across) {
      for (size_t tap = 0; tap < taps; ++tap, next += channels) {
        store(next, load_part(line + tap * slice + across * channels, channels));
      }
    }
  }
  return to;
}

// The two neighbours of a place along an axis. One outside the map has no share, and an index that is inside.
struct Between {
  size_t index[2] = {};
  float share[2];

  Between(float place, size_t length) {
    const float below = __builtin_floorf(place), last = static_cast<float>(length - 1);
    for (size_t side = 0; side < 2; ++side) {
      const float own = below + static_cast<float>(side);
      if (own >= 0 && own <= last) index[side] = static_cast<size_t>(own);
      // The comparisons are false for NaN, which therefore reaches the result.
      share[side] = own < 0 || own > last ? 0 : side ? place - below : 1 - (place - below);
    }
  }
};

// As `gather_neighbours`, for a deformable convolution: each tap is sampled bilinearly, and weighed.
inline const float* sample_neighbours(const ConvolutionProblem& p, size_t pixel, float* to) {
  const Deformation& d = *p.deformation;
  const size_t members = p.x.channels / d.groups, area = p.y.height * p.y.breadth, image = pixel / area;
  const auto top = static_cast<float>(pixel % area / p.y.breadth * d.stride_down);
  const auto left = static_cast<float>(pixel % p.y.breadth * d.stride_across);
  float* next = to;
  for (size_t tap = 0; tap < d.taps; ++tap) {
    for (size_t group = 0; group < d.groups; ++group, next += members) {
      const size_t own = (pixel * d.groups + group) * d.taps + tap;
      const Between down(top + d.places[2 * tap] + d.offsets[2 * own], p.x.height);
      const Between across(left + d.places[2 * tap + 1] + d.offsets[2 * own + 1], p.x.breadth);
      const float* corners[4];
      Floats shares[4];
      SWIN_EACH(c, 4) {
        corners[c] = p.x.at(image, down.index[c / 2], across.index[c % 2]) + group * members;
        shares[c] = splat(down.share[c / 2] * across.share[c % 2] * (d.shares ? d.shares[own] : 1));
      }
      for_vectors(members, [&](size_t i, size_t n) SWIN_INLINE {
        Floats sum = load(corners[0] + i, n) * shares[0];
        SWIN_EACH(c, 3) sum = fma(load(corners[c + 1] + i, n), shares[c + 1], sum);
        store(next + i, sum);
      });
    }
  }
  return to;
}

inline auto gathering_for(const ConvolutionProblem& p) {
  if (p.deformation) return sample_neighbours;
  if (p.is_pointwise()) return own_pixel;
  const bool is_plain = !p.joined.channels && !p.x.factors && !p.pad && !p.depth.pad;
  return is_plain && p.x.channels <= kLanes ? gather_thin_neighbours : gather_neighbours;
}

template <class Math>
void gathered_convolution(const ConvolutionProblem& p, Pool& threads) {
  const size_t area = p.y.height * p.y.breadth, inputs = p.layer.inputs, outputs = p.y.channels;
  const Norm none{nullptr, nullptr, 0, true};
  const bool streams = is_large(p.y, p.slices());
  const auto gather = gathering_for(p);
  const auto convolve = [&](Range chunk, Pool& pool, Tally tally) {
    const auto input = scratch_quantised<Math>(Slot::kInput, chunk.count, inputs);
    for_rows(pool, chunk.count, [&](Range rows) {
      const auto neighbours = [&](size_t row, float* spare) { return gather(p, chunk.first + row, spare); };
      quantise_input(neighbours, inputs, none, input, rows);
    });
    const size_t blocks = ceil_div(outputs, kOutputColumns);
    for_blocks(pool, chunk.count, kRowGrain, 2 * kLongestChunk, blocks, [&](Range rows, size_t block) {
      const Range columns = piece(block, kOutputColumns, outputs);
      const Matrix sums = scratch_matrix(Slot::kTask, rows.count, columns.count);
      multiply(input, rows, p.layer, columns, sums);
      for (size_t i = 0; tally && i < columns.count; i += kLanes)
        tally.add(columns.first + i, sums.from(0, i), rows.count);
      for (size_t r = 0; r < rows.count;) {
        const size_t pixel = chunk.first + rows.first + r, row = pixel % area / p.y.breadth, left = pixel % p.y.breadth;
        const size_t run = least(rows.count - r, p.y.breadth - left);
        write_run(p.y, pixel / area, row, {left, run}, columns, sums.from(r), streams);
        r += run;
      }
      if (streams) finish_streaming();
    });
  };
  schedule_tallied(threads, p.y, p.slices() * area, kShortestChunk, kLongestChunk, convolve);
}

}  // namespace
}  // namespace swin
