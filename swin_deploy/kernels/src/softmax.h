// A softmax that runs over one block of keys after another, so that the scores never leave the first-level cache.
//
// Scores are kept as [key][query], with queries in the vector lanes, so it needs no horizontal sums. Weights replace
// them as [step of keys][query], relative to the highest score so far.
#pragma once

#include "head_operands.h"

namespace swin {
namespace {

// A block is a tile of queries, plus one more if exactly one would be left over.
constexpr size_t kScoreStride = kTileColumns + kLanes;
constexpr float kNoScore = -__builtin_inff();

// For N scores that are `below` the highest, the weight is `fraction * power`, where the highest has `top`. It is
// within a relative 1e-4, or 1e-7 in floats. The N chains of dependent instructions run in step, to hide their latency.
//
// As a whole number, `below` has its octaves and the rest where a float has its exponent and its fraction, so two masks
// split it. The floor of 2 ** -64 keeps clear of slow subnormals.
template <class Math, size_t N>
SWIN_INLINE inline void exponentials(const Floats (&below)[N], float top, Floats (&fraction)[N], Floats (&power)[N]) {
  constexpr int32_t kFractionBits = 0x007FFFFF, kBitsOfOne = 0x3F800000;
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
  } else {  // A NaN among pairs is in the unit of all the scores. Every weight is then zero, and every result NaN.
    evaluate(-0.0390123149f, 0.347107527f, -1.26819899f, 1.96002901f);
  }
}

// Makes weights of N runs of scores. Pairs are rounded by rounding their running total. One by one, the many tiny
// weights of a large window would each round to zero, and their share would be lost.
template <class Math, size_t N>
struct Weigher {
  using Bits = uint32_t __attribute__((vector_size(sizeof(Floats))));  // Unsigned, as those of a NaN may wrap.

  Floats totals[N] = {};  // One may start with what an earlier run left unrounded.
  Bits rounded[N] = {};   // the bits of a total plus kRounder

  Weigher() {
    SWIN_EACH(i, N) rounded[i] = Bits(splat(kRounder));
  }

  // One step of each run. below(run, part) is how far each of its kInputs scores is below the highest.
  template <class Below>
  SWIN_INLINE void step(const Below& below, Floats (&weights)[N]) {
    constexpr size_t parts = Math::kInputs;
    Floats depths[parts * N], fraction[parts * N], power[parts * N];
    SWIN_EACH(i, parts * N) depths[i] = below(i % N, i / N);
    exponentials<Math>(depths, is<Math, InFloats> ? 1 : kWeightSteps, fraction, power);
    Bits whole[parts * N];
    SWIN_EACH(i, parts * N) {
      totals[i % N] = fma(fraction[i], power[i], totals[i % N]);
      const Bits after = Bits(totals[i % N] + splat(kRounder));
      whole[i] = after - rounded[i % N];
      rounded[i % N] = after;
    }
    SWIN_EACH(i, N) {
      weights[i] = is<Math, InFloats> ? fraction[i] * power[i] : Floats(whole[i] | whole[(parts - 1) * N + i] << 16);
    }
  }

  Floats sum(size_t i) const { return is<Math, InFloats> ? totals[i] : Floats(rounded[i]) - splat(kRounder); }
};

// What the softmax knows of a block of queries, after the keys so far.
struct Running {
  alignas(64) float highest[kScoreStride];  // score
  float sums[kScoreStride];                 // of the weights
  float unrounded[kScoreStride];
  float fading[kScoreStride];  // what the latest block multiplies all the earlier weights by
};

// Turns a block of scores into weights. `highest` includes the earlier blocks, of which there are none if it `begins`.
template <class Math, size_t Vectors>
SWIN_INLINE inline void weigh_block(float* scores, size_t keys, const Floats (&highest)[Vectors], bool begins,
                                    Running& running) {
  Weigher<Math, Vectors> weigher;
  Floats earlier[Vectors] = {};
  if (!begins) {
    Floats rise[Vectors], fraction[Vectors], power[Vectors];
    SWIN_EACH(v, Vectors) rise[v] = highest[v] - load(running.highest + v * kLanes);
    exponentials<InFloats>(rise, 1, fraction, power);
    SWIN_EACH(v, Vectors) {
      const Floats fading = rise[v] == splat(0) ? splat(1) : fraction[v] * power[v];
      store(running.fading + v * kLanes, fading);
      earlier[v] = load(running.sums + v * kLanes) * fading;
      weigher.totals[v] = load(running.unrounded + v * kLanes) * fading;
    }
  }
  float* const end = scores + keys * kScoreStride;
  SWIN_EACH(v, Vectors) store(end + v * kLanes, splat(kNoScore));  // The partner of an odd last key.
  for (float* to = scores; scores < end; scores += Math::kInputs * kScoreStride, to += kScoreStride) {
    const auto below = [&](size_t v, size_t key)
                           SWIN_INLINE { return highest[v] - load(scores + key * kScoreStride + v * kLanes); };
    Floats weights[Vectors];
    weigher.step(below, weights);
    SWIN_EACH(v, Vectors) store(to + v * kLanes, weights[v]);
  }
  SWIN_EACH(v, Vectors) {
    store(running.highest + v * kLanes, highest[v]);
    store(running.sums + v * kLanes, earlier[v] + weigher.sum(v));
    store(running.unrounded + v * kLanes, weigher.totals[v] - weigher.sum(v));
  }
}

}  // namespace
}  // namespace swin
