// What the kernels are given: plain pointers and sizes that operators.cpp has already validated.
#pragma once

#include <cstddef>
#include <cstdint>

#include "contract.h"  // Written at build time by kernels/contract.py.
#include "pool.h"
#include "windows.h"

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

// A layer's weights as the file holds them. Exactly one of `floats`, `halves` and `bytes` is set.
struct Stored {
  size_t inputs, outputs;
  const float* floats;     // [panels][inputs][kPanel]
  const uint16_t* halves;  // the same
  const int8_t* bytes;     // [panels][quads][kPanel][kQuad]
  const float* scale;      // [padded outputs]; only with bytes
};

// The arguments for converting a file's weights to the 16-bit weights of a Linear.
struct PackProblem {
  Stored from;
  int8_t* weight;
  float* scale;
};

// V1 normalises a branch's input, and V2 its output. With no `gain`, an input is left as it is.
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
  const int32_t* gather;  // [windows][area]; x.tokens means padding
  WindowBias bias;
  const float* masks;        // [kinds][key][query]; kind 0 is all zeros
  const int32_t* kinds;      // [windows]
  const float* logit_scale;  // [heads], V2 only
  const float* residual;     // may be null
  float* y;
};

// Each token is a query in one window. A key of `tokens` is padding, which is zero.
struct GatheredAttentionProblem {
  const float* qkv;  // [tokens][query, key, value][width]
  size_t tokens, width, heads;
  const int32_t* queries;  // [windows][bias.queries]
  const int32_t* keys;     // [windows][bias.keys]
  Region bias;
  float scale;  // of the queries
  float* y;     // [tokens][width]
};

struct LayerNormProblem {
  const float* x;  // [rows][width]
  size_t rows, width;
  Norm norm;
  float* y;
};

struct ChannelMeansProblem {
  const float* x;  // [images][pixels][channels]
  size_t images, pixels, channels;
  float* y;  // [images][channels]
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

// Negative values are multiplied by `slope`, so 1 is no activation and 0 is ReLU.
struct Activation {
  float slope;
  bool gelu;
};

// y = activation(layer(x) + residual), or with a second layer, y = second(activation(layer(x))) + residual.
struct LinearProblem {
  const float* x;  // [rows][inputs]
  size_t rows;
  Linear layer;
  const Linear* second;  // may be null
  Activation activation;
  const float* residual;  // may be null
  const Norm* norm;       // of x, or of y if it says `after`; may be null
  float* y;
};

// [images][height][breadth][channels]. Each slice of a volume counts as an image.
struct Map {
  const float* data;
  size_t images, height, breadth, channels;
  // If set, a value counts as (value - mean) * scale + bias, with the slope applied after that. Padding stays zero.
  const float* factors = nullptr;  // [images][mean, scale, bias][channels], where a whole volume is one image
  float slope = 1;

  const float* factors_of(size_t image) const { return factors + 3 * image * channels; }

  const float* at(size_t image, size_t row, size_t column) const {
    return data + ((image * height + row) * breadth + column) * channels;
  }

  // A pixel of the slice that begins at `start`. It is null in the padding, where `start` is null or an index wraps.
  const float* pixel_of(const float* start, size_t row, size_t column) const {
    const bool inside = start && row < height && column < breadth;
    return inside ? start + (row * breadth + column) * channels : nullptr;
  }
};

struct Moments {
  double mean, variance;
};

// A map to write, and what is done to each value on the way: the residual is added, and then the slope applied.
struct MapOutput {
  float* data;
  size_t height, breadth, channels;
  const float* residual;  // may be null
  float slope;
  size_t shuffle;     // above 1, each pixel's channels are spread over a square of this side,
  size_t layers = 1;  // in each of this many slices
  // If set, a convolution of one image also writes each channel's moments here. It then has no residual, slope or
  // shuffle.
  Moments* moments = nullptr;
};

constexpr size_t kLongestFilter = 64;

// How a convolution moves through the slices of a volume. An image is a volume of one slice.
struct Depth {
  size_t before = 1, after = 1;  // the slices of one input and of one result
  size_t side = 1, stride = 1, pad = 0;

  // The slice that a tap reads for a slice of the result. It is null in the padding, where the index wraps round.
  const float* input_slice(const Map& x, size_t slice, size_t tap) const {
    const size_t own = slice % after * stride + tap - pad;
    return own < before ? x.at(slice / after * before + own, 0, 0) : nullptr;
  }
};

// Where the taps of a deformable convolution read. Each group of channels has offsets of its own.
struct Deformation {
  size_t taps, groups, stride_down, stride_across;
  const float* places;   // [taps][row, column], from the pixel that the strides lead to
  const float* offsets;  // [pixels of the result][groups][taps][row, column]
  const float* shares;   // [pixels of the result][groups][taps]; may be null
};

struct ConvolutionProblem {
  Map x;
  size_t side, stride, pad;
  Linear layer;        // inputs in the order [row][column][slice][channel]; only the bias and sizes, with a `filter`
  const void* filter;  // what an algorithm's own `prepare` made of the weights
  MapOutput y;
  Depth depth{};
  const Deformation* deformation = nullptr;  // if set, it stands in for the side, the stride and the padding
  Map joined{};                              // if it has any channels, they follow those of x

  size_t slices() const { return x.images / depth.before * depth.after; }
  size_t channels() const { return x.channels + joined.channels; }
  // Whether each pixel of the result reads only the input's pixel of the same number.
  bool is_pointwise() const { return side * stride * depth.side * depth.stride == 1 && !pad && !depth.pad; }

  // Calls visit(map, its first channel, its count, those before it) for each map that has some of these channels.
  template <class Visit>
  void for_each_map(size_t first, size_t count, const Visit& visit) const {
    for (size_t done = 0; done < count;) {
      const bool is_x = first + done < x.channels;
      const Map& map = is_x ? x : joined;
      const size_t start = first + done - (is_x ? 0 : x.channels), own = least(map.channels - start, count - done);
      visit(map, start, own, done);
      done += own;
    }
  }
};

// A square filter that spans some slices of a volume, or one.
struct FilterShape {
  size_t side, slices, channels, outputs;
};

// An algorithm for some shapes of convolution, which needs the weights in a form of its own.
struct FastConvolution {
  size_t (*filter_bytes)(FilterShape);
  void (*prepare)(const Stored&, FilterShape, void* filter, Pool&);
  void (*run)(const ConvolutionProblem&, Pool&);
};

// Where each pixel of a resized map reads, as ONNX's Resize has it for PyTorch's three common modes.
enum class Sampling { kNearest, kLinear, kLinearCorners };

// A 3x3 convolution of a map that is first resized to the output's size.
struct EnlargedProblem {
  Map x;
  Sampling sampling;
  Linear taps;  // outputs in the order [chunk][tap][channel of the chunk]
  MapOutput y;
};

static constexpr size_t tapped_chunk(size_t outputs) { return outputs % kTapped ? kPanel : kTapped; }

// For planes, every plane is an image of one channel.
struct ResizeProblem {
  Map x;
  Sampling sampling;
  MapOutput y;
};

struct MeasureProblem {
  Map x;
  Moments* moments;  // [images][channels]
};

// The slope of x is applied last, after any residual has been added.
struct RescaleProblem {
  Map x, residual;
  float* y;
};

struct GeluProblem {
  const float* x;
  size_t count;
  float* y;
};

// For each of `count`: y[rows][columns] = left[rows][depth] * right[depth][columns].
struct ProductProblem {
  const float *left, *right;
  size_t count, rows, depth, columns;
  float* y;
};

// A tensor of six axes, any of which may be broadcast, which a stride of 0 does.
struct Broadcast {
  const float* data;
  size_t strides[6];
};

constexpr size_t kMostSamples = 64;  // for one query and head

// A sample lies at offset * scale + base, where -1 and 1 are the outer edges of its level.
struct DeformableProblem {
  const float* values;  // [images][tokens][heads][depth], with the levels one after another
  size_t images, tokens, heads, depth, queries, levels, points;
  const int32_t* sides;  // [levels][height, breadth]
  const float* offsets;  // [images][queries][heads][levels][points][x, y]
  Broadcast scale, base;
  const float* shares;  // [images][queries][heads][levels][points]
  float* y;             // [images][queries][heads][depth]
};

struct MaskedAttentionProblem {
  const float* query;  // [count][queries][depth]
  const float* key;    // [count][depth][keys]
  const float* value;  // [count][keys][width]
  size_t count, queries, depth, keys, width;
  const size_t* scores_shape;  // six axes: four that make up `count`, the queries and the keys
  Broadcast mask;              // over those axes; its data may be null
  float* y;                    // [count][queries][width]
};

constexpr size_t kMostTransposedAxes = 6;

// For each axis of y: its length, and its stride in x. Only leading axes have a length of 1.
struct TransposeProblem {
  const float* x;
  size_t lengths[kMostTransposedAxes], strides[kMostTransposedAxes];
  float* y;
};

// x and y are [rows][classes].
struct SoftmaxProblem {
  const float* x;
  size_t rows, classes;
  float* y;
};

// The algorithms that exist only in floats.
struct FloatLayers {
  void (*resize_map)(const ResizeProblem&, Pool&);
  void (*resize_planes)(const ResizeProblem&, Pool&);
  void (*measure)(const MeasureProblem&, Pool&);
  void (*rescale)(const RescaleProblem&, Pool&);
  void (*gelu)(const GeluProblem&, Pool&);
  void (*deformable_attention)(const DeformableProblem&, Pool&);
  void (*masked_attention)(const MaskedAttentionProblem&, Pool&);
  void (*transposition)(const TransposeProblem&, Pool&);
  void (*short_softmax)(const SoftmaxProblem&, Pool&);
  void (*layer_norm)(const LayerNormProblem&, Pool&);
  void (*channel_means)(const ChannelMeansProblem&, Pool&);
  FastConvolution direct;  // for any filter over a few channels
};

// The algorithms in one arithmetic.
struct Layers {
  void (*attention)(const AttentionProblem&, Pool&);
  void (*mlp)(const MlpProblem&, Pool&);
  void (*merge)(const MergeProblem&, Pool&);
  void (*linear)(const LinearProblem&, Pool&);
  void (*convolution)(const ConvolutionProblem&, Pool&);
  void (*enlarged_convolution)(const EnlargedProblem&, Pool&);
  FastConvolution fast;                           // 3x3, stride and padding 1; for bytes, only with AMX
  FastConvolution planar;                         // the same, for a few outputs, written as planes; not for 16 bits
  void (*product)(const ProductProblem&, Pool&);  // not for bytes
  void (*pack)(const PackProblem&, Pool&);        // only for 16 bits
  void (*embed)(const EmbedProblem&, Pool&);      // only for floats
  void (*gathered_attention)(const GatheredAttentionProblem&, Pool&);  // not for bytes
  FloatLayers others;                                                  // only for floats
};

// The kernels of one instruction set. An arithmetic that the set would not speed up is null, and comes from `base`.
struct Kernels {
  const char* name;
  const Layers *bytes, *pairs, *floats;
  const Kernels* base;

  const Layers& get(const Layers* Kernels::* which) const { return this->*which ? *(this->*which) : base->get(which); }
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvxVnniKernels, kAvx512Kernels, kAvx512VnniKernels, kAmxKernels;

// The best kernels that this CPU runs rightly, or null.
const Kernels* select_kernels();

}  // namespace swin
