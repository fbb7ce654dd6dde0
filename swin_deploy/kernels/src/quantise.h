// Activations as unsigned bytes. Each token has its own scale and zero point for every kGroup channels,
// so its result cannot depend on any other token.
#pragma once

#include "lanes.h"
#include "norm.h"

namespace swin {
namespace {

struct QuantisedRows {
  uint8_t* bytes;
  float* scales;  // [groups][rows]
  float* zeros;   // [groups][rows], negated
  size_t stride, rows;
};

inline QuantisedRows scratch_quantised(Slot slot, size_t rows, size_t width) {
  const size_t stride = round_up(width, 64) | 64;  // an odd number of lines spreads rows over cache sets
  const size_t entries = ceil_div(width, kGroup) * rows;
  auto* bytes = static_cast<uint8_t*>(scratch(slot, rows * stride + 2 * entries * sizeof(float)));
  auto* scales = reinterpret_cast<float*>(bytes + rows * stride);
  return {bytes, scales, scales + entries, stride, rows};
}

constexpr auto kUnchanged = [](size_t) { return [](size_t, size_t, Strip&) {}; };

// Quantises some columns of a block, as one group of the rows of `to` that start at `row`.
// transform(first) gives the function that changes the strip which starts at that row of the block.
template <class Transform>
inline void quantise_group(const RowBlock& block, Range columns, const Transform& transform, QuantisedRows to,
                           size_t row, size_t group) {
  alignas(64) float staged[kLanes * kGroup];
  const size_t stride = round_up(columns.count, 4 * kLanes);
  Floats lows[kLanes], highs[kLanes];
  for (size_t first = 0; first < kLanes; first += kStrip) {
    Strip low, high, v;
    SWIN_EACH(r, kStrip) low[r] = splat(-0.0f), high[r] = splat(0);
    const auto change = transform(first);
    for_vectors(first < block.count ? columns.count : 0, [&](size_t i, size_t n) SWIN_INLINE {
      block.read(first, columns.first + i, n, v);
      change(columns.first + i, n, v);
      SWIN_EACH(r, kStrip) {
        store(staged + (first + r) * stride + i, v[r]);
        low[r] = larger(low[r], v[r]);
        high[r] = higher(high[r], v[r]);
      }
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
    uint8_t* const bytes = to.bytes + (row + r) * to.stride + group * kGroup;
    // Bytes past the width are arbitrary; their weights are zero.
    for (size_t i = 0; i < stride; i += 4 * kLanes) {
      Floats steps[4];
      SWIN_EACH(v, 4) steps[v] = fma(load(values + i + v * kLanes), inverse, zero);
      store_bytes(bytes + i, steps);
    }
  }
}

// Gathers a branch's input, normalises it if there is a norm before it, and quantises it. source(row, spare) gives
// the token, which it may assemble in `spare`, or null for padding, which is zero after the norm.
template <class Source>
inline void quantise_input(const Source& source, size_t width, const Norm& norm, QuantisedRows to, Range rows) {
  const Matrix spare = scratch_matrix(Slot::kTask, kLanes, width);
  for (size_t first = rows.first; first < rows.end(); first += kLanes) {
    bool padding[kLanes];
    const RowBlock block(least(kLanes, rows.end() - first), [&](size_t r) {
      const float* const token = source(first + r, spare[r]);
      padding[r] = !token;
      return token ? token : static_cast<float*>(__builtin_memset(spare[r], 0, width * sizeof(float)));
    });
    const auto quantise = [&](const auto& transform) {
      for (size_t group = 0; group * kGroup < width; ++group) {
        quantise_group(block, piece(group, kGroup, width), transform, to, first, group);
        for (size_t r = 0; r < block.count; ++r) {
          const size_t entry = group * to.rows + first + r;
          if (padding[r]) to.scales[entry] = to.zeros[entry] = 0;
        }
      }
    };
    if (norm.after) {
      quantise(kUnchanged);
    } else {
      quantise([normaliser = Normaliser(block, width, norm)](size_t r) SWIN_INLINE { return normaliser.strip(r); });
    }
  }
}

// Quantises one group of channels of some rows. `from` holds only that group and those rows.
template <class Transform>
inline void quantise_rows(Matrix from, size_t width, const Transform& transform, QuantisedRows to, Range rows,
                          size_t group) {
  for (size_t first = 0; first < rows.count; first += kLanes) {
    const RowBlock block(least(kLanes, rows.count - first), [&](size_t r) { return from[first + r]; });
    quantise_group(block, {0, width}, transform, to, rows.first + first, group);
  }
}

}  // namespace
}  // namespace swin
