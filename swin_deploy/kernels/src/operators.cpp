// Reading each operator's inputs. Every shape and index is checked here, on every run, so that the kernels
// can trust them.
#include "operators.h"

#include <vector>

#include "reading.h"
#include "traced_operators.h"

namespace swin {
namespace {

Stream read_stream(Call& call, FloatInput stream) {
  const auto x = call.input(stream.slot, "x", {kAnyLength, kAnyLength, kAnyLength});
  return {x.data, x.shape[0], x.shape[1], x.shape[2]};
}

// Every token must appear exactly once, or two tasks would write one row and none another.
Tensor<int32_t> read_gather(Call& call, IndexInput index, size_t tokens) {
  const auto gather = call.input<int32_t>(index.slot, "the gather index", {kAnyLength});
  std::vector<uint8_t> seen(tokens + 1);
  size_t real = 0;
  for (size_t slot = 0; slot < gather.shape[0]; ++slot) {
    const auto token = static_cast<size_t>(gather.data[slot]);
    if (token > tokens) require(false, "a gather index is out of range");
    real += token < tokens;
    seen[token] = 1;
  }
  size_t distinct = 0;
  for (size_t token = 0; token < tokens; ++token) distinct += seen[token];
  require(real == tokens && distinct == tokens, "the gather index does not hold each token once");
  return gather;
}

template <class Inputs>
void run_embed(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  const auto image = call.input(in.x.slot, "the image", {kAnyLength, kAnyLength, kAnyLength, kAnyLength});
  const size_t images = image.shape[0], channels = image.shape[1], height = image.shape[2], breadth = image.shape[3];
  const size_t patch = read_size(call);
  require(patch <= height && patch <= breadth, "the image is smaller than a patch");
  const auto gain = call.input(in.norm.weight, "the norm's weight", {kAnyLength});
  const size_t width = gain.shape[0];
  const Norm norm{gain.data, call.input(in.norm.bias, "the norm's bias", {width}).data, call.node.epsilon, true};
  kernels.get(&Kernels::floats)
      .embed({image.data, images, channels, height, breadth, patch, width, norm,
              call.input(in.proj.weight, "the filter", {channels * patch * patch, round_up(width, kPanel)}).data,
              call.input(in.proj.bias, "the bias", {width}).data,
              call.output(images, (height / patch) * (breadth / patch), width)},
             call);
}

template <class Inputs>
void run_attention(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  const Layers& layers = layers_for(in.qkv, kernels);
  const Stream x = read_stream(call, in.x);
  const Norm norm = read_norm(call, in.norm1, x.width);
  const Linear qkv = read_linear(call, layers, in.qkv, x.width, 3 * x.width);
  const Linear projection = read_linear(call, layers, in.proj, x.width, x.width);
  const auto gather = read_gather(call, in.gather, x.tokens);
  call.input<int32_t>(in.scatter.slot, "the scatter index", {x.tokens});  // Only the standard operators need it.
  const auto bias = call.input(in.position_bias.slot, "the position bias", {kAnyLength, kAnyLength, kAnyLength});
  const size_t heads = bias.shape[0], area = bias.shape[1], windows = gather.shape[0] / area;
  require(bias.shape[2] == area && x.width % heads == 0 && windows * area == gather.shape[0],
          "the position bias does not fit the windows or the width");
  const auto masks = call.input(in.masks.slot, "the masks", {kAnyLength, area, area});
  const int32_t* const kinds = call.input<int32_t>(in.kinds.slot, "the mask kinds", {windows}).data;
  for (size_t window = 0; window < windows; ++window) {
    require(static_cast<size_t>(kinds[window]) < masks.shape[0], "a mask kind is out of range");
  }
  const float* const logit_scale = call.input(in.logit_scale.slot, "the logit scale", {heads}).data;
  layers.attention({x, norm, qkv, projection, windows, area, heads, gather.data, bias.data, masks.data, kinds,
                    logit_scale, call.output(x.images, x.tokens, x.width)},
                   call);
}

template <class Inputs>
void run_mlp(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  const Layers& layers = layers_for(in.fc1, kernels);
  const Stream x = read_stream(call, in.x);
  const size_t hidden = read_size(call);
  layers.mlp({x, read_norm(call, in.norm2, x.width), read_linear(call, layers, in.fc1, x.width, hidden),
              read_linear(call, layers, in.fc2, hidden, x.width), call.output(x.images, x.tokens, x.width)},
             call);
}

template <class Inputs>
void run_merge(Call& call, const Kernels& kernels) {
  constexpr Inputs in{};
  const Layers& layers = layers_for(in.reduction, kernels);
  const Stream x = read_stream(call, in.x);
  const Norm norm = read_norm(call, in.norm, (call.node.version == 2 ? 2 : 4) * x.width);
  const Linear reduction = read_linear(call, layers, in.reduction, 4 * x.width, 2 * x.width);
  const auto gather = read_gather(call, in.gather, x.tokens);
  require(gather.shape[0] % 4 == 0, "the gather index is not in fours");
  const size_t merged = gather.shape[0] / 4;
  layers.merge({x, norm, reduction, merged, gather.data, call.output(x.images, merged, 2 * x.width)}, call);
}

}  // namespace

const std::array<Operator, kOperatorCount> kOperators = {{SWIN_OPERATORS}};

}  // namespace swin
