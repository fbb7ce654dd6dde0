// The vector layer for AVX2 with FMA, with or without VNNI. vector_avx512.h says what each function does.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

namespace swin {
namespace {

using Floats = __m256;
using Ints = __m256i;
using Sums = int32_t __attribute__((vector_size(32)));
constexpr size_t kLanes = 8;

// Tile sizes that fill the 16 registers.
constexpr size_t kTileRows = 5;
constexpr size_t kTileVectors = 2;

inline Ints first_lanes(size_t count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

inline Floats splat(float value) { return _mm256_set1_ps(value); }
inline Floats load(const float* from) { return _mm256_loadu_ps(from); }
inline void store(float* to, Floats v) { _mm256_storeu_ps(to, v); }
inline void stream(float* to, Floats v) { _mm256_stream_ps(to, v); }
inline void finish_streaming() { _mm_sfence(); }
// Lane by lane: masked moves are slow on AMD, and emulators fault on the lanes that are masked off.
inline Floats load_part(const float* from, size_t count) {
  Floats v = _mm256_setzero_ps();
  for (size_t i = 0; i < count; ++i) v[i] = from[i];
  return v;
}
inline void store_part(float* to, Floats v, size_t count) {
  for (size_t i = 0; i < count; ++i) to[i] = v[i];
}
inline Floats keep_first(Floats v, size_t count) { return _mm256_and_ps(v, _mm256_castsi256_ps(first_lanes(count))); }

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats sqrt(Floats v) { return _mm256_sqrt_ps(v); }
inline Floats nearest(Floats v) { return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
inline Floats times_power_of_two(Floats v, Floats exponent) {
  return Floats(_mm256_add_epi32(Ints(v), _mm256_slli_epi32(Ints(exponent), 23)));
}

inline Floats abs(Floats v) { return _mm256_andnot_ps(splat(-0.0f), v); }
inline Floats higher(Floats a, Floats b) { return Floats(_mm256_max_epi32(Ints(a), Ints(b))); }
inline Floats larger(Floats a, Floats b) { return Floats(_mm256_max_epu32(Ints(a), Ints(b))); }

inline Floats swap_middle_pairs(Floats v) { return _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(v), 0xD8)); }
inline Floats even_lanes(Floats a, Floats b) { return swap_middle_pairs(_mm256_shuffle_ps(a, b, 0x88)); }
inline Floats odd_lanes(Floats a, Floats b) { return swap_middle_pairs(_mm256_shuffle_ps(a, b, 0xDD)); }

inline Ints load_quads(const int8_t* from) { return _mm256_loadu_si256(reinterpret_cast<const Ints*>(from)); }
inline Ints splat_quad(const uint8_t* from) { return _mm256_broadcastd_epi32(_mm_loadu_si32(from)); }
inline Floats to_floats(Sums v) { return __builtin_convertvector(v, Floats); }

inline void store_bytes(uint8_t* to, const Floats (&v)[4]) {
  const Ints front = _mm256_packs_epi32(_mm256_cvtps_epi32(v[0]), _mm256_cvtps_epi32(v[1]));
  const Ints back = _mm256_packs_epi32(_mm256_cvtps_epi32(v[2]), _mm256_cvtps_epi32(v[3]));
  const Ints order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  _mm256_storeu_si256(reinterpret_cast<Ints*>(to),
                      _mm256_permutevar8x32_epi32(_mm256_packus_epi16(front, back), order));
}

inline Floats pair_up(Floats a, Floats b) {
  return Floats(_mm256_blend_epi16(_mm256_cvtps_epi32(a), _mm256_slli_epi32(_mm256_cvtps_epi32(b), 16), 0xAA));
}

// AVX-512 VNNI has the same two instructions in another encoding, which is how a CPU without AVX-VNNI tests this.
#if defined(__AVXVNNI__) || defined(__AVX512VNNI__)
inline Sums add_pair_dot(Sums sums, Floats a, Floats b) {
  return Sums(_mm256_dpwssd_epi32(Ints(sums), Ints(a), Ints(b)));
}
constexpr size_t kDotQuads = 1;
constexpr float kActivationSteps = 255;
inline Sums add_dot(Sums sums, const Ints* activations, const Ints* weights) {
  return Sums(_mm256_dpbusd_epi32(Ints(sums), activations[0], weights[0]));
}
#else
inline Sums add_pair_dot(Sums sums, Floats a, Floats b) { return sums + Sums(_mm256_madd_epi16(Ints(a), Ints(b))); }
constexpr size_t kDotQuads = 2;
constexpr float kActivationSteps = 185;
inline Sums add_dot(Sums sums, const Ints* activations, const Ints* weights) {
  const Ints words = _mm256_add_epi16(_mm256_maddubs_epi16(activations[0], weights[0]),
                                      _mm256_maddubs_epi16(activations[1], weights[1]));
  return sums + Sums(_mm256_madd_epi16(words, _mm256_set1_epi16(1)));
}
#endif

}  // namespace
}  // namespace swin
