// Reading each operator's inputs. Every shape and index is checked here, on every run, so that the kernels
// can trust them.
#include "operators.h"

#include "convolution_operators.h"
#include "reading.h"
#include "traced_operators.h"

namespace swin {
namespace {

Stream read_stream(Call& call, FloatInput stream) {
  const auto x = call.input(stream.slot, "x", {kAnyLength, kAnyLength, kAnyLength});
  return {x.data, x.shape[0], x.shape[1], x.shape[2]};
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
  OwnedAttention problem = read_attention<Inputs>(call, layers, x);
  problem.norm = read_norm(call, in.norm1, x.width);
  problem.logit_scale = call.input(in.logit_scale.slot, "the logit scale", {problem.heads}).data;
  problem.residual = x.data;
  problem.y = call.output(x.images, x.tokens, x.width);
  layers.attention(problem, call);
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
