// Converts the integer sums of one group of inputs to the float output of a matrix product.
#pragma once

#include "lanes.h"
#include "quantise.h"

namespace swin {
namespace {

// Where each row of a product goes, and a row that is added to it. Either all rows have one or none has.
struct Target {
  float* to;
  const float* residual;
};

inline Target* scratch_targets(size_t rows) {
  return static_cast<Target*>(scratch(Slot::kTargets, rows * sizeof(Target)));
}

// Rows that a later task will read. A product fetches one of them for each of its tiles, so that they cost no wait.
struct Lookahead {
  const float* data = nullptr;
  size_t width = 0, rows = 0;
  const int32_t* order = nullptr;  // If set, it has the number of each row.

  // Only a task that has its rows to itself has any, so threads never share one.
  Lookahead* if_any() { return rows ? this : nullptr; }

  SWIN_INLINE void fetch_row() {
    if (!rows) return;
    const float* const row = order ? data + static_cast<size_t>(*order++) * width : data;
    for (size_t i = 0; i < width; i += kPanel) __builtin_prefetch(row + i, 0, 2);
    if (!order) data += width;
    --rows;
  }
};

// The chunk after this one, which the same thread usually takes next.
inline Lookahead rows_after(const float* data, size_t width, Range chunk, size_t total) {
  return {data + chunk.end() * width, width, least(chunk.count, total - chunk.end())};
}

// A slab: the part of a layer that belongs to one group of inputs and a few output columns.
struct Slab {
  size_t steps;
  size_t column;  // in the targets
  const float *scale, *sums;
  const float* bias;  // null after the first group, when the product adds to the output
};

template <class Math>
inline Slab slab_at(const Linear& layer, Range columns, size_t column, size_t group) {
  return {piece(group, kGroupSteps<Math>, layer.steps).count, column - columns.first,
          is<Math, InFloats> ? nullptr : layer.scale + column,
          is<Math, InBytes> ? layer.sums + group * round_up(layer.outputs, kPanel) + column : nullptr,
          group ? nullptr : layer.bias + column};
}

// A column past the end gives the last vector of columns.
template <class Math>
inline const int8_t* weights_at(const Linear& layer, size_t column, size_t group) {
  column = least(column, round_up(layer.outputs, kPanel) - kLanes);
  const size_t step = column / kPanel * layer.steps + group * kGroupSteps<Math>;
  return layer.weight + step * kPanelBytes + column % kPanel * kStepBytes;
}

// The input rows that are multiplied by a slab, from some row on.
struct RowScales {
  const float *scales, *zeros;
  const Target* targets;
};

template <class Math>
inline RowScales scales_at(const QuantisedRows<Math>& input, size_t row, size_t group, const Target* targets) {
  return {input.scales + group * input.rows + row, input.zeros + group * input.rows + row, targets};
}

// Calls for_each_row(write), which must call write(row, sums) with each row's `Vectors` of sums.
template <class Math, size_t Vectors, class ForEachRow>
SWIN_INLINE inline void dequantise(const Slab& slab, const RowScales rows, const ForEachRow& for_each_row) {
  const auto finish = [&](const auto& addend) SWIN_INLINE {
    Floats weight_sums[Vectors] = {}, weight_scales[Vectors] = {};
    SWIN_EACH(v, Vectors) {
      if constexpr (is<Math, InBytes>) weight_sums[v] = load(slab.sums + v * kLanes);
      if constexpr (!is<Math, InFloats>) weight_scales[v] = load(slab.scale + v * kLanes);
    }
    const size_t column = slab.column;
    for_each_row([&](size_t r, const typename Math::Sum* sums) SWIN_INLINE {
      const Floats zero = splat(is<Math, InBytes> ? rows.zeros[r] : 0);
      const Floats scale = splat(is<Math, InFloats> ? 1 : rows.scales[r]);
      const Target target = rows.targets[r];
      SWIN_EACH(v, Vectors) {
        Floats sum = Math::finish(sums[v]);
        // A group's sum is below 2 ** 24, so cancelling the zero point in floats is exact.
        if constexpr (is<Math, InBytes>) sum = fma(zero, weight_sums[v], sum);
        const Floats rest = addend(target, column, v * kLanes);
        store(target.to + column + v * kLanes,
              is<Math, InFloats> ? sum + rest : fma(sum * scale, weight_scales[v], rest));
      }
    });
  };
  const float* const bias = slab.bias;
  if (!bias) {
    finish([](Target t, size_t column, size_t i) { return load(t.to + column + i); });
  } else if (rows.targets->residual) {
    finish([bias](Target t, size_t column, size_t i) { return load(bias + i) + load(t.residual + column + i); });
  } else {
    finish([bias](Target, size_t, size_t i) { return load(bias + i); });
  }
}

}  // namespace
}  // namespace swin
