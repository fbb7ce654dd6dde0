// A 3x3 convolution by Winograd's F(4x4, 3x3), which needs a quarter of the multiplies.
//
// A tile of 6x6 inputs is transformed to 36 values for each channel. Each of those 36 places has a linear layer of its
// own, and their results transform back to 4x4 outputs. The transforms are in floats, and rounding comes after them.
// In a volume, a slice is transformed once for all the slices of a block that read it.
#pragma once

#include "moments.h"
#include "output.h"
#include "rescale.h"
#include "winograd_product.h"

namespace swin {
namespace {

// A tile touches several rows of a map at once, more than the hardware follows, so it fetches for a later tile.
constexpr size_t kColumnsAhead = 2 * kTileSide;

// The top left output of a tile. The tiles of a batch are numbered through one slice of each volume.
struct Corner {
  size_t volume, row, column;

  Corner(const Map& x, size_t tile) {
    const size_t across = ceil_div(x.breadth, kTileSide), down = ceil_div(x.height, kTileSide);
    volume = tile / (across * down);
    row = tile / across % down * kTileSide;
    column = tile % across * kTileSide;
  }

  void advance(const Map& x) {
    if ((column += kTileSide) < x.breadth) return;
    column = 0;
    if ((row += kTileSide) < x.height) return;
    row = 0;
    ++volume;
  }
};

// The same tiles in each of some slices of the result. Its rows are in the order [slice][tile], and so are those of its
// input, which has the slices that the filter reaches too.
struct TileBlock {
  Range tiles, slices;

  // Calls visit(row, slice of the block, corner) for some of those rows.
  template <class Visit>
  SWIN_INLINE void visit(const Map& x, Range rows, const Visit& visit) const {
    for (size_t row = rows.first; row < rows.end();) {
      const size_t slice = row / tiles.count, end = least(rows.end(), (slice + 1) * tiles.count);
      for (Corner corner(x, tiles.first + row % tiles.count); row < end; ++row, corner.advance(x)) {
        visit(row, slice, corner);
      }
    }
  }
};

// Transforms the six columns of a tile, for some channels of a map. A `slice` outside the volume is padding.
template <bool Rescales>
inline void transform_columns(const Map& x, size_t slices, size_t slice, Corner corner, Range channels, Matrix to) {
  alignas(64) static constexpr float kPadding[kGroup] = {};
  const float* rows[kReach];
  SWIN_EACH(down, kReach) {
    const size_t row = corner.row + down - 1;
    rows[down] = slice < slices && row < x.height ? x.at(corner.volume * slices + slice, row, 0) : nullptr;
  }
  const size_t ahead = kColumnsAhead * x.channels;
  for (size_t across = 0; across < kReach; ++across) {
    const size_t column = corner.column + across - 1, offset = column * x.channels + channels.first;
    const float* pixels[kReach];
    SWIN_EACH(down, kReach) pixels[down] = rows[down] && column < x.breadth ? rows[down] + offset : kPadding;
    for_vectors(channels.count, [&](size_t i, size_t n) SWIN_INLINE {
      Floats d[kReach], v[kReach];
      SWIN_EACH(down, kReach) {
        d[down] = load(pixels[down] + i, n);
        // Tiles overlap, so the next one fetches for the last two columns.
        if (across < kTileSide) __builtin_prefetch(pixels[down] + i + ahead, 0, 2);
      }
      if constexpr (Rescales) {
        const Rescaler rescaled(x, corner.volume, channels.first + i, n);
        SWIN_EACH(down, kReach) {
          if (pixels[down] != kPadding) d[down] = rescaled(d[down]);
        }
      }
      transform_inputs(d, v);
      SWIN_EACH(down, kReach) store(to[down * kReach + across] + i, v[down]);
    });
  }
}

// Transforms the six rows of what `transform_columns` left, and rounds each place. `to` has a row for each place, and
// `scales` a value every `pitch`.
template <class Math>
inline void transform_rows(Matrix staged, size_t channels, Matrix to, float* scales, size_t pitch) {
  constexpr size_t kPadded = round_up(kPlaces, kLanes);
  const Matrix values = is<Math, InFloats> ? to : staged;
  Floats peaks[kPadded], squares[kPadded];
  for (size_t first = 0; first < kPlaces; first += kReach) {
    Floats peak[kReach] = {}, square[kReach] = {};
    for_vectors(channels, [&](size_t i, size_t n) SWIN_INLINE {
      Floats d[kReach], v[kReach];
      SWIN_EACH(k, kReach)
        d[k] = n == kLanes ? load(staged[first + k] + i) : keep_first(load(staged[first + k] + i), n);
      transform_inputs(d, v);
      SWIN_EACH(k, kReach) {
        store(values[first + k] + i, v[k]);
        peak[k] = larger(peak[k], abs(v[k]));
        square[k] = fma(v[k], v[k], square[k]);
      }
    });
    SWIN_EACH(k, kReach) peaks[first + k] = peak[k], squares[first + k] = square[k];
  }
  if constexpr (!is<Math, InFloats>) {
    SWIN_EACH(k, kPadded - kPlaces) peaks[kPlaces + k] = squares[kPlaces + k] = splat(0);
    float steps[kPadded], inverses[kPadded];
    for (size_t first = 0; first < kPadded; first += kLanes) {
      const Floats step = Math::step(reduce_each(peaks + first, larger), sum_each(squares + first));
      store(steps + first, step);
      store(inverses + first, splat(1) / step);
    }
    const size_t lone = lone_vector<Math>(channels), paired = round_up(lone, 2 * kLanes);
    for (size_t place = 0; place < kPlaces; ++place) {
      const Floats inverse = splat(inverses[place]);
      scales[place * pitch] = steps[place];
      Math::store_inputs(reinterpret_cast<uint8_t*>(to[place]), staged[place], paired, inverse);
      if (lone == channels) continue;
      const Floats last = load(staged[place] + lone) * inverse;
      store(to[place] + lone / 2, pair_up(even_lanes(last, last), odd_lanes(last, last)));
    }
  }
}

// `input` has `pitch` rows for each place, and this tile's is number `index` among them.
template <class Math>
inline void transform_tile(const ConvolutionProblem& p, size_t slice, Corner corner, Matrix staged,
                           const QuantisedRows<Math>& input, size_t pitch, size_t index) {
  for (size_t group = 0; group * kGroup < p.channels(); ++group) {
    const Range channels = piece(group, kGroup, p.channels());
    p.for_each_map(channels.first, channels.count, [&](const Map& x, size_t first, size_t count, size_t done) {
      const auto transform = x.factors ? transform_columns<true> : transform_columns<false>;
      transform(x, p.depth.before, slice, corner, {first, count}, staged.from(0, done));
    });
    const Matrix to{reinterpret_cast<float*>(input.at(index, group)), pitch * input.stride / sizeof(float)};
    transform_rows<Math>(staged, channels.count, to, input.scales + group * input.rows + index, pitch);
  }
}

// `sums` has a row for each place.
inline void write_tile(const ConvolutionProblem& p, size_t image, Corner corner, Range columns, Matrix sums,
                       bool streams, Tally tally) {
  const size_t rows = least(kTileSide, p.y.height - corner.row),
               breadth = least(kTileSide, p.y.breadth - corner.column);
  for (size_t i = 0; i < columns.count; i += kLanes) {
    Floats m[kReach], y[kTileSide], half_done[kTileSide][kReach];
    SWIN_EACH(across, kReach) {
      SWIN_EACH(down, kReach) m[down] = load(sums[down * kReach + across] + i);
      transform_back(m, y);
      SWIN_EACH(down, kTileSide) half_done[down][across] = y[down];
    }
    const ChannelWriter write(p.y, image, columns.first + i, streams);
    const Floats bias = load(p.layer.bias + columns.first + i);
    alignas(64) float results[kTileSide * kTileSide][kLanes];
    for (size_t down = 0; down < rows; ++down) {
      transform_back(half_done[down], y);
      SWIN_EACH(across, kTileSide) {
        write.prefetch(corner.row + down, corner.column + across + kColumnsAhead);
        if (across < breadth) write(corner.row + down, corner.column + across, y[across] + bias);
      }
      if (!tally) continue;
      SWIN_EACH(across, kTileSide) store(results[down * breadth + across], y[across] + bias);
    }
    if (tally) tally.add(columns.first + i, {results[0], kLanes}, rows * breadth);
  }
}

template <class Math>
inline void convolve_block(const ConvolutionProblem& p, const WinogradFilter<Math>& layout, TileBlock block,
                           size_t longest, Pool& pool, Tally tally) {
  const size_t first_slice = block.slices.first * p.depth.stride - p.depth.pad;  // It wraps round in the padding.
  const size_t rows = block.slices.count * block.tiles.count;
  const size_t input_rows = rows + (p.depth.side - 1) * block.tiles.count;
  const size_t pitch = input_rows | 1;  // An odd number keeps a tile's 36 rows in different cache sets.
  const auto input = scratch_quantised<Math>(Slot::kInput, kPlaces * pitch + kTileRows, p.channels());
  for_blocks(pool, input_rows, 1, input_rows, 1, [&](Range some, size_t) {
    const Matrix staged = scratch_matrix(Slot::kRow, kPlaces, least(kGroup, p.channels()) + kPanel);
    block.visit(p.x, some, [&](size_t row, size_t slice, Corner corner) {
      transform_tile(p, first_slice + slice, corner, staged, input, pitch, row);
    });
  });

  // Each run of rows fetches the weights again, so tasks are small only if there would be too few for the threads.
  const size_t runs = most((rows + longest / 2) / longest, 1), run = round_up(ceil_div(rows, runs), kRowGrain);
  const auto are_scarce = [&](size_t width) { return runs * ceil_div(p.y.channels, width) < 2 * pool.width(); };
  const size_t width = pool.width() > 1 && are_scarce(kOutputColumns) ? kOutputColumns / 2 : kOutputColumns;
  const size_t grain = are_scarce(width) ? kRowGrain : run;
  const bool streams = is_large(p.y, p.slices());
  for_blocks(pool, rows, grain, run, ceil_div(p.y.channels, width), [&](Range some, size_t index) {
    const Range columns = piece(index, width, p.y.channels);
    const size_t own_pitch = some.count | 1, stride = round_up(columns.count, kPanel) | kPanel;
    const size_t bytes = (kPlaces * own_pitch + kTileRows) * stride * sizeof(float);
    const Matrix sums{static_cast<float*>(scratch(Slot::kTask, bytes)), stride};
    for (size_t place = 0; place < kPlaces; ++place) {
      for (size_t tap = 0; tap < p.depth.side; ++tap) {
        const Range own{place * pitch + tap * block.tiles.count + some.first, some.count};
        multiply_place(input, own, layout.at(p.filter, place, tap), columns, sums.from(place * own_pitch), tap > 0);
      }
    }
    block.visit(p.x, some, [&](size_t row, size_t slice, Corner corner) {
      const size_t image = corner.volume * p.depth.after + block.slices.first + slice;
      write_tile(p, image, corner, columns, {sums[row - some.first], own_pitch * stride}, streams, tally);
    });
    if (streams) finish_streaming();
  });
}

template <class Math>
void winograd(const ConvolutionProblem& p, Pool& threads) {
  constexpr size_t kCachedFilterBytes = size_t{1} << 19, kFewestTiles = 4;
  const WinogradFilter<Math> layout{{3, p.depth.side, p.channels(), p.y.channels}};
  const size_t slices = p.depth.after;
  const size_t tiles = p.x.images / p.depth.before * ceil_div(p.x.height, kTileSide) * ceil_div(p.x.breadth, kTileSide);
  // Blocks are larger if each fetches the filter again, or transforms the slices around it again.
  const size_t longest = round_up(layout.bytes > kCachedFilterBytes || slices > 1 ? 56 : 28, kRowGrain);
  const auto convolve = [&](TileBlock block, Pool& pool, Tally tally) {
    convolve_block(p, layout, block, longest, pool, tally);
  };
  if (slices == 1) {
    return schedule_tallied(threads, p.y, tiles, longest / 2, longest,
                            [&](Range some, Pool& pool, Tally tally) { convolve({some, {0, 1}}, pool, tally); });
  }
  // With a stride, the slices of a block would not read runs of its input's rows.
  const size_t depth = p.depth.stride > 1 ? 1 : least(longest / kFewestTiles, slices);
  const size_t breadth = longest / depth, strips = ceil_div(tiles, breadth), blocks = ceil_div(slices, depth) * strips;
  if (depth > 1 && blocks < kTasksPerThread * threads.width() && !p.y.moments) {
    return convolve({{0, tiles}, {0, slices}}, threads, {});
  }
  const Tallies tallies(p.y.moments, p.y.channels, blocks);
  threads.for_each(blocks, [&](size_t i) {
    convolve({piece(i % strips, breadth, tiles), piece(i / strips, depth, slices)}, serial_pool(), tallies[i]);
  });
  tallies.finish(threads);
}

}  // namespace
}  // namespace swin
