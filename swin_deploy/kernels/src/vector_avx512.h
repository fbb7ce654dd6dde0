// The vector layer for AVX-512, with or without VNNI. Floats also take + - * and /.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

namespace swin {
namespace {

using Floats = __m512;
using Ints = __m512i;
// Accumulators have their own type: converting from __m512i makes GCC keep two copies of each, and spill.
using Sums = int32_t __attribute__((vector_size(64)));
constexpr size_t kLanes = 16;

// Tile sizes that fill the 32 registers. Seven rows divide a 7x7 window.
constexpr size_t kTileRows = 7;
constexpr size_t kTileVectors = 3;

inline __mmask16 first_lanes(size_t count) { return static_cast<__mmask16>((1u << count) - 1); }

inline Floats splat(float value) { return _mm512_set1_ps(value); }
inline Floats load(const float* from) { return _mm512_loadu_ps(from); }
inline void store(float* to, Floats v) { _mm512_storeu_ps(to, v); }
// An aligned store that passes by the cache. `finish_streaming` makes such stores visible to other threads.
inline void stream(float* to, Floats v) { _mm512_stream_ps(to, v); }
inline void finish_streaming() { _mm_sfence(); }
// Only the first `count` lanes are touched; the others load as zero.
inline Floats load_part(const float* from, size_t count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
inline void store_part(float* to, Floats v, size_t count) { _mm512_mask_storeu_ps(to, first_lanes(count), v); }
inline Floats keep_first(Floats v, size_t count) { return _mm512_maskz_mov_ps(first_lanes(count), v); }

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
// If either is NaN, these give b.
inline Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
inline Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats sqrt(Floats v) { return _mm512_sqrt_ps(v); }
inline Floats nearest(Floats v) { return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
// The exponent is a whole number in the low bits of a float, and the result must be a normal float.
inline Floats times_power_of_two(Floats v, Floats exponent) {
  return Floats(_mm512_add_epi32(Ints(v), _mm512_slli_epi32(Ints(exponent), 23)));
}

inline Floats abs(Floats v) { return _mm512_abs_ps(v); }
// These compare bits, so that NaN counts as beyond infinity on the side of its sign. `higher` needs one of its
// arguments to have a plus sign. `larger` gives the larger in size, and prefers any minus sign to a plus.
inline Floats higher(Floats a, Floats b) { return Floats(_mm512_max_epi32(Ints(a), Ints(b))); }
inline Floats larger(Floats a, Floats b) { return Floats(_mm512_max_epu32(Ints(a), Ints(b))); }

// The even, or the odd, lanes of a and then those of b.
inline Floats even_lanes(Floats a, Floats b) {
  return _mm512_permutex2var_ps(a, _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30), b);
}
inline Floats odd_lanes(Floats a, Floats b) {
  return _mm512_permutex2var_ps(a, _mm512_setr_epi32(1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31), b);
}

inline Ints load_quads(const int8_t* from) { return _mm512_loadu_si512(from); }
inline Ints splat_quad(const uint8_t* from) { return _mm512_broadcastd_epi32(_mm_loadu_si32(from)); }
inline Floats to_floats(Sums v) { return __builtin_convertvector(v, Floats); }

// Rounds four vectors and stores them as saturated bytes.
inline void store_bytes(uint8_t* to, const Floats (&v)[4]) {
  const Ints front = _mm512_packs_epi32(_mm512_cvtps_epi32(v[0]), _mm512_cvtps_epi32(v[1]));
  const Ints back = _mm512_packs_epi32(_mm512_cvtps_epi32(v[2]), _mm512_cvtps_epi32(v[3]));
  const Ints order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  _mm512_storeu_si512(to, _mm512_permutexvar_epi32(order, _mm512_packus_epi16(front, back)));
}

// Rounds a and b into the two int16 halves of each lane. The result is typed as Floats only to be moved.
inline Floats pair_up(Floats a, Floats b) {
  return Floats(
      _mm512_mask_blend_epi16(0xAAAAAAAA, _mm512_cvtps_epi32(a), _mm512_slli_epi32(_mm512_cvtps_epi32(b), 16)));
}

// add_pair_dot adds to each lane the dot product of two pairs.
//
// add_dot adds to each lane the dot product of kDotQuads quads of unsigned and signed bytes. Activations span
// kActivationSteps steps, and rounding the zero point may add one more.
#ifdef __AVX512VNNI__
inline Sums add_pair_dot(Sums sums, Floats a, Floats b) {
  return Sums(_mm512_dpwssd_epi32(Ints(sums), Ints(a), Ints(b)));
}
constexpr size_t kDotQuads = 1;
constexpr float kActivationSteps = 255;
inline Sums add_dot(Sums sums, const Ints* activations, const Ints* weights) {
  return Sums(_mm512_dpbusd_epi32(Ints(sums), activations[0], weights[0]));
}
#else
inline Sums add_pair_dot(Sums sums, Floats a, Floats b) { return sums + Sums(_mm512_madd_epi16(Ints(a), Ints(b))); }
// Adding two quads while they are still int16 takes five instructions for six. That cannot overflow, because
// exporters/packing.py keeps the four weights of an int16 within 176, and 186 * 176 < 2 ** 15.
constexpr size_t kDotQuads = 2;
constexpr float kActivationSteps = 185;
inline Sums add_dot(Sums sums, const Ints* activations, const Ints* weights) {
  const Ints words = _mm512_add_epi16(_mm512_maddubs_epi16(activations[0], weights[0]),
                                      _mm512_maddubs_epi16(activations[1], weights[1]));
  return sums + Sums(_mm512_madd_epi16(words, _mm512_set1_epi16(1)));
}
#endif

}  // namespace
}  // namespace swin
