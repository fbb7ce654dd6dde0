// Activations as a product reads them. As integers, each token has its own scale for every group of channels, so
// its result cannot depend on any other token.
#pragma once

#include "arithmetic.h"
#include "norm.h"

namespace swin {
namespace {

template <class Math>
struct QuantisedRows {
  uint8_t* bytes;
  float* scales;  // [groups][rows]; not for floats
  float* zeros;   // [groups][rows], negated; only for bytes
  size_t stride, rows;

  uint8_t* at(size_t row, size_t group) const { return bytes + row * stride + group * kGroupSteps<Math> * kStepBytes; }
};

template <class Math>
inline QuantisedRows<Math> scratch_quantised(Slot slot, size_t rows, size_t width) {
  // An odd number of cache lines spreads rows over cache sets.
  const size_t stride = round_up(width * kStepBytes / Math::kInputs, 64) | 64;
  const size_t entries = ceil_div(width, Math::kGroupInputs) * rows;
  auto* bytes = static_cast<uint8_t*>(scratch(slot, rows * stride + 2 * entries * sizeof(float)));
  auto* scales = reinterpret_cast<float*>(bytes + rows * stride);
  return {bytes, scales, scales + entries, stride, rows};
}

constexpr auto kUnchanged = [](size_t) { return [](size_t, size_t, Strip&) {}; };

// Calls visit(row of the strip, offset, values) over some columns of the strip that starts at row `first`.
// transform(first) gives the function that changes that strip.
template <class Transform, class Visit>
SWIN_INLINE inline void visit_strip(const RowBlock& block, size_t first, Range columns, const Transform& transform,
                                    const Visit& visit) {
  const auto change = transform(first);
  for_vectors(first < block.count ? columns.count : 0, [&](size_t i, size_t n) SWIN_INLINE {
    Strip v;
    block.read(first, columns.first + i, n, v);
    change(columns.first + i, n, v);
    SWIN_EACH(r, kStrip) visit(r, i, v[r]);
  });
}

// Each of these stores some columns of a block, as one group of the rows of `to` that start at `row`.
// What lands past the width is arbitrary; its weights are zero.
template <class Transform>
inline void quantise_group(const RowBlock& block, Range columns, const Transform& transform, QuantisedRows<InFloats> to,
                           size_t row, size_t group) {
  for (size_t first = 0; first < block.count; first += kStrip) {
    float* rows[kStrip];
    SWIN_EACH(r, kStrip) rows[r] = reinterpret_cast<float*>(to.at(row + least(first + r, block.count - 1), group));
    visit_strip(block, first, columns, transform,
                [&](size_t r, size_t i, Floats v) SWIN_INLINE { store(rows[r] + i, v); });
  }
}

// This one is for both forms of 16 bits.
template <class Math, class Transform>
inline void quantise_group(const RowBlock& block, Range columns, const Transform& transform, QuantisedRows<Math> to,
                           size_t row, size_t group) {
  alignas(64) float staged[kLanes * Math::kGroupInputs];
  const size_t stride = round_up(columns.count, 2 * kLanes);
  Floats peaks[kLanes], squares[kLanes];
  for (size_t first = 0; first < kLanes; first += kStrip) {
    Strip peak{}, square{};
    visit_strip(block, first, columns, transform, [&](size_t r, size_t i, Floats v) SWIN_INLINE {
      store(staged + (first + r) * stride + i, v);
      peak[r] = larger(peak[r], abs(v));
      square[r] = fma(v, v, square[r]);
    });
    SWIN_EACH(r, kStrip) peaks[first + r] = peak[r], squares[first + r] = square[r];
  }
  const Floats step = Math::step(reduce_each(peaks, larger), sum_each(squares));
  float inverses[kLanes];
  store(inverses, splat(1) / step);
  store(to.scales + group * to.rows + row, step, block.count);

  for (size_t r = 0; r < block.count; ++r) {
    Math::store_inputs(to.at(row + r, group), staged + r * stride, stride, splat(inverses[r]));
  }
}

template <class Transform>
inline void quantise_group(const RowBlock& block, Range columns, const Transform& transform, QuantisedRows<InBytes> to,
                           size_t row, size_t group) {
  alignas(64) float staged[kLanes * kGroup];
  const size_t stride = round_up(columns.count, 4 * kLanes);
  Floats lows[kLanes], highs[kLanes];
  for (size_t first = 0; first < kLanes; first += kStrip) {
    Strip low, high;
    SWIN_EACH(r, kStrip) low[r] = splat(-0.0f), high[r] = splat(0);
    visit_strip(block, first, columns, transform, [&](size_t r, size_t i, Floats v) SWIN_INLINE {
      store(staged + (first + r) * stride + i, v);
      low[r] = larger(low[r], v);
      high[r] = higher(high[r], v);
    });
    SWIN_EACH(r, kStrip) lows[first + r] = low[r], highs[first + r] = high[r];
  }
  const Floats low = reduce_each(lows, larger), range = reduce_each(highs, higher) - low;
  // Bytes cannot hold NaN or infinity, so either makes the scale NaN.
  const Floats scale = max(splat(1e-20f), fma(range, splat(0), range * splat(1 / kActivationSteps)));
  float inverses[kLanes], zeros[kLanes];
  store(inverses, splat(1) / scale);
  // A whole zero point keeps zero exact, which GELU's many near-zero outputs need.
  store(zeros, nearest(-low * load(inverses)));
  store(to.scales + group * to.rows + row, scale, block.count);
  store(to.zeros + group * to.rows + row, -load(zeros), block.count);

  for (size_t r = 0; r < block.count; ++r) {
    const Floats inverse = splat(inverses[r]), zero = splat(zeros[r]);
    const float* const values = staged + r * stride;
    uint8_t* const bytes = to.at(row + r, group);
    for (size_t i = 0; i < stride; i += 4 * kLanes) {
      Floats steps[4];
      SWIN_EACH(v, 4) steps[v] = fma(load(values + i + v * kLanes), inverse, zero);
      store_bytes(bytes + i, steps);
    }
  }
}

// Stores a block, which holds these `channels` of the rows of `to` that start at `row`. They start at a group.
template <class Math, class Transform>
__attribute__((noinline)) void quantise_block(const RowBlock& block, Range channels, const Transform& transform,
                                              QuantisedRows<Math> to, size_t row) {
  constexpr size_t size = Math::kGroupInputs;
  for (size_t group = 0; group * size < channels.count; ++group) {
    quantise_group(block, piece(group, size, channels.count), transform, to, row, channels.first / size + group);
  }
}

// Gathers a branch's input, normalises it if there is a norm before it, and quantises it. source(row, spare) gives
// the token, which it may assemble in `spare`.
template <class Math, class Source>
inline void quantise_input(const Source& source, size_t width, const Norm& norm, QuantisedRows<Math> to, Range rows) {
  const Matrix spare = scratch_matrix(Slot::kTask, kLanes, width);
  for (size_t first = rows.first; first < rows.end(); first += kLanes) {
    const RowBlock block(least(kLanes, rows.end() - first), [&](size_t r) { return source(first + r, spare[r]); });
    if (norm.after || !norm.gain) {
      quantise_block(block, {0, width}, kUnchanged, to, first);
    } else {
      quantise_block(block, {0, width}, Normaliser(block, width, norm, is<Math, InFloats>), to, first);
    }
  }
}

// source(row) gives those channels of a row.
template <class Math, class Source, class Transform>
inline void quantise_rows(const Source& source, Range channels, const Transform& transform, QuantisedRows<Math> to,
                          Range rows) {
  for (size_t first = rows.first; first < rows.end(); first += kLanes) {
    const RowBlock block(least(kLanes, rows.end() - first), [&](size_t r) { return source(first + r); });
    quantise_block(block, channels, transform, to, first);
  }
}

}  // namespace
}  // namespace swin
