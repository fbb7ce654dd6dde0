// Each operator's inputs, in the order of exporters/fused.py. Every shape and index is checked here, on
// every run, so that the kernels can trust them.
#include "operators.h"

#include <vector>

namespace swin {
namespace {

Stream read_stream(Call& call) {
  const auto x = call.next("x", {kAnyLength, kAnyLength, kAnyLength});
  return {x.data, x.shape[0], x.shape[1], x.shape[2]};
}

Norm read_norm(Call& call, size_t width) {
  return {call.next("the norm's weight", {width}).data, call.next("the norm's bias", {width}).data, call.node.epsilon,
          call.node.version == 2};
}

Linear read_linear(Call& call, size_t inputs, size_t outputs) {
  const size_t padded = round_up(outputs, kPanel);
  return {inputs,
          outputs,
          call.next<int8_t>("a packed weight", {padded / kPanel, quad_count(inputs), kPanel, kQuad}).data,
          call.next("a weight scale", {padded}).data,
          call.next("a bias", {padded}).data,
          call.next("a weight sum", {ceil_div(inputs, kGroup), padded}).data};
}

size_t read_size(const Call& call) {
  require(call.node.size > 0 && call.node.size <= (1 << 24), "the size attribute is out of range");
  return static_cast<size_t>(call.node.size);
}

// Every token must appear exactly once, or two tasks would write one row and none another.
Tensor<int32_t> read_gather(Call& call, size_t tokens) {
  const auto gather = call.next<int32_t>("the gather index", {kAnyLength});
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

void run_embed(Call& call, const Kernels& kernels) {
  const auto image = call.next("the image", {kAnyLength, kAnyLength, kAnyLength, kAnyLength});
  const auto [images, channels, height, breadth] = image.shape;
  const size_t patch = read_size(call);
  require(patch <= height && patch <= breadth, "the image is smaller than a patch");
  const auto gain = call.next("the norm's weight", {kAnyLength});
  const size_t width = gain.shape[0];
  const Norm norm{gain.data, call.next("the norm's bias", {width}).data, call.node.epsilon, true};
  kernels.embed({image.data, images, channels, height, breadth, patch, width, norm,
                 call.next("the filter", {channels * patch * patch, round_up(width, kPanel)}).data,
                 call.next("the bias", {width}).data, call.output(images, (height / patch) * (breadth / patch), width)},
                call);
}

void run_attention(Call& call, const Kernels& kernels) {
  const Stream x = read_stream(call);
  const Norm norm = read_norm(call, x.width);
  const Linear qkv = read_linear(call, x.width, 3 * x.width), projection = read_linear(call, x.width, x.width);
  const auto gather = read_gather(call, x.tokens);
  call.next<int32_t>("the scatter index", {x.tokens});  // Only the standard operators need it.
  const auto bias = call.next("the position bias", {kAnyLength, kAnyLength, kAnyLength});
  const size_t heads = bias.shape[0], area = bias.shape[1], windows = gather.shape[0] / area;
  require(bias.shape[2] == area && x.width % heads == 0 && windows * area == gather.shape[0],
          "the position bias does not fit the windows or the width");
  const auto masks = call.next("the masks", {kAnyLength, area, area});
  const int32_t* const kinds = call.next<int32_t>("the mask kinds", {windows}).data;
  for (size_t window = 0; window < windows; ++window) {
    require(static_cast<size_t>(kinds[window]) < masks.shape[0], "a mask kind is out of range");
  }
  kernels.attention({x, norm, qkv, projection, windows, area, heads, gather.data, bias.data, masks.data, kinds,
                     call.next("the logit scale", {heads}).data, call.output(x.images, x.tokens, x.width)},
                    call);
}

void run_mlp(Call& call, const Kernels& kernels) {
  const Stream x = read_stream(call);
  const size_t hidden = read_size(call);
  kernels.mlp({x, read_norm(call, x.width), read_linear(call, x.width, hidden), read_linear(call, hidden, x.width),
               call.output(x.images, x.tokens, x.width)},
              call);
}

void run_merge(Call& call, const Kernels& kernels) {
  const Stream x = read_stream(call);
  const Norm norm = read_norm(call, (call.node.version == 2 ? 2 : 4) * x.width);
  const Linear reduction = read_linear(call, 4 * x.width, 2 * x.width);
  const auto gather = read_gather(call, x.tokens);
  require(gather.shape[0] % 4 == 0, "the gather index is not in fours");
  const size_t merged = gather.shape[0] / 4;
  kernels.merge({x, norm, reduction, merged, gather.data, call.output(x.images, merged, 2 * x.width)}, call);
}

constexpr char kAttentionInputs[] = "fffbfffbfffiiffif";
constexpr char kMergeInputs[] = "fffbfffi";

}  // namespace

const std::array<Operator, 8> kOperators = {{
    {"Embed", "fffff", run_embed},
    {"Attention", kAttentionInputs, run_attention, true},
    {"ShiftedAttention", kAttentionInputs, run_attention, true},
    {"PaddedAttention", kAttentionInputs, run_attention, true},
    {"ShiftedPaddedAttention", kAttentionInputs, run_attention, true},
    {"Mlp", "fffbfffbfff", run_mlp, true},
    {"Merge", kMergeInputs, run_merge},
    {"PaddedMerge", kMergeInputs, run_merge},
}};

}  // namespace swin
