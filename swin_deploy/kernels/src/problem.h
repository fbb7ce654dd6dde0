// What the kernels are given: plain pointers and sizes that operators.cpp has already validated.
#pragma once

#include <cstddef>
#include <cstdint>

#include "contract.h"  // Written at build time by kernels/contract.py.
#include "pool.h"

namespace swin {

static constexpr size_t ceil_div(size_t value, size_t step) { return (value + step - 1) / step; }
static constexpr size_t round_up(size_t value, size_t step) { return ceil_div(value, step) * step; }
static constexpr size_t least(size_t a, size_t b) { return a < b ? a : b; }
static constexpr size_t most(size_t a, size_t b) { return a < b ? b : a; }

// Inputs are padded with zero weights to an even number of quads.
static constexpr size_t quad_count(size_t inputs) { return round_up(inputs, 2 * kQuad) / kQuad; }

// Inputs that become int16 are padded with zero weights to two of the widest vectors.
static constexpr size_t pair_count(size_t inputs) { return round_up(inputs, 2 * kPanel) / 2; }

// A step is four bytes: a quad of int8, a pair of int16 or one float.
constexpr size_t kStepBytes = 4, kPanelBytes = kPanel * kStepBytes;

struct Linear {
  size_t inputs, outputs, steps;
  const int8_t* weight;  // [panels][steps][kPanel][kStepBytes]
  const float* scale;    // [padded outputs]; not for floats
  const float* bias;     // [padded outputs]
  const float* sums;     // [groups][padded outputs]; only for int8
};

// The arguments for converting a file's float16 weights to the int16 weights of a Linear.
struct PackProblem {
  size_t inputs, panels;
  const uint16_t* halves;  // [panels][inputs][kPanel]
  int8_t* weight;
  float* scale;
};

// V1 normalises a branch's input, and V2 its output.
struct Norm {
  const float* gain;
  const float* bias;
  float epsilon;
  bool after;
};

// The residual stream, [images][tokens][width].
struct Stream {
  const float* data;
  size_t images, tokens, width;
};

struct EmbedProblem {
  const float* image;  // [images][channels][height][breadth]
  size_t images, channels, height, breadth, patch, width;
  Norm norm;
  const float* weight;  // [channels * patch * patch][padded width]
  const float* bias;
  float* y;
};

struct AttentionProblem {
  Stream x;
  Norm norm;
  Linear qkv;  // outputs in the order [head][query, key, value][depth]
  Linear projection;
  size_t windows, area, heads;
  const int32_t* gather;       // [windows][area]; x.tokens means padding
  const float* position_bias;  // [heads][key][query]
  const float* masks;          // [kinds][key][query]; kind 0 is all zeros
  const int32_t* kinds;        // [windows]
  const float* logit_scale;    // [heads], V2 only
  float* y;
};

struct MlpProblem {
  Stream x;
  Norm norm;
  Linear expand, contract;
  float* y;
};

struct MergeProblem {
  Stream x;
  Norm norm;
  Linear reduction;
  size_t merged;          // tokens of one image afterwards
  const int32_t* gather;  // [merged][4]; x.tokens means padding
  float* y;
};

// The algorithms in one arithmetic.
struct Layers {
  void (*attention)(const AttentionProblem&, Pool&);
  void (*mlp)(const MlpProblem&, Pool&);
  void (*merge)(const MergeProblem&, Pool&);
  void (*pack)(const PackProblem&, Pool&);    // only for pairs
  void (*embed)(const EmbedProblem&, Pool&);  // only for floats
};

// The kernels of one instruction set. An arithmetic that the set would not speed up is null, and comes from `base`.
struct Kernels {
  const char* name;
  const Layers *bytes, *pairs, *floats;
  const Kernels* base;

  const Layers& get(const Layers* Kernels::* which) const { return this->*which ? *(this->*which) : base->get(which); }
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvxVnniKernels, kAvx512Kernels, kAvx512VnniKernels, kAmxKernels;

// The best kernels that this CPU runs, or null.
const Kernels* select_kernels();

}  // namespace swin
