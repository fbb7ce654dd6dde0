// The INT8 product in AMX tiles, with the same bits as VNNI gives. A run of a panel's quads is already a tile.
//
// A block is two tiles of rows by two panels. The vector unit dequantises one block while the tiles sum the next.
#pragma once

#include "amx.h"
#include "dequantise.h"

namespace swin {
namespace {

enum Tile { kTopLeft, kTopRight, kBottomLeft, kBottomRight, kTopRows, kBottomRows, kLeftPanel, kRightPanel };

// The most quads that a tile can take at once and still divide every group.
inline size_t tile_depth(size_t quads) {
  size_t depth = kMostTileRows;
  while (quads % depth || kGroup / kQuad % depth) depth -= 2;
  return depth;
}

inline TileShapes block_shapes(size_t height, size_t depth) {
  TileShapes shapes;
  for (int tile = kTopLeft; tile <= kRightPanel; ++tile) {
    shapes.rows[tile] = static_cast<uint8_t>(tile >= kLeftPanel ? depth : height);
    shapes.row_bytes[tile] =
        static_cast<uint16_t>(tile == kTopRows || tile == kBottomRows ? depth * kQuad : kPanelBytes);
  }
  return shapes;
}

// A block whose sums have been stored from the tiles, with the rows that are still to be dequantised.
struct SummedBlock {
  Sums sums[2 * kMostTileRows][2];
  Slab slab;
  RowScales scales;
  size_t panels, next = 0, end = 0;

  SWIN_INLINE void write(size_t some) {
    const size_t first = next, last = next = least(end, first + some);
    if (first == last) return;
    with_constant<2>(panels, [&](auto vectors) SWIN_INLINE {
      dequantise<InBytes, vectors.value>(slab, scales, [&](const auto& write_row) SWIN_INLINE {
        for (size_t r = first; r < last; ++r) write_row(r, sums[r]);
      });
    });
  }
};

__attribute__((noinline)) void multiply(const QuantisedRows<InBytes>& input, Range rows, const Linear& layer,
                                        Range columns, const Target* targets) {
  const size_t groups = ceil_div(layer.inputs, kGroup), end = round_up(columns.end(), kPanel), stride = input.stride;
  const size_t blocks = ceil_div(rows.count, 2 * kMostTileRows), height = ceil_div(rows.count, 2 * blocks);
  const size_t depth = tile_depth(layer.steps);
  const BorrowedTiles tiles(block_shapes(height, depth));
  SummedBlock summed;
  for (size_t column = columns.first; column < end; column += 2 * kPanel) {
    for (size_t group = 0; group < groups; ++group) {
      const Slab slab = slab_at<InBytes>(layer, columns, column, group);
      const int8_t *const left = weights_at<InBytes>(layer, column, group), *const right = weights_at<InBytes>(
                                                                                layer, column + kPanel, group);
      const size_t next_column = group + 1 < groups ? column : column + 2 * kPanel, next_group = (group + 1) % groups;
      const int8_t* upcoming[] = {weights_at<InBytes>(layer, next_column, next_group),
                                  weights_at<InBytes>(layer, next_column + kPanel, next_group)};
      const size_t share = ceil_div(2 * height, slab.steps / depth), lines = ceil_div(depth, blocks);
      for (size_t first = 0; first < rows.count; first += 2 * height) {
        // The last tiles move up rather than read past the end.
        const size_t top = least(first, rows.count - height), bottom = least(first + height, rows.count - height);
        const uint8_t* const bytes = input.at(rows.first, group);
        zero_tile<kTopLeft>(), zero_tile<kTopRight>(), zero_tile<kBottomLeft>(), zero_tile<kBottomRight>();
        for (size_t quad = 0; quad < slab.steps; quad += depth) {
          load_tile<kTopRows>(bytes + top * stride + quad * kQuad, height, stride);
          load_tile<kLeftPanel>(left + quad * kPanelBytes, depth, kPanelBytes);
          add_tile_product<kTopLeft, kTopRows, kLeftPanel>();
          load_tile<kRightPanel>(right + quad * kPanelBytes, depth, kPanelBytes);
          add_tile_product<kTopRight, kTopRows, kRightPanel>();
          load_tile<kBottomRows>(bytes + bottom * stride + quad * kQuad, height, stride);
          add_tile_product<kBottomLeft, kBottomRows, kLeftPanel>();
          add_tile_product<kBottomRight, kBottomRows, kRightPanel>();
          for (size_t line = 0; line < lines; ++line) {
            for (const int8_t*& ahead : upcoming) __builtin_prefetch(ahead, 0, 2), ahead += kPanelBytes;
          }
          summed.write(share);
        }
        store_tile<kTopLeft>(&summed.sums[0][0], sizeof summed.sums[0]);
        store_tile<kTopRight>(&summed.sums[0][1], sizeof summed.sums[0]);
        store_tile<kBottomLeft>(&summed.sums[bottom - top][0], sizeof summed.sums[0]);
        store_tile<kBottomRight>(&summed.sums[bottom - top][1], sizeof summed.sums[0]);
        summed.slab = slab;
        summed.scales = scales_at(input, rows.first + top, group, targets + top);
        summed.panels = (end - column) / kPanel;
        summed.next = first - top;
        summed.end = bottom + height - top;
      }
    }
  }
  summed.write(2 * height);
}

}  // namespace
}  // namespace swin
