// The INT8 matrix product, where most of the time goes.
#pragma once

#include "lanes.h"
#include "quantise.h"

namespace swin {
namespace {

constexpr size_t kTileColumns = kIntegerTileVectors * kLanes;
constexpr size_t kQuadBytes = kPanel * kQuad;  // one quad of one panel

// One group of inputs against one tile of columns.
struct Slab {
  const int8_t* weights[kIntegerTileVectors];
  size_t quads;
  const float *scale, *sums;
  const float* bias;  // null after the first group, when the product adds to the output
};

// A register tile. Along the way it prefetches as much from `upcoming` as it reads of one panel.
template <size_t Rows, size_t Vectors>
__attribute__((noinline)) void integer_tile(const uint8_t* bytes, size_t stride, const float* scales,
                                            const float* zeros, const Slab& slab, const int8_t* upcoming, Matrix out) {
  Sums sums[Rows][Vectors];
  SWIN_UNROLL for (size_t r = 0; r < Rows; ++r) {
    SWIN_UNROLL for (size_t v = 0; v < Vectors; ++v) sums[r][v] = Sums{};
  }
  size_t offset = 0;
  do {
    Ints weights[Vectors][kDotQuads], quads[kDotQuads];
    SWIN_UNROLL for (size_t q = 0; q < kDotQuads; ++q, offset += kQuadBytes) {
      SWIN_UNROLL for (size_t v = 0; v < Vectors; ++v) weights[v][q] = load_quads(slab.weights[v] + offset);
      __builtin_prefetch(upcoming + offset, 0, 2);
    }
    SWIN_UNROLL for (size_t r = 0; r < Rows; ++r) {
      SWIN_UNROLL for (size_t q = 0; q < kDotQuads; ++q) quads[q] = splat_quad(bytes + r * stride + q * kQuad);
      SWIN_UNROLL for (size_t v = 0; v < Vectors; ++v) sums[r][v] = add_dot(sums[r][v], quads, weights[v]);
    }
    bytes += kDotQuads * kQuad;
  } while (offset < slab.quads * kQuadBytes);

  // A group's sum is below 2 ** 24, so cancelling the zero point in floats is exact.
  const float* const addend = slab.bias ? slab.bias : out.data;
  const size_t addend_stride = slab.bias ? 0 : out.stride;
  SWIN_UNROLL for (size_t v = 0; v < Vectors; ++v) {
    const Floats weight_sums = load(slab.sums + v * kLanes), weight_scale = load(slab.scale + v * kLanes);
    SWIN_UNROLL for (size_t r = 0; r < Rows; ++r) {
      const Floats exact = fma(splat(zeros[r]), weight_sums, to_floats(sums[r][v]));
      const Floats before = load(addend + r * addend_stride + v * kLanes);
      store(out[r] + v * kLanes, fma(exact * splat(scales[r]), weight_scale, before));
    }
  }
}

// Writes input[rows] * layer[columns] + bias to the top left of `out`. The columns start at a panel and are
// rounded up to one. A slab stays in the first-level cache while the rows stream past it.
inline void multiply(const QuantisedRows& input, Range rows, const Linear& layer, Range columns, Matrix out) {
  const size_t quads = quad_count(layer.inputs), groups = ceil_div(layer.inputs, kGroup);
  const size_t padded = round_up(layer.outputs, kPanel), end = round_up(columns.end(), kPanel);
  const auto weights_at = [&](size_t column, size_t group) {
    column = least(column, padded - kLanes);
    return layer.weight + (column / kPanel * quads + group * (kGroup / kQuad)) * kQuadBytes + column % kPanel * kQuad;
  };
  for (size_t column = columns.first; column < end; column += kTileColumns) {
    for (size_t group = 0; group < groups; ++group) {
      Slab slab{{},
                piece(group, kGroup / kQuad, quads).count,
                layer.scale + column,
                layer.sums + group * padded + column,
                group ? nullptr : layer.bias + column};
      const int8_t* upcoming[kIntegerTileVectors];
      for (size_t v = 0; v < kIntegerTileVectors; ++v) {
        const size_t own = column + v * kLanes;
        slab.weights[v] = weights_at(own, group);
        upcoming[v] = group + 1 < groups ? weights_at(own, group + 1) : weights_at(own + kTileColumns, 0);
      }
      with_constant<kIntegerTileVectors>((end - column) / kLanes, [&](auto vectors) {
        for (size_t tile = 0; tile * kTileRows < rows.count; ++tile) {
          const size_t row = rows.first + tile * kTileRows, entry = group * input.rows + row;
          with_constant<kTileRows>(rows.end() - row, [&](auto height) {
            integer_tile<height.value, decltype(vectors)::value>(
                input.bytes + row * input.stride + group * kGroup, input.stride, input.scales + entry,
                input.zeros + entry, slab, tile < kIntegerTileVectors ? upcoming[tile] : slab.weights[0],
                out.from(row - rows.first, column - columns.first));
          });
        }
      });
    }
  }
}

}  // namespace
}  // namespace swin
