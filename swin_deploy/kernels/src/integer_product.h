// The INT8 matrix product, where most of the time goes.
#pragma once

#include "lanes.h"
#include "quantise.h"

namespace swin {
namespace {

constexpr size_t kQuadBytes = kPanel * kQuad;  // one quad of one panel

// One group of inputs against one tile of columns.
struct Slab {
  const int8_t* weights[kTileVectors];
  size_t quads;
  size_t column;  // in the targets
  const float *scale, *sums;
  const float* bias;  // null after the first group, when the product adds to the output
};

// Where each row of a product goes, and a row that is added to it. Either all rows have one or none has.
struct Target {
  float* to;
  const float* residual;
};

inline Target* scratch_targets(size_t rows) {
  return static_cast<Target*>(scratch(Slot::kTargets, rows * sizeof(Target)));
}

// A register tile. Along the way it prefetches as much from `upcoming` as it reads of one panel.
template <size_t Rows, size_t Vectors>
__attribute__((noinline)) void integer_tile(const uint8_t* bytes, size_t stride, const float* scales,
                                            const float* zeros, const Slab& slab, const int8_t* upcoming,
                                            const Target* targets) {
  Sums sums[Rows][Vectors];
  SWIN_EACH(r, Rows) {
    SWIN_EACH(v, Vectors) sums[r][v] = Sums{};
  }
  size_t offset = 0;
  do {
    Ints weights[Vectors][kDotQuads], quads[kDotQuads];
    SWIN_UNROLL for (size_t q = 0; q < kDotQuads; ++q, offset += kQuadBytes) {
      SWIN_EACH(v, Vectors) weights[v][q] = load_quads(slab.weights[v] + offset);
      __builtin_prefetch(upcoming + offset, 0, 2);
    }
    SWIN_EACH(r, Rows) {
      SWIN_EACH(q, kDotQuads) quads[q] = splat_quad(bytes + r * stride + q * kQuad);
      SWIN_EACH(v, Vectors) sums[r][v] = add_dot(sums[r][v], quads, weights[v]);
    }
    bytes += kDotQuads * kQuad;
  } while (offset < slab.quads * kQuadBytes);

  // A group's sum is below 2 ** 24, so cancelling the zero point in floats is exact.
  const auto finish = [&](const auto& addend) SWIN_INLINE {
    Floats weight_sums[Vectors], weight_scales[Vectors];
    SWIN_EACH(v, Vectors)
      weight_sums[v] = load(slab.sums + v * kLanes), weight_scales[v] = load(slab.scale + v * kLanes);
    const size_t column = slab.column;
    SWIN_EACH(r, Rows) {
      const Floats zero = splat(zeros[r]), scale = splat(scales[r]);
      const Target target = targets[r];
      SWIN_EACH(v, Vectors) {
        const Floats exact = fma(zero, weight_sums[v], to_floats(sums[r][v]));
        store(target.to + column + v * kLanes,
              fma(exact * scale, weight_scales[v], addend(target, column, v * kLanes)));
      }
    }
  };
  const float* const bias = slab.bias;
  if (!bias) {
    finish([](Target t, size_t column, size_t i) { return load(t.to + column + i); });
  } else if (targets->residual) {
    finish([bias](Target t, size_t column, size_t i) { return load(bias + i) + load(t.residual + column + i); });
  } else {
    finish([bias](Target, size_t, size_t i) { return load(bias + i); });
  }
}

// Writes input[rows] * layer[columns] + bias to the rows' targets. The columns start at a panel and are
// rounded up to one. A slab stays in the first-level cache while the rows stream past it.
inline void multiply(const QuantisedRows& input, Range rows, const Linear& layer, Range columns,
                     const Target* targets) {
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
                column - columns.first,
                layer.scale + column,
                layer.sums + group * padded + column,
                group ? nullptr : layer.bias + column};
      const int8_t* upcoming[kTileVectors];
      for (size_t v = 0; v < kTileVectors; ++v) {
        const size_t own = column + v * kLanes;
        slab.weights[v] = weights_at(own, group);
        upcoming[v] = group + 1 < groups ? weights_at(own, group + 1) : weights_at(own + kTileColumns, 0);
      }
      with_constant<kTileVectors>((end - column) / kLanes, [&](auto vectors) {
        for (size_t tile = 0; tile * kTileRows < rows.count; ++tile) {
          const size_t row = rows.first + tile * kTileRows, entry = group * input.rows + row;
          with_constant<kTileRows>(rows.end() - row, [&](auto height) {
            integer_tile<height.value, decltype(vectors)::value>(
                input.bytes + row * input.stride + group * kGroup, input.stride, input.scales + entry,
                input.zeros + entry, slab, tile < kTileVectors ? upcoming[tile] : slab.weights[0],
                targets + tile * kTileRows);
          });
        }
      });
    }
  }
}

inline void multiply(const QuantisedRows& input, Range rows, const Linear& layer, Range columns, Matrix out) {
  Target* const targets = scratch_targets(rows.count);
  for (size_t r = 0; r < rows.count; ++r) targets[r] = {out[r], nullptr};
  multiply(input, rows, layer, columns, targets);
}

}  // namespace
}  // namespace swin
