// The INT8 product in vector registers.
#pragma once

#include "dequantise.h"

namespace swin {
namespace {

using SlabWeights = const int8_t* [kTileVectors];

// A register tile. Along the way it prefetches as much from `upcoming` as it reads of one panel.
template <size_t Rows, size_t Vectors>
__attribute__((noinline)) void integer_tile(const uint8_t* bytes, size_t stride, const SlabWeights& from,
                                            const int8_t* upcoming, const Slab& slab, const RowScales& rows) {
  Sums sums[Rows][Vectors];
  SWIN_EACH(r, Rows) {
    SWIN_EACH(v, Vectors) sums[r][v] = Sums{};
  }
  size_t offset = 0;
  do {
    Ints weights[Vectors][kDotQuads], quads[kDotQuads];
    SWIN_UNROLL for (size_t q = 0; q < kDotQuads; ++q, offset += kQuadBytes) {
      SWIN_EACH(v, Vectors) weights[v][q] = load_quads(from[v] + offset);
      __builtin_prefetch(upcoming + offset, 0, 2);
    }
    SWIN_EACH(r, Rows) {
      SWIN_EACH(q, kDotQuads) quads[q] = splat_quad(bytes + r * stride + q * kQuad);
      SWIN_EACH(v, Vectors) sums[r][v] = add_dot(sums[r][v], quads, weights[v]);
    }
    bytes += kDotQuads * kQuad;
  } while (offset < slab.quads * kQuadBytes);
  dequantise<Vectors>(slab, rows, [&](const auto& write) SWIN_INLINE {
    SWIN_EACH(r, Rows) write(r, sums[r]);
  });
}

// A slab stays in the first-level cache while the rows stream past it.
inline void multiply(const QuantisedRows& input, Range rows, const Linear& layer, Range columns,
                     const Target* targets) {
  const size_t groups = ceil_div(layer.inputs, kGroup), end = round_up(columns.end(), kPanel);
  for (size_t column = columns.first; column < end; column += kTileColumns) {
    for (size_t group = 0; group < groups; ++group) {
      const Slab slab = slab_at(layer, columns, column, group);
      SlabWeights weights, upcoming;
      for (size_t v = 0; v < kTileVectors; ++v) {
        const size_t own = column + v * kLanes;
        weights[v] = weights_at(layer, own, group);
        upcoming[v] = group + 1 < groups ? weights_at(layer, own, group + 1) : weights_at(layer, own + kTileColumns, 0);
      }
      with_constant<kTileVectors>((end - column) / kLanes, [&](auto vectors) {
        for (size_t tile = 0; tile * kTileRows < rows.count; ++tile) {
          const size_t row = rows.first + tile * kTileRows;
          with_constant<kTileRows>(rows.end() - row, [&](auto height) {
            integer_tile<height.value, decltype(vectors)::value>(
                input.bytes + row * input.stride + group * kGroup, input.stride, weights,
                tile < kTileVectors ? upcoming[tile] : weights[0], slab,
                scales_at(input, row, group, targets + tile * kTileRows));
          });
        }
      });
    }
  }
}

}  // namespace
}  // namespace swin
