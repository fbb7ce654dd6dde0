// The matrix product in vector registers, for every instruction set but AMX.
#pragma once

#include "dequantise.h"

namespace swin {
namespace {

using SlabWeights = const int8_t* [kTileVectors];

// Weights that a later tile will need: a tile prefetches `pace` bytes of them for each of its own steps.
struct Upcoming {
  const int8_t* from;
  size_t pace;
};

template <class Math, size_t Rows, size_t Vectors>
__attribute__((noinline)) void tile(const uint8_t* bytes, size_t stride, const SlabWeights& from, Upcoming upcoming,
                                    const Slab& slab, const RowScales& rows) {
  typename Math::Sum sums[Rows][Vectors];
  SWIN_EACH(r, Rows) {
    SWIN_EACH(v, Vectors) sums[r][v] = typename Math::Sum{};
  }
  size_t offset = 0;
  do {
    Ints weights[Vectors][Math::kSteps], inputs[Math::kSteps];
    SWIN_UNROLL for (size_t s = 0; s < Math::kSteps; ++s, offset += kPanelBytes, upcoming.from += upcoming.pace) {
      SWIN_EACH(v, Vectors) weights[v][s] = load_quads(from[v] + offset);
      __builtin_prefetch(upcoming.from, 0, 2);
    }
    SWIN_EACH(r, Rows) {
      SWIN_EACH(s, Math::kSteps) inputs[s] = splat_quad(bytes + r * stride + s * kStepBytes);
      SWIN_EACH(v, Vectors) sums[r][v] = Math::add(sums[r][v], inputs, weights[v]);
    }
    bytes += Math::kSteps * kStepBytes;
  } while (offset < slab.steps * kPanelBytes);
  dequantise<Math, Vectors>(slab, rows, [&](const auto& write) SWIN_INLINE {
    SWIN_EACH(r, Rows) write(r, sums[r]);
  });
}

// What a slab's first tile needs at its end is as far away as the weights were.
template <class Math>
SWIN_INLINE inline void fetch_constants(const Slab& slab) {
  for (size_t i = 0; i < kTileColumns; i += kPanel) {
    if (!is<Math, InFloats>) __builtin_prefetch(slab.scale + i);
    if (is<Math, InBytes>) __builtin_prefetch(slab.sums + i);
    if (slab.bias) __builtin_prefetch(slab.bias + i);
  }
}

SWIN_INLINE inline void fetch_targets(const Target* targets, size_t rows, size_t column) {
  for (size_t r = 0; r < rows; ++r) {
    for (size_t i = column; i < column + kTileColumns; i += kPanel) {
      __builtin_prefetch(targets[r].residual + i);
      __builtin_prefetch(targets[r].to + i, 1);
    }
  }
}

// A slab stays in cache while the rows stream past it. Their tiles share the fetch of the next slab evenly.
template <class Math>
__attribute__((noinline)) void multiply(const QuantisedRows<Math>& input, Range rows, const Linear& layer,
                                        Range columns, const Target* targets, Lookahead* lookahead = nullptr) {
  constexpr size_t panels = kTileColumns / kPanel;
  const size_t groups = ceil_div(layer.inputs, Math::kGroupInputs), end = round_up(columns.end(), kPanel);
  const size_t tiles = ceil_div(rows.count, kTileRows), pace = ceil_div(kPanelBytes, most(tiles / panels, 1));
  // A tile of very few rows waits on its own sums, so the rows are shared evenly.
  const size_t low = rows.count / most(tiles, 1), taller = rows.count - low * tiles;
  // A result that does not overwrite its residual goes to memory that this task has not touched.
  const bool is_cold = tiles && targets->residual && targets->residual != targets->to;
  for (size_t column = columns.first; column < end; column += kTileColumns) {
    for (size_t group = 0; group < groups; ++group) {
      Slab slab = slab_at<Math>(layer, columns, column, group);
      // Bytes are padded to two steps, which only some instruction sets take together.
      if (is<Math, InBytes> && Math::kSteps == 1)
        slab.steps = ceil_div(piece(group, kGroup, layer.inputs).count, kQuad);
      SlabWeights weights, upcoming;
      for (size_t v = 0; v < kTileVectors; ++v) weights[v] = weights_at<Math>(layer, column + v * kLanes, group);
      for (size_t i = 0; i < panels; ++i) {
        const bool last = group + 1 == groups;
        upcoming[i] = weights_at<Math>(layer, column + i * kPanel + last * kTileColumns, last ? 0 : group + 1);
      }
      fetch_constants<Math>(slab);
      with_constant<kTileVectors>((end - column) / kLanes, [&](auto vectors) {
        for (size_t i = 0; i < tiles; ++i) {
          const size_t first = i * low + least(i, taller), row = rows.first + first, fetched = i / panels * pace;
          const Upcoming ahead = fetched < kPanelBytes ? Upcoming{upcoming[i % panels] + fetched * slab.steps, pace}
                                                       : Upcoming{weights[0], 0};
          if (lookahead) lookahead->fetch_row();
          if (is_cold && !group) fetch_targets(targets + first, low + (i < taller), slab.column);
          with_constant<kTileRows>(low + (i < taller), [&](auto height) {
            tile<Math, height.value, decltype(vectors)::value>(input.at(row, group), input.stride, weights, ahead, slab,
                                                               scales_at(input, row, group, targets + first));
          });
        }
      });
    }
  }
}

}  // namespace
}  // namespace swin
