// The products of a Winograd convolution, which are many and small.
#pragma once

#include "product.h"
#include "winograd_filter.h"

namespace swin {
namespace {

// Up to this many channels, a call of `multiply` would cost a tenth of its work, and its fetching ahead gains nothing.
constexpr size_t kNarrowChannels = 64;

// Writes or adds the product of some rows with `Vectors` of a layer's columns. The rows are rounded up to whole tiles.
template <class Math, size_t Vectors>
__attribute__((noinline)) void multiply_narrow(const QuantisedRows<Math>& input, Range rows, const Linear& layer,
                                               size_t column, Matrix to, bool adds) {
  const int8_t* panels[Vectors];
  SWIN_EACH(v, Vectors) panels[v] = weights_at<Math>(layer, column + v * kLanes, 0);
  const size_t stride = input.stride, end = layer.steps * kPanelBytes;
  for (size_t first = 0; first < rows.count; first += kTileRows) {
    const uint8_t* bytes = input.at(rows.first + first, 0);
    size_t starts[kTileRows];  // Spare rows repeat the last, as whatever follows it could overflow a sum.
    SWIN_EACH(r, kTileRows) starts[r] = least(r, rows.count - first - 1) * stride;
    typename Math::Sum sums[kTileRows][Vectors];
    SWIN_EACH(r, kTileRows) {
      SWIN_EACH(v, Vectors) sums[r][v] = typename Math::Sum{};
    }
    size_t offset = 0;
    do {
      Ints weights[Vectors];
      SWIN_EACH(v, Vectors) weights[v] = load_quads(panels[v] + offset);
      SWIN_EACH(r, kTileRows) {
        const Ints step = splat_quad(bytes + starts[r]);
        SWIN_EACH(v, Vectors) sums[r][v] = Math::add(sums[r][v], &step, weights + v);
      }
      bytes += kStepBytes;
    } while ((offset += kPanelBytes) < end);

    const auto finish = [&](const auto& before) SWIN_INLINE {
      Floats weight_scales[Vectors];
      SWIN_EACH(v, Vectors) weight_scales[v] = load(layer.scale + column + v * kLanes);
      const float* const scales = input.scales + rows.first + first;
      SWIN_EACH(r, kTileRows) {
        const Floats scale = splat(scales[r]);
        SWIN_EACH(v, Vectors) {
          float* const own = to[first + r] + v * kLanes;
          const Floats sum = Math::finish(sums[r][v]);
          store(own, is<Math, InFloats> ? sum + before(own) : fma(sum * scale, weight_scales[v], before(own)));
        }
      }
    };
    adds ? finish([](const float* own) { return load(own); }) : finish([](const float*) { return splat(0); });
  }
}

// Writes or adds the product of some rows with one layer of the filter. The input and `to` need room for a tile more.
template <class Math>
inline void multiply_place(const QuantisedRows<Math>& input, Range rows, const Linear& layer, Range columns, Matrix to,
                           bool adds) {
  if constexpr (is<Math, InFloats> || is<Math, InPairs>) {
    if (layer.inputs <= kNarrowChannels) {
      for (size_t done = 0; done < columns.count; done += kTileColumns) {
        with_constant<kTileVectors>(ceil_div(columns.count - done, kLanes), [&](auto vectors) {
          multiply_narrow<Math, vectors.value>(input, rows, layer, columns.first + done, to.from(0, done), adds);
        });
      }
      return;
    }
  }
  Target* const targets = scratch_targets(rows.count);
  for (size_t r = 0; r < rows.count; ++r) targets[r] = {to[r], adds ? to[r] : nullptr};
  multiply(input, rows, layer, columns, targets);
}

}  // namespace
}  // namespace swin
