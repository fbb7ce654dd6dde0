// 16-bit products in AMX's byte tiles. A value is 256 * high + low, with both bytes signed.
//
// Of the four products of bytes, low times low is left out: it is 80 dB below the result. A group of inputs is stored
// as its high bytes and then its low ones, and a group of weights the other way round. So one run over both sums the
// two mixed products, and a run of half the length sums high times high.
#pragma once

#include "arithmetic.h"

namespace swin {
namespace {

struct InHalves {
  struct Sum {
    Sums highs, mixed;
  };
  using InScores = InPairs;
  using InMixing = InPairs;
  static constexpr size_t kInputs = 2, kGroupInputs = kGroup;
  static Floats finish(const Sum& sum) {
    return fma(to_floats(sum.highs), splat(65536), to_floats(sum.mixed) * splat(256));
  }

  // The largest value has the high byte 127. A tile's sums cannot overflow, so no norm needs a bound.
  static Floats step(Floats peak, Floats) {
    const Floats step = peak * splat(1 / 32638.0f);
    return max(splat(1e-20f), fma(step, splat(0), step));  // Integers cannot hold NaN or infinity, so the step is NaN.
  }

  template <class Weights>
  static void store_weights(float* to, size_t steps, const Weights& weights) {
    for (size_t first = 0; first < steps; first += kGroupSteps<InHalves>) {
      const size_t half = least(steps - first, kGroupSteps<InHalves>) / 2;
      for (size_t quad = 0; quad < half; ++quad) {
        Ints lows = _mm512_setzero_si512(), highs = lows;
        SWIN_EACH(i, kQuad) {
          const Ints value = _mm512_cvtps_epi32(weights(first * kInputs + quad * kQuad + i));
          const Ints high = _mm512_srai_epi32(_mm512_add_epi32(value, _mm512_set1_epi32(128)), 8);
          lows = _mm512_or_si512(_mm512_srli_epi32(lows, 8), _mm512_slli_epi32(value, 24));
          highs = _mm512_or_si512(_mm512_srli_epi32(highs, 8), _mm512_slli_epi32(high, 24));
        }
        store(to + (first + quad) * kPanel, Floats(lows));
        store(to + (first + half + quad) * kPanel, Floats(highs));
      }
    }
  }

  static void store_inputs(uint8_t* to, const float* values, size_t count, Floats inverse) {
    // In each quarter, the four high bytes of each source come first, and then its four low ones.
    const Ints apart = _mm512_broadcast_i32x4(_mm_setr_epi8(1, 3, 5, 7, 9, 11, 13, 15, 0, 2, 4, 6, 8, 10, 12, 14));
    const Ints order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    const Ints half = _mm512_set1_epi16(128);
    for (size_t i = 0; i < count; i += 2 * kLanes) {
      const Ints words = _mm512_packs_epi32(_mm512_cvtps_epi32(load(values + i) * inverse),
                                            _mm512_cvtps_epi32(load(values + i + kLanes) * inverse));
      // Adding 128 rounds the high byte, and flipping that bit again restores the low one.
      const Ints rounded = _mm512_xor_si512(_mm512_add_epi16(words, half), half);
      const Ints bytes = _mm512_permutexvar_epi32(order, _mm512_shuffle_epi8(rounded, apart));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + i), _mm512_castsi512_si256(bytes));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + count + i), _mm512_extracti64x4_epi64(bytes, 1));
    }
  }
};

}  // namespace
}  // namespace swin
