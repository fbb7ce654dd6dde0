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

// Quantises one group of channels of some rows. `from` holds only that group and those rows, and is first
// replaced by transform(from).
template <class Transform>
inline void quantise_group(Matrix from, size_t width, const Transform& transform, QuantisedRows to, Range rows,
                           size_t group) {
  for (size_t first = 0; first < rows.count; first += kLanes) {
    const size_t count = least(kLanes, rows.count - first), row = rows.first + first;
    Floats lows[kLanes], highs[kLanes];
    for (size_t r = 0; r < kLanes; ++r) {
      Floats low = splat(0), high = splat(0), poison = splat(0);
      if (r < count) {
        float* const values = from[first + r];
        for_vectors(width, [&](size_t i, size_t n) {
          const Floats v = transform(values + i, n);
          low = min(low, v);
          high = max(high, v);
          poison = fma(v, splat(0), poison);
        });
      }
      lows[r] = low;
      // Bytes cannot hold NaN and max would drop it, so it travels as an infinite range and ends as a NaN scale.
      highs[r] = min(high + poison, splat(__builtin_inff()));
    }
    const Floats low = reduce_each(lows, [](Floats a, Floats b) { return min(a, b); });
    const Floats high = reduce_each(highs, [](Floats a, Floats b) { return max(a, b); });
    const Floats scale = max(splat(1e-20f), fma(high, splat(0), (high - low) * splat(1 / kActivationSteps)));
    float inverses[kLanes], zeros[kLanes];
    store(inverses, splat(1) / scale);
    // A whole zero point keeps zero exact, which GELU's many near-zero outputs need.
    store(zeros, nearest(-low * load(inverses)));
    store(to.scales + group * to.rows + row, scale, count);
    store(to.zeros + group * to.rows + row, -load(zeros), count);

    for (size_t r = 0; r < count; ++r) {
      const Floats inverse = splat(inverses[r]), zero = splat(zeros[r]);
      const float* const values = from[first + r];
      uint8_t* const bytes = to.bytes + (row + r) * to.stride + group * kGroup;
      // Bytes past the width are arbitrary; their weights are zero.
      for (size_t i = 0; i < width; i += 2 * kLanes) {
        store_bytes(bytes + i, fma(load(values + i), inverse, zero), fma(load(values + i + kLanes), inverse, zero));
      }
    }
  }
}

// Quantises whole rows. `from` is scratch, and holds only those rows.
inline void quantise_rows(Matrix from, size_t width, QuantisedRows to, Range rows) {
  for (size_t group = 0; group * kGroup < width; ++group) {
    const Range columns = piece(group, kGroup, width);
    const auto unchanged = [](const float* values, size_t n) { return load(values, n); };
    quantise_group(from.from(0, columns.first), columns.count, unchanged, to, rows, group);
  }
}

// Gathers a branch's input, normalises it if the model is V1, and quantises it. source(row, spare) gives the
// token, which it may assemble in `spare`, or null for padding, which is zero after the norm.
template <class Source>
inline void quantise_input(const Source& source, size_t width, const Norm& norm, QuantisedRows to, Range rows) {
  const Matrix staged = scratch_matrix(Slot::kTask, kLanes, width);
  for (size_t first = rows.first; first < rows.end(); first += kLanes) {
    const size_t count = least(kLanes, rows.end() - first);
    const float* tokens[kLanes];
    for (size_t r = 0; r < count; ++r) {
      const float* const token = tokens[r] = source(first + r, staged[r]);
      if (token && !norm.after) continue;
      for_vectors(width, [&](size_t i, size_t n) { store(staged[r] + i, token ? load(token + i, n) : splat(0)); });
    }
    if (!norm.after) {
      normalise(tokens, count, width, norm, [=](size_t r, size_t i, Floats v, size_t) { store(staged[r] + i, v); });
    }
    quantise_rows(staged, width, to, {first, count});
  }
}

}  // namespace
}  // namespace swin
