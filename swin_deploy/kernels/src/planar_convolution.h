// A 3x3 convolution with few channels and outputs, whose result is wanted as planes, as a U-Net's last is.
//
// A vector holds neighbouring pixels of one channel, so no lane is wasted whatever the number of outputs. For that, a
// patch of the map is turned into planes. In int16, a patch has one scale, and the weights are the file's own bytes.
// Patches lie on a fixed grid, so a result does not depend on the batch or the threads.
#pragma once

#include "map_output.h"
#include "pack.h"
#include "patch.h"
#include "schedule.h"

namespace swin {
namespace {

constexpr size_t kPlanarRows = 16, kPlanarColumns = 192;
// The floats in a row of one plane, which has a further column on each side.
constexpr size_t kPlanePitch = kPlanarColumns + kPanel;

// The filter has a step for each [output][column][row][plane]. In int16, a plane has two neighbouring channels.
template <class Math>
size_t planar_filter_bytes(FilterShape shape) {
  return shape.outputs * 9 * ceil_div(shape.channels, Math::kInputs) * kStepBytes;
}

template <class Math>
void prepare_planar_filter(const Stored& stored, FilterShape shape, void* filter, Pool&) {
  const size_t channels = round_up(shape.channels, Math::kInputs);
  for (size_t output = 0; output < shape.outputs; ++output) {
    for (size_t input = 0; input < stored.inputs; ++input) {
      const size_t tap = input / shape.channels;
      const size_t at = (output * 9 + tap % 3 * 3 + tap / 3) * channels + input % shape.channels;
      if constexpr (is<Math, InFloats>) {
        static_cast<float*>(filter)[at] = stored_weights(stored, input, output / kLanes * kLanes)[output % kLanes];
      } else {
        const size_t step = output / kPanel * quad_count(stored.inputs) + input / kQuad;
        static_cast<int16_t*>(filter)[at] = stored.bytes[step * kPanelBytes + output % kPanel * kQuad + input % kQuad];
      }
    }
  }
}

// The int16 step of a patch. Integers cannot hold NaN or infinity, so either makes it NaN.
inline Floats patch_step(const Map& x, const Patch& patch) {
  const Range rows = with_halo(patch.rows, x.height), columns = with_halo(patch.columns, x.breadth);
  Floats peak = splat(0);
  for (size_t row = rows.first; row < rows.end(); ++row) {
    const float* const values = x.at(patch.image, row, columns.first);
    for_vectors(columns.count * x.channels,
                [&](size_t i, size_t n) SWIN_INLINE { peak = larger(peak, abs(load(values + i, n))); });
  }
  peak = reduce_all(peak, larger);
  return InPairs::step(peak, peak * splat(0));  // The squares need no bound here, but it looks for a NaN in them.
}

// Writes a patch and its halo as [row][plane][kPlanePitch]. In int16, its values are multiplied by `inverse`.
template <class Math>
inline void lay_out_planes(const Map x, const Patch& patch, Floats inverse, float* to) {
  constexpr size_t kPlanes = kLanes / Math::kInputs;  // in a vector of channels
  const size_t planes = ceil_div(x.channels, Math::kInputs);
  for (size_t down = 0; down < patch.rows.count + 2; ++down, to += planes * kPlanePitch) {
    const float* const line = x.pixel_of(x.at(patch.image, 0, 0), patch.rows.first + down - 1, 0);
    const size_t breadth = line ? x.breadth : 0;
    for (size_t across = 0; across < patch.columns.count + 2; across += kLanes) {
      const size_t column = patch.columns.first + across - 1;
      for (size_t channel = 0; channel < x.channels; channel += kLanes) {
        const size_t lanes = least(kLanes, x.channels - channel);
        Floats v[kLanes];
        SWIN_EACH(i, kLanes) {
          v[i] = column + i < breadth ? load_part(line + (column + i) * x.channels + channel, lanes) : splat(0);
        }
        if constexpr (is<Math, InPairs>) {
          unzip<kLanes>(v);
          SWIN_EACH(i, kPlanes) v[i] = pair_up(v[i] * inverse, v[kPlanes + i] * inverse);
        }
        transpose<kPlanes>(v);
        SWIN_EACH(i, kPlanes) {
          if (i * Math::kInputs < lanes) store(to + (channel / Math::kInputs + i) * kPlanePitch + across, v[i]);
        }
      }
    }
  }
}

// A run of at most kTileColumns pixels of one row of the result.
struct PlanarRun {
  const float* planes;  // from its top left input
  float* to;            // in the first output's plane
  size_t pixels;
  Floats step;
};

// Computes some outputs of a run. Each of its steps fetches `pace` more floats from `upcoming`.
template <class Math, size_t Outputs>
inline void planar_tile(const ConvolutionProblem& p, const PlanarRun run, size_t output, const float* upcoming,
                        size_t pace) {
  const Matrix to = Matrix{run.to, p.y.height * p.y.breadth}.from(output);
  typename Math::Sum sums[Outputs][kTileVectors];
  SWIN_EACH(r, Outputs) {
    fetch(to[r], kTileColumns);
    SWIN_EACH(v, kTileVectors) sums[r][v] = typename Math::Sum{};
  }
  const size_t depth = 3 * ceil_div(p.x.channels, Math::kInputs), stride = 3 * depth * kStepBytes;
  const uint8_t* weights = static_cast<const uint8_t*>(p.filter) + output * stride;
  // One loop takes all three columns of the filter, as nested ones make the compiler copy the sums.
  const float *column = run.planes, *from = column;
  size_t left = 3 * depth, left_in_column = depth;
  do {
    Floats pixels[kTileVectors];
    SWIN_EACH(v, kTileVectors) pixels[v] = load(from + v * kLanes);
    SWIN_EACH(r, Outputs) {
      const auto weight = Floats(splat_quad(weights + r * stride));
      SWIN_EACH(v, kTileVectors) sums[r][v] = Math::add(sums[r][v], weight, pixels[v]);
    }
    __builtin_prefetch(upcoming += pace, 0, 2);
    weights += kStepBytes;
    from += kPlanePitch;
    if (!--left_in_column) {
      from = ++column;
      left_in_column = depth;
    }
  } while (--left);

  const Floats slope = splat(p.y.slope);
  const float *const scales = p.layer.scale, *const biases = p.layer.bias;
  SWIN_EACH(r, Outputs) {
    const Floats scale = is<Math, InFloats> ? splat(1) : run.step * splat(scales[output + r]);
    SWIN_EACH(v, kTileVectors) {
      const Floats y = sloped(fma(Math::finish(sums[r][v]), scale, splat(biases[output + r])), slope);
      store_part(to[r] + v * kLanes, y, least(kLanes, run.pixels - least(run.pixels, v * kLanes)));
    }
  }
}

template <class Math>
void planar_convolution(const ConvolutionProblem& p, Pool& pool) {
  const size_t planes = ceil_div(p.x.channels, Math::kInputs), outputs = p.y.channels;
  // A tile of very few outputs waits on its own sums, so the outputs are shared evenly.
  const size_t tiles = ceil_div(outputs, kTileRows), height = ceil_div(outputs, tiles);
  // The tiles of a run share the fetch of as much of the next patch, which the same thread usually takes.
  const size_t share = ceil_div(kTileColumns * p.x.channels, tiles), pace = ceil_div(share, 9 * planes);
  pool.for_each(Patch::count(p.x, kPlanarRows, kPlanarColumns), [&](size_t index) {
    const Patch patch(p.x, kPlanarRows, kPlanarColumns, index), next(p.x, kPlanarRows, kPlanarColumns, index + 1);
    const Floats step = is<Math, InFloats> ? splat(1) : patch_step(p.x, patch);
    const Matrix input{
        static_cast<float*>(scratch(Slot::kInput, (kPlanarRows + 2) * planes * kPlanePitch * sizeof(float))),
        planes * kPlanePitch};
    lay_out_planes<Math>(p.x, patch, splat(1) / step, input.data);
    const Matrix result{p.y.data + patch.image * outputs * p.y.height * p.y.breadth, p.y.breadth};
    for (size_t down = 0; down < patch.rows.count; ++down) {
      for (size_t across = 0; across < patch.columns.count; across += kTileColumns) {
        const PlanarRun run{input[down] + across, result[patch.rows.first + down] + patch.columns.first + across,
                            least(kTileColumns, patch.columns.count - across), step};
        const float* upcoming = p.x.at(next.image, next.rows.first + down + 1, next.columns.first + across);
        for (size_t output = 0; output < outputs; output += height, upcoming += share) {
          with_constant<kTileRows>(least(height, outputs - output),
                                   [&](auto count) { planar_tile<Math, count.value>(p, run, output, upcoming, pace); });
        }
      }
    }
  });
}

template <class Math>
constexpr FastConvolution kPlanar{planar_filter_bytes<Math>, prepare_planar_filter<Math>, planar_convolution<Math>};

}  // namespace
}  // namespace swin
