// The vector layer in the compiler's own vectors, for any little-endian CPU. vector_avx512.h says what each function
// does. A new instruction set starts as a copy of this file.
#pragma once

#include <cstddef>
#include <cstdint>

namespace swin {
namespace {

using Floats = float __attribute__((vector_size(16)));
using Ints = uint32_t __attribute__((vector_size(16)));
using Sums = int32_t __attribute__((vector_size(16)));
constexpr size_t kLanes = 4;

constexpr size_t kTileRows = 4;
constexpr size_t kTileVectors = 4;

template <class Lane>
inline Floats each_lane(const Lane& lane) {
  return Floats{lane(0), lane(1), lane(2), lane(3)};
}

template <class Value>
inline Value unaligned(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

inline Floats splat(float value) { return Floats{value, value, value, value}; }
inline Floats load(const float* from) { return unaligned<Floats>(from); }
inline void store(float* to, Floats v) { __builtin_memcpy(to, &v, sizeof v); }
inline void stream(float* to, Floats v) { store(to, v); }
inline void finish_streaming() {}
inline Floats load_part(const float* from, size_t count) {
  return each_lane([=](size_t i) { return i < count ? from[i] : 0; });
}
inline void store_part(float* to, Floats v, size_t count) {
  for (size_t i = 0; i < count; ++i) to[i] = v[i];
}
inline Floats keep_first(Floats v, size_t count) { return Sums{0, 1, 2, 3} < static_cast<int>(count) ? v : splat(0); }

inline Floats fma(Floats a, Floats b, Floats c) {
#ifdef __FP_FAST_FMAF
  return each_lane([=](size_t i) { return __builtin_fmaf(a[i], b[i], c[i]); });
#else
  return a * b + c;
#endif
}
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats sqrt(Floats v) {
  return each_lane([=](size_t i) { return __builtin_sqrtf(v[i]); });
}
inline Floats nearest(Floats v) {
  return each_lane([=](size_t i) { return __builtin_rintf(v[i]); });
}
inline Floats times_power_of_two(Floats v, Floats exponent) { return Floats(Ints(v) + (Ints(exponent) << 23)); }

inline Floats abs(Floats v) { return Floats(Ints(v) & 0x7FFFFFFF); }
inline Floats higher(Floats a, Floats b) { return Sums(a) > Sums(b) ? a : b; }
inline Floats larger(Floats a, Floats b) { return Ints(a) > Ints(b) ? a : b; }

inline Floats even_lanes(Floats a, Floats b) { return Floats{a[0], a[2], b[0], b[2]}; }
inline Floats odd_lanes(Floats a, Floats b) { return Floats{a[1], a[3], b[1], b[3]}; }

inline Ints load_quads(const int8_t* from) { return unaligned<Ints>(from); }
inline Ints splat_quad(const uint8_t* from) { return Ints{} + unaligned<uint32_t>(from); }
inline Floats to_floats(Sums v) { return __builtin_convertvector(v, Floats); }

// Rounds a value that is far below 2 ** 22, into the low bits of each lane.
inline Ints low_bits(Floats v) { return Ints(v + splat(0x1.8p23f)); }

inline void store_bytes(uint8_t* to, const Floats (&v)[4]) {
  for (const Floats& part : v) {
    const Ints bytes = low_bits(min(splat(255), max(splat(0), part)));
    for (size_t i = 0; i < kLanes; ++i) *to++ = static_cast<uint8_t>(bytes[i]);
  }
}

inline Floats pair_up(Floats a, Floats b) { return Floats((low_bits(a) & 0xFFFF) | low_bits(b) << 16); }

// The signed field of each lane that has this many bits and starts at this one. Sums of these wrap, as x86's do.
inline Ints field(Ints v, int first, int bits) { return Ints(Sums(v << (32 - bits - first)) >> (32 - bits)); }

inline Sums add_pair_dot(Sums sums, Floats a, Floats b) {
  const Ints left = Ints(a), right = Ints(b);
  return Sums(Ints(sums) + field(left, 0, 16) * field(right, 0, 16) + field(left, 16, 16) * field(right, 16, 16));
}
constexpr size_t kDotQuads = 1;
constexpr float kActivationSteps = 255;
inline Sums add_dot(Sums sums, const Ints* activations, const Ints* weights) {
  for (int bit = 0; bit < 32; bit += 8) sums += Sums((*activations >> bit & 0xFF) * field(*weights, bit, 8));
  return sums;
}

}  // namespace
}  // namespace swin
