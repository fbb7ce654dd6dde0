// The weights of a Winograd convolution: a linear layer for each of the 36 places, and for each slice that it spans.
#pragma once

#include "pack.h"
#include "winograd_transforms.h"

namespace swin {
namespace {

// Pairs of int16 are made from two vectors. If a row ends in a single one, its neighbouring lanes are paired instead,
// so that 48 channels do not cost as much as 64. This gives the first channel of that vector, or else `channels`.
template <class Math>
constexpr size_t lone_vector(size_t channels) {
  const size_t vectors = ceil_div(channels, kLanes);
  return is<Math, InPairs> && vectors % 2 ? (vectors - 1) * kLanes : channels;
}

template <class Math>
constexpr size_t winograd_steps(size_t channels) {
  if (!is<Math, InPairs>) return steps_for<Math>(channels);
  const size_t lone = lone_vector<Math>(channels);
  return round_up(lone, 2 * kLanes) / 2 + ceil_div(channels - lone, 2);
}

// It is stored as a row of zeros for a bias, and then each layer's scales and weights.
template <class Math>
struct WinogradFilter {
  FilterShape shape;
  size_t padded = round_up(shape.outputs, kPanel), steps = winograd_steps<Math>(shape.channels);
  size_t vector_bytes = padded * sizeof(float), layer_bytes = vector_bytes * (1 + steps);
  size_t bytes = vector_bytes + kPlaces * shape.slices * layer_bytes;

  Linear at(const void* filter, size_t place, size_t slice) const {
    const auto* const zeros = static_cast<const float*>(filter);
    const float* const scales = zeros + padded + (place * shape.slices + slice) * layer_bytes / sizeof(float);
    const auto* const weights = reinterpret_cast<const int8_t*>(scales + padded);
    return {shape.channels, shape.outputs, steps, weights, scales, zeros, nullptr};
  }
};

template <class Math>
size_t winograd_bytes(FilterShape shape) {
  return WinogradFilter<Math>{shape}.bytes;
}

template <class Math>
void prepare_winograd(const Stored& stored, FilterShape shape, void* filter, Pool& pool) {
  const WinogradFilter<Math> layout{shape};
  const size_t channels = shape.channels, lone = lone_vector<Math>(channels);
  const size_t inputs = lone < channels ? lone + 2 * kLanes : channels;
  pool.for_each(layout.padded / kPanel, [&](size_t panel) {
    auto* const taps = static_cast<float*>(scratch(Slot::kTask, stored.inputs * kPanel * sizeof(float)));
    auto* const packed = static_cast<int8_t*>(scratch(Slot::kRow, steps_for<Math>(inputs) * kPanelBytes));
    for (size_t i = 0; i < stored.inputs * kPanel; i += kLanes) {
      store(taps + i, stored_weights(stored, i / kPanel, panel * kPanel + i % kPanel));
    }
    for (size_t index = 0; index < kPlaces * shape.slices; ++index) {
      const size_t place = index / shape.slices, slice = index % shape.slices;
      const auto transformed = [&](size_t input, size_t lane) {
        const size_t channel = input < lone ? input : lone + 2 * (input % kLanes) + (input - lone) / kLanes;
        Floats sum = splat(0);
        if (channel >= channels) return sum;
        SWIN_EACH(tap, 9) {
          const float share = kFilterTransform[place / kReach][tap / 3] * kFilterTransform[place % kReach][tap % 3];
          sum =
              fma(load(taps + ((tap * shape.slices + slice) * channels + channel) * kPanel + lane), splat(share), sum);
        }
        return sum;
      };
      const Linear layer = layout.at(filter, place, slice);
      const size_t bytes = layer.steps * kPanelBytes;
      pack_panel<Math>(inputs, transformed, packed, const_cast<float*>(layer.scale) + panel * kPanel);
      __builtin_memcpy(const_cast<int8_t*>(layer.weight) + panel * bytes, packed, bytes);
    }
  });
}

}  // namespace
}  // namespace swin
