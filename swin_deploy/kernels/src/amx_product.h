// The product in AMX tiles: of bytes, with the same bits as VNNI gives, and of 16-bit halves. A run of a panel's quads
// is already a tile.
//
// A block is two tiles of rows by two panels. The vector unit dequantises one block while the tiles sum the next.
#pragma once

#include "amx.h"
#include "amx_halves.h"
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

// As `tile_depth`, unless that would be shallow, as for 180 inputs. The last tile of a product then has a `Tail`.
inline size_t padded_tile_depth(size_t quads) {
  const size_t exact = tile_depth(quads);
  return 2 * exact >= kMostTileRows || exact == quads ? exact : kMostTileRows;
}

// The weights of two panels after their last whole tile, followed by zeros. Those cancel whatever follows the inputs.
struct Tail {
  alignas(64) int8_t panels[2][kMostTileRows * kPanelBytes];
  size_t start;  // the first quad that is not in a whole tile

  Tail(const int8_t* left, const int8_t* right, size_t quads, size_t depth) : start(quads / depth * depth) {
    if (start == quads) return;
    const size_t bytes = (quads - start) * kPanelBytes;
    __builtin_memset(panels, 0, sizeof panels);
    __builtin_memcpy(panels[0], left + start * kPanelBytes, bytes);
    __builtin_memcpy(panels[1], right + start * kPanelBytes, bytes);
  }
};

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
template <class Math>
struct SummedBlock {
  typename Math::Sum sums[2 * kMostTileRows][2];
  Slab slab;
  RowScales scales;
  size_t panels, next = 0, end = 0;

  SWIN_INLINE void write(size_t some) {
    const size_t first = next, last = next = least(end, first + some);
    if (first == last) return;
    with_constant<2>(panels, [&](auto vectors) SWIN_INLINE {
      dequantise<Math, vectors.value>(slab, scales, [&](const auto& write_row) SWIN_INLINE {
        for (size_t r = first; r < last; ++r) write_row(r, sums[r]);
      });
    });
  }
};

template <bool Signed, int Sum, int Left, int Right>
SWIN_INLINE inline void add_product() {
  Signed ? add_signed_tile_product<Sum, Left, Right>() : add_tile_product<Sum, Left, Right>();
}

// Adds the products of two tiles of rows and two panels to the four sums.
template <bool Signed>
SWIN_INLINE inline void add_block(const uint8_t* top, const uint8_t* bottom, size_t height, size_t stride,
                                  const int8_t* left, const int8_t* right, size_t depth) {
  load_tile<kTopRows>(top, height, stride);
  load_tile<kLeftPanel>(left, depth, kPanelBytes);
  add_product<Signed, kTopLeft, kTopRows, kLeftPanel>();
  load_tile<kRightPanel>(right, depth, kPanelBytes);
  add_product<Signed, kTopRight, kTopRows, kRightPanel>();
  load_tile<kBottomRows>(bottom, height, stride);
  add_product<Signed, kBottomLeft, kBottomRows, kLeftPanel>();
  add_product<Signed, kBottomRight, kBottomRows, kRightPanel>();
}

inline void zero_sums() {
  zero_tile<kTopLeft>(), zero_tile<kTopRight>(), zero_tile<kBottomLeft>(), zero_tile<kBottomRight>();
}

// `across` is the distance in bytes from a row's left sums to its right ones.
inline void store_sums(void* top, void* bottom, size_t across, size_t stride) {
  store_tile<kTopLeft>(top, stride);
  store_tile<kTopRight>(static_cast<char*>(top) + across, stride);
  store_tile<kBottomLeft>(bottom, stride);
  store_tile<kBottomRight>(static_cast<char*>(bottom) + across, stride);
}

template <class Math>
__attribute__((noinline)) void multiply(const QuantisedRows<Math>& input, Range rows, const Linear& layer,
                                        Range columns, const Target* targets, Lookahead* = nullptr) {
  constexpr bool halves = is<Math, InHalves>;
  const size_t groups = ceil_div(layer.inputs, kGroup), end = round_up(columns.end(), kPanel), stride = input.stride;
  const size_t blocks = ceil_div(rows.count, 2 * kMostTileRows), height = ceil_div(rows.count, 2 * blocks);
  const size_t depth = padded_tile_depth(halves ? layer.steps / 2 : layer.steps);
  const BorrowedTiles tiles(block_shapes(height, depth));
  SummedBlock<Math> summed;
  constexpr size_t across = sizeof summed.sums[0][0], down = sizeof summed.sums[0];
  for (size_t column = columns.first; column < end; column += 2 * kPanel) {
    for (size_t group = 0; group < groups; ++group) {
      const Slab slab = slab_at<Math>(layer, columns, column, group);
      const int8_t* const left = weights_at<Math>(layer, column, group);
      const int8_t* const right = weights_at<Math>(layer, column + kPanel, group);
      const size_t next_column = group + 1 < groups ? column : column + 2 * kPanel, next_group = (group + 1) % groups;
      const int8_t* upcoming[] = {weights_at<Math>(layer, next_column, next_group),
                                  weights_at<Math>(layer, next_column + kPanel, next_group)};
      const size_t share = ceil_div(2 * height, ceil_div(slab.steps, depth)), lines = ceil_div(depth, blocks);
      // Halves take a second pass, in which the first half of the inputs meets the second half of the weights.
      const size_t second_steps = halves ? slab.steps / 2 : 0, second_start = second_steps * kPanelBytes;
      const Tail tail(left, right, slab.steps, depth);
      const Tail second_tail(left + second_start, right + second_start, second_steps, depth);
      for (size_t first = 0; first < rows.count; first += 2 * height) {
        // The last tiles move up rather than read past the end.
        const size_t top = least(first, rows.count - height), bottom = least(first + height, rows.count - height);
        const uint8_t* const bytes = input.at(rows.first, group);
        const auto add = [&](size_t quad, size_t start, const Tail& own) SWIN_INLINE {
          const size_t offset = start + quad * kPanelBytes;
          const bool whole = quad < own.start;
          add_block<halves>(bytes + top * stride + quad * kQuad, bytes + bottom * stride + quad * kQuad, height, stride,
                            whole ? left + offset : own.panels[0], whole ? right + offset : own.panels[1], depth);
        };
        zero_sums();
        for (size_t quad = 0; quad < slab.steps; quad += depth) {
          add(quad, 0, tail);
          for (size_t line = 0; line < lines; ++line) {
            for (const int8_t*& ahead : upcoming) __builtin_prefetch(ahead, 0, 2), ahead += kPanelBytes;
          }
          summed.write(share);
        }
        if constexpr (halves) {
          store_sums(&summed.sums[0][0].mixed, &summed.sums[bottom - top][0].mixed, across, down);
          zero_sums();
          for (size_t quad = 0; quad < second_steps; quad += depth) add(quad, second_start, second_tail);
        }
        store_sums(summed.sums[0], summed.sums[bottom - top], across, down);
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
