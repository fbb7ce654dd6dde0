// An INT8 3x3 convolution in AMX tiles, computed directly: the tiles are too fast for a transform to pay.
//
// A patch of the map is quantised with one scale, so that all nine taps add up in the tiles. Patches lie on a fixed
// grid, so a result does not depend on the batch or the threads. A patch is stored as [chunk][row][column][64
// channels], and a tap is then only an offset.
#pragma once

#include <initializer_list>

#include "amx_product.h"
#include "moments.h"
#include "patch.h"
#include "rescale.h"

namespace swin {
namespace {

constexpr size_t kPatchRows = 16, kPatchColumns = 32, kChunk = 64;
constexpr size_t kPatchPitch = (kPatchColumns + 2) * kChunk, kChunkBytes = (kPatchRows + 2) * kPatchPitch;
constexpr size_t kTileBytes = kChunk * kPanel;

// The filter: for each panel, a tile for each chunk and tap; then the sum of each output's weights.
inline size_t patch_panel_bytes(size_t channels) { return ceil_div(channels, kChunk) * 9 * kTileBytes; }

inline size_t patch_filter_bytes(FilterShape shape) {
  return ceil_div(shape.outputs, kPanel) * (patch_panel_bytes(shape.channels) + kPanel * sizeof(int32_t));
}

inline void prepare_patch_filter(const Stored& stored, FilterShape shape, void* filter, Pool& pool) {
  const size_t channels = shape.channels, panels = ceil_div(stored.outputs, kPanel);
  auto* const tiles = static_cast<int8_t*>(filter);
  auto* const sums = reinterpret_cast<int32_t*>(tiles + panels * patch_panel_bytes(channels));
  pool.for_each(panels, [&](size_t panel) {
    for (size_t input = 0; input < stored.inputs; ++input) {
      const size_t tap = input / channels, channel = input % channels;
      const int8_t* const from = stored.bytes + (panel * quad_count(stored.inputs) + input / kQuad) * kPanelBytes;
      int8_t* const to = tiles + panel * patch_panel_bytes(channels) + (channel / kChunk * 9 + tap) * kTileBytes +
                         channel % kChunk / kQuad * kPanelBytes;
      for (size_t lane = 0; lane < kPanel; ++lane) {
        const int8_t weight = from[lane * kQuad + input % kQuad];
        to[lane * kQuad + channel % kQuad] = weight;
        sums[panel * kPanel + lane] += weight;
      }
    }
  });
}

struct QuantisedPatch : Patch {
  using Patch::Patch;
  const uint8_t* bytes = nullptr;
  float scale = 0;
  int32_t zero = 0;
};

// A pixel's channels. Those of joined or rescaled maps are put together in `spare`.
inline const float* whole_pixel(const ConvolutionProblem& p, size_t slice, size_t row, size_t column, float* spare) {
  if (!p.joined.channels && !p.x.factors) return p.x.at(slice, row, column);
  p.for_each_map(0, p.channels(), [&](const Map& x, size_t, size_t, size_t before) {
    copy_pixel(x, slice / p.depth.before, x.at(slice, row, column), spare + before);
  });
  return spare;
}

inline void quantise_patch(const ConvolutionProblem& p, QuantisedPatch& patch) {
  const Map x = p.x;
  const size_t channels = p.channels();
  const Range rows = with_halo(patch.rows, x.height), columns = with_halo(patch.columns, x.breadth);
  Floats low = splat(-0.0f), high = splat(0);
  const auto widen = [&](const float* values, size_t count) {
    for_vectors(count, [&](size_t i, size_t n) SWIN_INLINE {
      const Floats v = load(values + i, n);
      low = larger(low, v);
      high = higher(high, v);
    });
  };
  float* const spare = scratch_matrix(Slot::kRow, 1, channels).data;
  for (size_t row = rows.first; row < rows.end(); ++row) {
    if (x.factors) {
      for (size_t column = columns.first; column < columns.end(); ++column) {
        widen(whole_pixel(p, patch.image, row, column, spare), channels);
      }
    } else {
      for (const Map& own : {x, p.joined}) widen(own.at(patch.image, row, columns.first), columns.count * own.channels);
    }
  }
  low = reduce_all(low, larger);
  const Floats range = reduce_all(high, higher) - low;
  // Bytes cannot hold NaN or infinity, so either makes the scale NaN.
  const Floats scale = max(splat(1e-20f), fma(range, splat(0), range * splat(1 / kActivationSteps)));
  const Floats inverse = splat(1) / scale, zero = min(nearest(-low * inverse), splat(255));

  const size_t chunks = ceil_div(channels, kChunk);
  auto* const bytes = static_cast<uint8_t*>(scratch(Slot::kInput, chunks * kChunkBytes));
  for (size_t down = 0; down < patch.rows.count + 2; ++down) {
    for (size_t across = 0; across < patch.columns.count + 2; ++across) {
      const size_t row = patch.rows.first + down - 1, column = patch.columns.first + across - 1;
      const size_t present = row < x.height && column < x.breadth ? channels : 0;
      const float* const values = present ? whole_pixel(p, patch.image, row, column, spare) : nullptr;
      for (size_t first = 0; first < channels; first += kChunk) {
        Floats steps[4];
        if (first + kChunk <= present) {
          SWIN_EACH(v, 4) steps[v] = fma(load(values + first + v * kLanes), inverse, zero);
        } else {
          SWIN_EACH(v, 4) {
            const size_t i = first + v * kLanes;
            steps[v] = i < present ? fma(load(values + i, least(kLanes, present - i)), inverse, zero) : zero;
          }
        }
        store_bytes(bytes + first / kChunk * kChunkBytes + down * kPatchPitch + across * kChunk, steps);
      }
    }
  }
  patch.bytes = bytes;
  patch.scale = scale[0];
  patch.zero = static_cast<int32_t>(zero[0]);
}

// One or two panels of a patch, a block of two rows of 16 pixels at a time.
inline void convolve_panels(const ConvolutionProblem& p, const QuantisedPatch& patch, Range panels, Tally tally) {
  const size_t chunks = ceil_div(p.channels(), kChunk), panel_bytes = patch_panel_bytes(p.channels());
  const auto* const filter = static_cast<const int8_t*>(p.filter);
  const int8_t* const weight_sums = filter + ceil_div(p.y.channels, kPanel) * panel_bytes;
  const int8_t *const left = filter + panels.first * panel_bytes, *const right =
                                                                      filter + (panels.end() - 1) * panel_bytes;
  // The blocks share the fetch of the next two panels.
  const size_t blocks = ceil_div(patch.rows.count, 2) * ceil_div(patch.columns.count, kMostTileRows);
  const size_t lines = ceil_div(2 * kTileBytes / 64, blocks);
  const int8_t* upcoming = right + panel_bytes;
  for (size_t down = 0; down < patch.rows.count; down += 2) {
    for (size_t across = 0; across < patch.columns.count; across += kMostTileRows) {
      zero_sums();
      for (size_t chunk = 0; chunk < chunks; ++chunk) {
        SWIN_EACH(tap, 9) {
          const uint8_t* const top =
              patch.bytes + chunk * kChunkBytes + (down + tap / 3) * kPatchPitch + (across + tap % 3) * kChunk;
          const size_t at = (chunk * 9 + tap) * kTileBytes;
          add_block<false>(top, top + kPatchPitch, kMostTileRows, kChunk, left + at, right + at, kMostTileRows);
          for (size_t line = 0; line < lines; ++line, upcoming += 64) __builtin_prefetch(upcoming, 0, 2);
        }
      }
      Sums sums[2][kMostTileRows][2];
      store_sums(sums[0], sums[1], sizeof(Sums), sizeof sums[0][0]);
      const size_t rows = least(2, patch.rows.count - down),
                   pixels = least(kMostTileRows, patch.columns.count - across);
      for (size_t side = 0; side < panels.count; ++side) {
        const size_t channel = (panels.first + side) * kPanel;
        const ChannelWriter write(p.y, patch.image, channel);
        const Sums offset = Sums(load_quads(weight_sums + channel * sizeof(int32_t))) * patch.zero;
        const Floats scale = load(p.layer.scale + channel) * splat(patch.scale), bias = load(p.layer.bias + channel);
        for (size_t r = 0; r < rows; ++r) {
          alignas(64) float results[kMostTileRows][kLanes];
          for (size_t i = 0; i < pixels; ++i) {
            const Floats v = fma(to_floats(sums[r][i][side] - offset), scale, bias);
            write(patch.rows.first + down + r, patch.columns.first + across + i, v);
            store(results[i], v);
          }
          if (tally) tally.add(channel, {results[0], kLanes}, pixels);
        }
      }
    }
  }
}

inline void patch_convolution(const ConvolutionProblem& p, Pool& pool) {
  const size_t patches = Patch::count(p.x, kPatchRows, kPatchColumns), panels = ceil_div(p.y.channels, kPanel);
  // With few patches, several threads take the outputs of each.
  const size_t own_panels = round_up(ceil_div(panels, ceil_div(2 * pool.width(), patches)), 2);
  const size_t shares = ceil_div(panels, own_panels);
  const Tallies tallies(p.y.moments, p.y.channels, patches);
  pool.for_each(patches * shares, [&](size_t task) {
    QuantisedPatch patch(p.x, kPatchRows, kPatchColumns, task / shares);
    quantise_patch(p, patch);
    const BorrowedTiles tiles(block_shapes(kMostTileRows, kMostTileRows));
    const Range own = piece(task % shares, own_panels, panels);
    for (size_t panel = own.first; panel < own.end(); panel += 2) {
      convolve_panels(p, patch, {panel, least(2, own.end() - panel)}, tallies[task / shares]);
    }
  });
  tallies.finish(pool);
}

}  // namespace
}  // namespace swin
