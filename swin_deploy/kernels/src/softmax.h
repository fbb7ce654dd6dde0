// A softmax that runs over one block of keys after another, so that the scores never leave the first-level cache.
//
// Scores are kept as [key][query], with queries in the vector lanes, so it needs no horizontal sums. Weights replace
// them as [step of keys][query], relative to the block's highest score.
#pragma once

#include "head_operands.h"

namespace swin {
namespace {

// A block is a tile of queries, plus one more if exactly one would be left over.
constexpr size_t kScoreStride = kTileColumns + kLanes;
constexpr float kNoScore = -__builtin_inff();

// For N scores that are `below` the highest, the weight is `fraction * power`, and the highest has kWeightSteps. It is
// within a relative 1e-7 in floats, 1e-4 in pairs and 2e-3 in bytes. The N chains of dependent instructions run in
// step, to hide their latency.
//
// As a whole number, `below` has its octaves and the rest where a float has its exponent and its fraction, so two masks
// split it. The floor of 2 ** -64 keeps clear of slow subnormals.
template <class Math, size_t N>
SWIN_INLINE inline void exponentials(const Floats (&below)[N], Floats (&fraction)[N], Floats (&power)[N]) {
  constexpr int32_t kFractionBits = 0x007FFFFF, kBitsOfOne = 0x3F800000;
  constexpr float top = kWeightSteps<Math>;
  Sums bits[N];
  Floats x[N];  // From 1 to 2. Each polynomial gives 2 ** (1 - x).
  SWIN_EACH(i, N) x[i] = min(below[i], splat(64 * kOctave));
  SWIN_EACH(i, N) bits[i] = __builtin_convertvector(x[i], Sums);
  SWIN_EACH(i, N) power[i] = Floats(~bits[i] & kBitsOfOne);
  SWIN_EACH(i, N) x[i] = Floats((bits[i] & kFractionBits) | kBitsOfOne);
  const auto add_term = [&](float coefficient) SWIN_INLINE {
    SWIN_EACH(i, N) fraction[i] = fma(fraction[i], x[i], splat(coefficient * top));
  };
  const auto evaluate = [&](float first, auto... others) SWIN_INLINE {
    SWIN_EACH(i, N) fraction[i] = splat(first * top);
    (add_term(others), ...);
  };
  if constexpr (is<Math, InFloats>) {
    SWIN_EACH(i, N) x[i] -= splat(1.5f);
    evaluate(-0.000938789752f, 0.0068416464f, -0.0392494701f, 0.169862037f, -0.490128921f, 0.707106831f);
    SWIN_EACH(i, N) fraction[i] = below[i] == below[i] ? fraction[i] : below[i];
  } else if constexpr (is<Math, InPairs>) {
    evaluate(-0.0390123149f, 0.347107527f, -1.26819899f, 1.96002901f);
  } else {
    evaluate(0.168594142f, -1.00319681f, 1.83287867f);
  }
}

// Turns the scores of a vector of queries into weights, and returns their sums. Integers cannot hold a NaN, but it is
// in the unit of all the scores. Every weight is then zero, and every result NaN.
//
// Integer weights are the differences of rounded running totals, of which each part of a step has its own. Rounded one
// by one, the many tiny weights beside a large one would each be zero, and their share would be lost.
template <class Math>
SWIN_INLINE inline Floats weigh(float* scores, size_t keys, Floats highest) {
  constexpr size_t parts = Math::kInputs, kAtOnce = 4;
  // A total starts so high that it keeps just this many bits after the point.
  constexpr int kPoint = is<Math, InBytes> ? 8 : 4;
  constexpr float kStart = is<Math, InFloats> ? 0 : (1 << (23 - kPoint)) + 0.5f;
  using Part = std::conditional_t<is<Math, InBytes>, uint8_t, uint16_t>;
  typedef Part Parts __attribute__((vector_size(sizeof(Floats))));

  Floats totals[parts];
  SWIN_EACH(part, parts) totals[part] = splat(kStart);
  Parts rounded{};
  float* const end = scores + keys * kScoreStride;
  for (size_t key = keys; key % kAtOnce; ++key) store(scores + key * kScoreStride, splat(kNoScore));
  for (float* to = scores; scores < end; scores += kAtOnce * kScoreStride) {
    Floats below[kAtOnce], fraction[kAtOnce], power[kAtOnce];
    SWIN_EACH(key, kAtOnce) below[key] = highest - load(scores + key * kScoreStride);
    exponentials<Math>(below, fraction, power);
    SWIN_UNROLL for (size_t key = 0; key < kAtOnce; key += parts, to += kScoreStride) {
      if constexpr (is<Math, InFloats>) {
        store(to, fraction[key] * power[key]);
        totals[0] += fraction[key] * power[key];
      } else {
        SWIN_EACH(part, parts) totals[part] = fma(fraction[key + part], power[key + part], totals[part]);
        const auto after = Parts(join_parts<Math, kPoint>(totals));
        store(to, Floats(after - rounded));
        rounded = after;
      }
    }
  }
  if constexpr (is<Math, InFloats>) return totals[0];
  Bits sum{};
  SWIN_EACH(part, parts) sum += (Bits(totals[part]) >> kPoint) - (Bits(splat(kStart)) >> kPoint);
  return to_floats(Sums(sum));
}

// What the softmax knows of a block of queries, after the keys so far.
struct Running {
  alignas(64) float highest[kScoreStride];  // score
  float sums[kScoreStride];                 // of the weights, relative to that score
  // What the earlier weights, and those of the latest block, are multiplied by to make them relative to it.
  float earlier[kScoreStride], latest[kScoreStride];
};

// Turns a block of scores into weights. `peaks` has each query's highest. There are no earlier blocks if it `begins`.
template <class Math>
__attribute__((noinline)) void weigh_block(float* scores, size_t queries, size_t keys, const float* peaks, bool begins,
                                           Running& running) {
  for (size_t i = 0; i < queries; i += kLanes) {
    Floats highest = load(peaks + i), sums = weigh<Math>(scores + i, keys, highest);
    if (!begins) {
      const Floats before = load(running.highest + i);
      highest = max(highest, before);
      Floats below[] = {highest - before, highest - load(peaks + i)}, factors[2], power[2];
      exponentials<InFloats>(below, factors, power);
      SWIN_EACH(j, 2) factors[j] = below[j] == splat(0) ? splat(1) : factors[j] * power[j];
      store(running.earlier + i, factors[0]);
      store(running.latest + i, factors[1]);
      sums = fma(load(running.sums + i), factors[0], sums * factors[1]);
    }
    store(running.highest + i, highest);
    store(running.sums + i, sums);
  }
}

}  // namespace
}  // namespace swin
