// A 3x3 convolution by Winograd's F(4x4, 3x3), which needs a quarter of the multiplies.
//
// A tile of 6x6 inputs is transformed to 36 values for each channel. Each of those 36 places has a linear layer of its
// own, and their results transform back to 4x4 outputs. The points are 0, 2/3, -2/3, 3/2, -3/2 and infinity, which keep
// the transformed values alike in size. The transforms are in floats, and rounding comes after them.
#pragma once

#include "map_output.h"
#include "output.h"
#include "pack.h"

namespace swin {
namespace {

constexpr size_t kTileSide = 4, kReach = 6, kPlaces = kReach * kReach;
// A tile touches several rows of a map at once, more than the hardware follows, so it fetches for a later tile.
constexpr size_t kColumnsAhead = 2 * kTileSide;
constexpr float kNear = 2.0f / 3, kFar = 1.5f;

// Each point's weights for a filter's three taps.
constexpr float kNearShare = 1 / (2 * kNear * kNear * (kNear * kNear - kFar * kFar));
constexpr float kFarShare = 1 / (2 * kFar * kFar * (kFar * kFar - kNear * kNear));
constexpr float kFilterTransform[kReach][3] = {
    {1, 0, 0},
    {kNearShare, kNearShare * kNear, kNearShare * kNear * kNear},
    {kNearShare, -kNearShare * kNear, kNearShare * kNear * kNear},
    {kFarShare, kFarShare * kFar, kFarShare * kFar * kFar},
    {kFarShare, -kFarShare * kFar, kFarShare * kFar * kFar},
    {0, 0, 1},
};

SWIN_INLINE inline void transform_inputs(const Floats (&d)[kReach], Floats (&v)[kReach]) {
  const Floats both = splat(-kNear * kNear - kFar * kFar);
  const Floats near_even = fma(d[2], splat(-kFar * kFar), d[4]), near_odd = fma(d[1], splat(-kFar * kFar), d[3]);
  const Floats far_even = fma(d[2], splat(-kNear * kNear), d[4]), far_odd = fma(d[1], splat(-kNear * kNear), d[3]);
  v[0] = fma(d[2], both, d[0] + d[4]);
  v[1] = fma(near_odd, splat(kNear), near_even);
  v[2] = fma(near_odd, splat(-kNear), near_even);
  v[3] = fma(far_odd, splat(kFar), far_even);
  v[4] = fma(far_odd, splat(-kFar), far_even);
  v[5] = fma(d[3], both, d[1] + d[5]);
}

SWIN_INLINE inline void transform_back(const Floats (&m)[kReach], Floats (&y)[kTileSide]) {
  const Floats near_sum = m[1] + m[2], near_gap = m[1] - m[2], far_sum = m[3] + m[4], far_gap = m[3] - m[4];
  y[0] = m[0] + near_sum + far_sum;
  y[1] = fma(near_gap, splat(kNear), far_gap * splat(kFar));
  y[2] = fma(near_sum, splat(kNear * kNear), far_sum * splat(kFar * kFar));
  y[3] = fma(near_gap, splat(kNear * kNear * kNear), fma(far_gap, splat(kFar * kFar * kFar), m[5]));
}

// The transformed filter: a row of zeros for a bias, then for each place its scales and its weights.
template <class Math>
struct WinogradFilter {
  size_t channels, outputs;
  size_t padded = round_up(outputs, kPanel), steps = steps_for<Math>(channels);
  size_t vector_bytes = padded * sizeof(float), place_bytes = vector_bytes * (1 + steps);

  Linear at(const void* filter, size_t place) const {
    const int8_t* const start = static_cast<const int8_t*>(filter) + vector_bytes + place * place_bytes;
    const auto* const zeros = static_cast<const float*>(filter);
    return {channels, outputs, steps, start + vector_bytes, reinterpret_cast<const float*>(start), zeros, nullptr};
  }
};

template <class Math>
size_t winograd_bytes(size_t channels, size_t outputs) {
  const WinogradFilter<Math> layout{channels, outputs};
  return layout.vector_bytes + kPlaces * layout.place_bytes;
}

template <class Math>
void prepare_winograd(const Stored& stored, void* filter, Pool& pool) {
  const WinogradFilter<Math> layout{stored.inputs / 9, stored.outputs};
  pool.for_each(layout.padded / kPanel, [&](size_t panel) {
    auto* const taps = static_cast<float*>(scratch(Slot::kTask, stored.inputs * kPanel * sizeof(float)));
    for (size_t i = 0; i < stored.inputs * kPanel; i += kLanes) {
      store(taps + i, stored_weights(stored, i / kPanel, panel * kPanel + i % kPanel));
    }
    for (size_t place = 0; place < kPlaces; ++place) {
      const auto transformed = [&](size_t channel, size_t lane) {
        Floats sum = splat(0);
        SWIN_EACH(tap, 9) {
          const float share = kFilterTransform[place / kReach][tap / 3] * kFilterTransform[place % kReach][tap % 3];
          sum = fma(load(taps + (tap * layout.channels + channel) * kPanel + lane), splat(share), sum);
        }
        return sum;
      };
      const Linear layer = layout.at(filter, place);
      pack_panel<Math>(layout.channels, transformed,
                       const_cast<int8_t*>(layer.weight) + panel * layer.steps * kPanelBytes,
                       const_cast<float*>(layer.scale) + panel * kPanel);
    }
  });
}

// The top left output of a tile.
struct Corner {
  size_t image, row, column;

  Corner(const Map& x, size_t tile) {
    const size_t across = ceil_div(x.breadth, kTileSide), down = ceil_div(x.height, kTileSide);
    image = tile / (across * down);
    row = tile / across % down * kTileSide;
    column = tile % across * kTileSide;
  }
};

// Writes the 36 rows of one tile, for some channels of one slice. With `may_overrun` it writes whole vectors.
inline void transform_slice(const ConvolutionProblem& p, Corner corner, size_t tap, Range channels, Matrix to,
                            bool may_overrun) {
  alignas(64) static constexpr float kPadding[kGroup] = {};
  const float* const slice = p.depth.input_slice(p.x, corner.image, tap);
  const float* pixels[kReach][kReach];
  for (size_t down = 0; down < kReach; ++down) {
    for (size_t across = 0; across < kReach; ++across) {
      const float* const pixel = p.x.pixel_of(slice, corner.row + down - 1, corner.column + across - 1);
      pixels[down][across] = pixel ? pixel + channels.first : kPadding;
    }
  }
  for_vectors(channels.count, [&](size_t i, size_t n) SWIN_INLINE {
    Floats d[kReach], v[kReach], half_done[kReach][kReach];
    for (size_t across = 0; across < kReach; ++across) {
      SWIN_EACH(down, kReach) {
        d[down] = load(pixels[down][across] + i, n);
        // Tiles overlap, so the next one fetches for the last two columns.
        if (across < kTileSide) __builtin_prefetch(pixels[down][across] + i + kColumnsAhead * p.x.channels, 0, 2);
      }
      transform_inputs(d, v);
      SWIN_EACH(down, kReach) half_done[down][across] = v[down];
    }
    for (size_t down = 0; down < kReach; ++down) {
      transform_inputs(half_done[down], v);
      SWIN_EACH(across, kReach) store(to[down * kReach + across] + i, v[across], may_overrun ? kLanes : n);
    }
  });
}

// In a volume, the channels of the slices that the filter spans follow each other, as if they were those of one map.
inline void transform_tile(const ConvolutionProblem& p, Corner corner, Range channels, Matrix to) {
  for (size_t done = 0; done < channels.count;) {
    const size_t tap = (channels.first + done) / p.x.channels, first = (channels.first + done) % p.x.channels;
    const Range own{first, least(p.x.channels - first, channels.count - done)};
    transform_slice(p, corner, tap, own, to.from(0, done), done % kLanes == 0);
    done += own.count;
  }
}

// `input` has `pitch` rows for each place, and this tile's is number `index` among them.
template <class Math>
inline void quantise_tile(const ConvolutionProblem& p, Corner corner, const QuantisedRows<Math>& input, size_t pitch,
                          size_t index) {
  const size_t width = p.depth.side * p.x.channels;
  for (size_t group = 0; group * kGroup < width; ++group) {
    const Range channels = piece(group, kGroup, width);
    if constexpr (is<Math, InFloats>) {
      const Matrix rows{reinterpret_cast<float*>(input.at(index, group)), pitch * input.stride / sizeof(float)};
      transform_tile(p, corner, channels, rows);
    } else {
      const Matrix staged = scratch_matrix(Slot::kTask, kPlaces, channels.count);
      transform_tile(p, corner, channels, staged);
      float scales[kPlaces];
      const QuantisedRows<Math> own{input.at(index, group), scales, nullptr, pitch * input.stride, kPlaces};
      quantise_rows([&](size_t place) { return staged[place]; }, {0, channels.count}, kUnchanged, own, {0, kPlaces});
      for (size_t place = 0; place < kPlaces; ++place) {
        input.scales[group * input.rows + place * pitch + index] = scales[place];
      }
    }
  }
}

// `sums` has a row for each place.
inline void write_tile(const ConvolutionProblem& p, Corner corner, Range columns, Matrix sums) {
  const size_t rows = least(kTileSide, p.y.height - corner.row),
               breadth = least(kTileSide, p.y.breadth - corner.column);
  for (size_t i = 0; i < columns.count; i += kLanes) {
    Floats m[kReach], y[kTileSide], half_done[kTileSide][kReach];
    for (size_t across = 0; across < kReach; ++across) {
      SWIN_EACH(down, kReach) m[down] = load(sums[down * kReach + across] + i);
      transform_back(m, y);
      SWIN_EACH(down, kTileSide) half_done[down][across] = y[down];
    }
    const ChannelWriter write(p.y, corner.image, columns.first + i);
    const Floats bias = load(p.layer.bias + columns.first + i);
    for (size_t down = 0; down < rows; ++down) {
      transform_back(half_done[down], y);
      SWIN_EACH(across, kTileSide) {
        write.prefetch(corner.row + down, corner.column + across + kColumnsAhead);
        if (across < breadth) write(corner.row + down, corner.column + across, y[across] + bias);
      }
    }
  }
}

template <class Math>
void winograd(const ConvolutionProblem& p, Pool& threads) {
  constexpr size_t kCachedFilterBytes = size_t{1} << 19, kColumns = kOutputColumns;
  const WinogradFilter<Math> layout{p.depth.side * p.x.channels, p.y.channels};
  const size_t tiles = p.slices() * ceil_div(p.x.height, kTileSide) * ceil_div(p.x.breadth, kTileSide);
  // A filter that does not stay in the cache is fetched again for every block of tiles, so those are then larger.
  const size_t block = round_up(kPlaces * layout.place_bytes > kCachedFilterBytes ? 56 : 28, kRowGrain);
  schedule_rows(threads, tiles, block / 2, block, [&](Range chunk, Pool& pool) {
    const size_t pitch = chunk.count | 1;  // An odd number keeps a tile's 36 rows in different cache sets.
    const auto input = scratch_quantised<Math>(Slot::kInput, kPlaces * pitch, layout.channels);
    for_blocks(pool, chunk.count, 1, chunk.count, 1, [&](Range some, size_t) {
      for (size_t i = some.first; i < some.end(); ++i) quantise_tile(p, {p.x, chunk.first + i}, input, pitch, i);
    });
    for_blocks(pool, chunk.count, block, block, ceil_div(p.y.channels, kColumns), [&](Range some, size_t index) {
      const Range columns = piece(index, kColumns, p.y.channels);
      const size_t own_pitch = some.count | 1;
      const Matrix sums = scratch_matrix(Slot::kTask, kPlaces * own_pitch, columns.count);
      for (size_t place = 0; place < kPlaces; ++place) {
        const Range rows{place * pitch + some.first, some.count};
        multiply(input, rows, layout.at(p.filter, place), columns, sums.from(place * own_pitch));
      }
      for (size_t i = 0; i < some.count; ++i) {
        write_tile(p, {p.x, chunk.first + some.first + i}, columns, {sums[i], own_pitch * sums.stride});
      }
    });
  });
}

}  // namespace
}  // namespace swin
