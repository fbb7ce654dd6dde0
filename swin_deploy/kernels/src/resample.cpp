// One pass of an antialiased resize of 8-bit pictures, in AVX2. images/antialias.py makes the weights.
//
// A pass resamples each row and writes it as a column, so a second pass resamples the other axis and turns the
// picture back. A pixel has four bytes.
#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace {

constexpr size_t kPixel = 4, kCacheLine = 64;
// Rows that are resampled together. A vector holds two neighbouring pixels of row i, and the same two of row i + 4.
constexpr size_t kRows = 8, kVectors = kRows / 2;
constexpr int kFractionBits = 22;

// Four pixels of two rows as two vectors of 16-bit values, with each channel of a pixel beside that of the next.
inline void widen(const uint8_t* upper, const uint8_t* lower, __m256i* pairs) {
  const __m128i order = _mm_setr_epi8(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, 3, -1, 7, -1);
  const __m256i first = _mm256_broadcastsi128_si256(order);
  const __m256i second = _mm256_add_epi16(first, _mm256_set1_epi16(2 * kPixel));
  const __m256i bytes = _mm256_set_m128i(_mm_loadu_si128(reinterpret_cast<const __m128i*>(lower)),
                                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(upper)));
  pairs[0] = _mm256_shuffle_epi8(bytes, first);
  pairs[kVectors] = _mm256_shuffle_epi8(bytes, second);
}

void widen_rows(const uint8_t* upper, const uint8_t* lower, size_t width, __m256i* pairs) {
  size_t x = 0;
  for (; x + 4 <= width; x += 4) widen(upper + x * kPixel, lower + x * kPixel, pairs + x / 2 * kVectors);
  uint8_t rest[2][4 * kPixel] = {};
  std::memcpy(rest[0], upper + x * kPixel, (width - x) * kPixel);
  std::memcpy(rest[1], lower + x * kPixel, (width - x) * kPixel);
  widen(rest[0], rest[1], pairs + x / 2 * kVectors);
}

// One pixel of each of the rows. A weight has 24 bits, so its low and its high half are multiplied apart.
inline __m256i blend(const __m256i* pairs, const int32_t* weights, size_t count) {
  __m256i low[kVectors], high[kVectors];
  for (size_t v = 0; v < kVectors; ++v) {
    low[v] = _mm256_set1_epi32(1 << (kFractionBits - 1));
    high[v] = _mm256_setzero_si256();
  }
  for (size_t pair = 0; pair < count; ++pair) {
    const __m256i low_halves = _mm256_set1_epi32(weights[2 * pair]);
    const __m256i high_halves = _mm256_set1_epi32(weights[2 * pair + 1]);
    for (size_t v = 0; v < kVectors; ++v) {
      low[v] = _mm256_add_epi32(low[v], _mm256_madd_epi16(pairs[pair * kVectors + v], low_halves));
      high[v] = _mm256_add_epi32(high[v], _mm256_madd_epi16(pairs[pair * kVectors + v], high_halves));
    }
  }
  __m256i sums[kVectors];
  for (size_t v = 0; v < kVectors; ++v) {
    sums[v] = _mm256_srai_epi32(_mm256_add_epi32(low[v], _mm256_slli_epi32(high[v], 16)), kFractionBits);
  }
  return _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[3]));
}

}  // namespace

// Output i blends `pairs` pairs of pixels, from the pair starts[i] on. It is written to row i of `target`, which must
// have room for `rows` pixels rounded up to a multiple of 8. Strides are in bytes. Returns 0 if memory ran out.
extern "C" __attribute__((visibility("default"))) int swin_deploy_resample_rows(
    const uint8_t* source, size_t source_stride, size_t rows, size_t width, const int32_t* starts,
    const int32_t* weights, size_t outputs, size_t pairs, uint8_t* target, size_t target_stride) {
  void* const memory = std::aligned_alloc(64, (width / 2 + 2) * kVectors * sizeof(__m256i));
  if (!memory) return 0;
  __m256i* const widened = static_cast<__m256i*>(memory);
  const auto row = [&](size_t y) { return source + (y < rows ? y : rows - 1) * source_stride; };
  for (size_t top = 0; top < rows; top += kRows) {
    for (size_t v = 0; v < kVectors; ++v) widen_rows(row(top + v), row(top + kVectors + v), width, widened + v);
    size_t fetched = 0;
    for (size_t i = 0; i < outputs; ++i) {
      // The next rows come from memory while these are blended.
      for (; fetched < (starts[i] + pairs) * 2 * kPixel; fetched += kCacheLine) {
        for (size_t y = 0; y < kRows; ++y) __builtin_prefetch(row(top + kRows + y) + fetched, 0, 2);
      }
      const __m256i pixels = blend(widened + starts[i] * kVectors, weights + 2 * pairs * i, pairs);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(target + i * target_stride + top * kPixel), pixels);
    }
  }
  std::free(memory);
  return 1;
}
