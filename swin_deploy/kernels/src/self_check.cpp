#include "self_check.h"

#include <algorithm>
#include <array>
#include <random>
#include <vector>

#include "bias_tables.h"

namespace swin {
namespace {

// The hidden width ends in a part of a panel. One area leaves a query over, and the other has two blocks of keys.
constexpr size_t kWidth = 32, kHidden = 72, kArea = 17, kLargeArea = 67, kTokens = 20;
constexpr size_t kChannels = 3, kPatch = 4, kSide = 8;
constexpr size_t kMapSide = 5, kMapWidth = 16;

enum class Weights { kBytes, kPairs, kFloats };

struct Arithmetic {
  const char* name;
  Weights weights;
  const Layers* Kernels::* layers;
  // The most energy that the difference may have, as a share of the result's. Rounding gives a tenth of it or less.
  float tolerance;
};

constexpr Arithmetic kArithmetics[] = {
    {"FP32", Weights::kFloats, &Kernels::floats, 1e-9f},
    {"16-bit", Weights::kPairs, &Kernels::pairs, 1e-5f},
    {"INT8", Weights::kBytes, &Kernels::bytes, 3e-3f},
};

using Result = std::vector<float>;
using Results = std::array<Result, 28>;

// One set of kernels in one arithmetic, with inputs and weights that are the same for every set.
class Trial {
 public:
  Trial(const Kernels& kernels, const Arithmetic& arithmetic)
      : layers_(kernels.get(arithmetic.layers)), weights_(arithmetic.weights) {}

  Results results() {
    const bool floats = layers_.embed != nullptr;
    return {attention(kArea, true),
            attention(kLargeArea, false),
            mlp(),
            merge(),
            feed_forward(),
            enlarged_convolution(Sampling::kLinear, kSide),
            enlarged_convolution(Sampling::kNearest, 2 * kMapSide),
            convolution(nullptr, kMapWidth),
            deformable_convolution(),
            layers_.planar.run ? planar_convolution() : Result(),
            convolution(&layers_.fast, kMapWidth),
            weights_ == Weights::kBytes ? Result() : convolution(&layers_.fast, kHidden),
            weights_ == Weights::kBytes ? Result() : convolution(&layers_.fast, kMapWidth, 3),
            layers_.product ? product() : Result(),
            layers_.gathered_attention ? gathered_attention() : Result(),
            floats ? layer_norm() : Result(),
            floats ? channel_means() : Result(),
            floats ? embed() : Result(),
            floats ? resize(layers_.others.resize_map, kMapWidth) : Result(),
            floats ? resize(layers_.others.resize_planes, 1) : Result(),
            floats ? measure() : Result(),
            floats ? rescale() : Result(),
            floats ? gelu() : Result(),
            floats ? deformable_attention() : Result(),
            floats ? masked_attention() : Result(),
            floats ? convolution(&layers_.others.direct, kChannels) : Result(),
            floats ? transposition() : Result(),
            floats ? short_softmax() : Result()};
  }

 private:
  // The first window is whole. The second has a mask that can only be added. The third is padded, and its mask hides
  // two regions from each other.
  Result attention(size_t area, bool norm_after) {
    const int32_t kinds[] = {0, 1, 2};
    const size_t windows = std::size(kinds), tokens = windows * area - 5;
    std::vector<int32_t> gather(windows * area);
    for (size_t slot = 0; slot < gather.size(); ++slot) {
      gather[slot] = static_cast<int32_t>(slot < tokens ? tokens - 1 - slot : tokens);
    }
    float* const masks = zeros<float>(windows * area * area);
    std::fill_n(masks + area * area, area, -100.0f);
    for (size_t i = 0; i < area * area; ++i) {
      masks[2 * area * area + i] = (i / area % 3 == 0) == (i % area % 3 == 0) ? 0 : -1e4f;
    }
    const BiasTables tables(noise(area * area), 1, area, masks, windows);
    const float logit_scale = 2;
    Result y(tokens * kWidth);
    const Stream x = stream(tokens);
    layers_.attention({x, norm(kWidth, norm_after), linear(kWidth, 3 * kWidth), linear(kWidth, kWidth), windows, area,
                       1, gather.data(), tables.view(), masks, kinds, &logit_scale, x.data, y.data()},
                      serial_pool());
    return y;
  }

  // One window, whose keys are every token and some padding, over and over.
  Result gathered_attention() {
    std::array<int32_t, kLargeArea> keys;
    for (size_t slot = 0; slot < kLargeArea; ++slot) keys[slot] = static_cast<int32_t>(slot % (kTokens + 1));
    const BiasTables tables(noise(kLargeArea * kTokens), 1, kLargeArea, kTokens);
    Result y(kTokens * kWidth);
    layers_.gathered_attention({noise(kTokens * 3 * kWidth), kTokens, kWidth, 1, keys.data(), keys.data(),
                                tables.view().whole, 0.5f, y.data()},
                               serial_pool());
    return y;
  }

  Result layer_norm() {
    Result y(kTokens * kHidden);
    layers_.others.layer_norm({noise(kTokens * kHidden), kTokens, kHidden, norm(kHidden, false), y.data()},
                              serial_pool());
    return y;
  }

  Result channel_means() {
    Result y(2 * kHidden);
    layers_.others.channel_means({noise(2 * kLargeArea * kHidden), 2, kLargeArea, kHidden, y.data()}, serial_pool());
    return y;
  }

  Result mlp() {
    Result y(kTokens * kWidth);
    layers_.mlp({stream(), norm(kWidth, false), linear(kWidth, kHidden), linear(kHidden, kWidth), y.data()},
                serial_pool());
    return y;
  }

  Result merge() {
    std::array<int32_t, kTokens> gather;
    for (size_t slot = 0; slot < kTokens; ++slot) gather[slot] = static_cast<int32_t>(slot);
    Result y(kTokens / 4 * kWidth);
    layers_.merge({stream(), norm(4 * kWidth, false), linear(4 * kWidth, kWidth), kTokens / 4, gather.data(), y.data()},
                  serial_pool());
    return y;
  }

  Result embed() {
    Result y(kSide / kPatch * kSide / kPatch * kWidth);
    layers_.embed({noise(kChannels * kSide * kSide), 1, kChannels, kSide, kSide, kPatch, kWidth, norm(kWidth, true),
                   noise(kChannels * kPatch * kPatch * kWidth), noise(kWidth), y.data()},
                  serial_pool());
    return y;
  }

  Result feed_forward() {
    const Linear first = linear(kWidth, kHidden), second = linear(kHidden, kWidth);
    Result y(kTokens * kWidth);
    layers_.linear({stream().data, kTokens, first, &second, {0, false}, nullptr, nullptr, y.data()}, serial_pool());
    return y;
  }

  // Of two joined maps or volumes, of which one is rescaled. The result ends with its moments.
  // Without a `fast` algorithm, it is gathered.
  Result convolution(const FastConvolution* fast, size_t channels, size_t slices = 1) {
    Result y;
    ConvolutionProblem problem{rescaled_map(channels / 2, slices),
                               3,
                               1,
                               1,
                               linear(9 * slices * channels, kMapWidth),
                               nullptr,
                               output(y, kMapSide, kMapWidth, slices),
                               {slices, slices, slices, 1, slices / 2}};
    problem.joined = map(channels - channels / 2, slices);
    std::vector<Moments> moments(kMapWidth);
    problem.y.moments = moments.data();
    fast && fast->run ? run(*fast, problem) : layers_.convolution(problem, serial_pool());
    return followed_by(y, moments);
  }

  Result planar_convolution() {
    Result y;
    run(layers_.planar, {map(kMapWidth), 3, 1, 1, linear(9 * kMapWidth, kMapWidth), nullptr, output(y, kMapSide)});
    return y;
  }

  // With the layer that was made last.
  void run(const FastConvolution& fast, ConvolutionProblem problem) {
    const FilterShape shape{3, problem.depth.side, problem.channels(), kMapWidth};
    char* const filter = zeros<char>(fast.filter_bytes(shape));
    fast.prepare(latest_, shape, filter, serial_pool());
    problem.filter = filter;
    fast.run(problem, serial_pool());
  }

  Result deformable_convolution() {
    constexpr size_t kTaps = 2, kSamples = kMapSide * kMapSide * kTaps;
    const Deformation deformation{kTaps, 1, 1, 1, noise(2 * kTaps), noise(2 * kSamples), noise(kSamples)};
    Result y;
    layers_.convolution(
        {map(kMapWidth), 1, 1, 0, linear(kTaps * kMapWidth, kMapWidth), nullptr, output(y, kMapSide), {}, &deformation},
        serial_pool());
    return y;
  }

  Result enlarged_convolution(Sampling sampling, size_t side) {
    Result y;
    layers_.enlarged_convolution({map(kMapWidth), sampling, linear(kMapWidth, 9 * kMapWidth), output(y, side)},
                                 serial_pool());
    return y;
  }

  Result product() {
    Result y(kArea * kTokens);
    layers_.product({noise(kArea * kWidth), noise(kWidth * kTokens), 1, kArea, kWidth, kTokens, y.data()},
                    serial_pool());
    return y;
  }

  Result resize(void (*run)(const ResizeProblem&, Pool&), size_t channels) {
    Result y;
    run({map(channels), Sampling::kLinear, output(y, kSide, channels)}, serial_pool());
    return y;
  }

  Result measure() {
    std::vector<Moments> moments(kHidden);
    layers_.others.measure({map(kHidden), moments.data()}, serial_pool());
    return followed_by({}, moments);
  }

  Result rescale() {
    Result y(kMapSide * kMapSide * kHidden);
    layers_.others.rescale({rescaled_map(kHidden), rescaled_map(kHidden), y.data()}, serial_pool());
    return y;
  }

  Result gelu() {
    Result y(kArea * kArea);
    layers_.others.gelu({noise(y.size(), 4), y.size(), y.data()}, serial_pool());
    return y;
  }

  // One head samples four points of one level.
  Result deformable_attention() {
    const int32_t sides[] = {kMapSide, kMapSide};
    const float one = 1, zero = 0;
    Result y(kTokens * kMapWidth);
    layers_.others.deformable_attention({map(kMapWidth).data,
                                         1,
                                         kMapSide * kMapSide,
                                         1,
                                         kMapWidth,
                                         kTokens,
                                         1,
                                         4,
                                         sides,
                                         noise(kTokens * 8),
                                         {&one, {}},
                                         {&zero, {}},
                                         noise(kTokens * 4),
                                         y.data()},
                                        serial_pool());
    return y;
  }

  Result masked_attention() {
    const size_t shape[] = {1, 1, 1, 1, kArea, kTokens};
    const Broadcast mask{noise(kTokens), {0, 0, 0, 0, 0, 1}};
    Result y(kArea * kWidth);
    layers_.others.masked_attention({noise(kArea * kWidth), noise(kWidth * kTokens), noise(kTokens * kWidth), 1, kArea,
                                     kWidth, kTokens, kWidth, shape, mask, y.data()},
                                    serial_pool());
    return y;
  }

  Result transposition() {
    Result y(kArea * kTokens);
    layers_.others.transposition({noise(y.size()), {1, 1, 1, 1, kArea, kTokens}, {0, 0, 0, 0, 1, kArea}, y.data()},
                                 serial_pool());
    return y;
  }

  Result short_softmax() {
    Result y(kTokens * kSide);
    layers_.others.short_softmax({noise(y.size()), kTokens, kSide, y.data()}, serial_pool());
    return y;
  }

  Map map(size_t channels, size_t slices = 1) {
    return {noise(slices * kMapSide * kMapSide * channels), slices, kMapSide, kMapSide, channels};
  }

  Map rescaled_map(size_t channels, size_t slices = 1) {
    Map x = map(channels, slices);
    x.factors = noise(3 * channels);
    x.slope = 0.5f;
    return x;
  }

  static Result followed_by(Result y, const std::vector<Moments>& moments) {
    for (const Moments& each : moments) {
      y.push_back(static_cast<float>(each.mean));
      y.push_back(static_cast<float>(__builtin_sqrt(each.variance)));
    }
    return y;
  }

  static MapOutput output(Result& y, size_t side, size_t channels = kMapWidth, size_t slices = 1) {
    y = Result(slices * side * side * channels);
    return {y.data(), side, side, channels, nullptr, 1, 1};
  }

  // The residual is small, so that it cannot hide a fault in the branch.
  Stream stream(size_t tokens = kTokens) { return {noise(tokens * kWidth, 0.1f), 1, tokens, kWidth}; }

  Norm norm(size_t width, bool after) { return {noise(width), noise(width, 0.1f), 1e-5f, after}; }

  Linear linear(size_t inputs, size_t outputs) {
    const size_t padded = round_up(outputs, kPanel);
    Linear layer{inputs, outputs, inputs, nullptr, nullptr, noise(padded, 0.1f), nullptr};
    latest_ = {inputs, outputs, nullptr, nullptr, nullptr, nullptr};
    if (weights_ == Weights::kFloats) {
      latest_.floats = noise(padded * inputs, 0.3f);
      layer.weight = reinterpret_cast<const int8_t*>(latest_.floats);
    }
    if (weights_ == Weights::kPairs) add_pairs(layer, padded);
    if (weights_ == Weights::kBytes) add_bytes(layer, padded);
    return layer;
  }

  void add_pairs(Linear& layer, size_t padded) {
    constexpr uint16_t kEighth = 0x3000, kSignAndFraction = 0x83FF;  // Bits of a float16.
    uint16_t* const halves = zeros<uint16_t>(padded * layer.inputs);
    std::generate_n(halves, padded * layer.inputs, [&] { return kEighth | (random_() & kSignAndFraction); });
    layer.steps = pair_count(layer.inputs);
    int8_t* const weight = zeros<int8_t>(padded * layer.steps * kStepBytes);
    float* const scale = zeros<float>(padded);
    latest_.halves = halves;
    layers_.pack({latest_, weight, scale}, serial_pool());
    layer.weight = weight;
    layer.scale = scale;
  }

  void add_bytes(Linear& layer, size_t padded) {
    static_assert(kWidth % (2 * kQuad) == 0 && kHidden % (2 * kQuad) == 0, "no input may be padding");
    constexpr int kLargest = 44;  // Four of these stay within FOUR_LIMIT of exporters/packing.py.
    layer.steps = quad_count(layer.inputs);
    const size_t panel_size = layer.steps * kPanelBytes;
    int8_t* const weight = zeros<int8_t>(padded / kPanel * panel_size);
    float* const sums = zeros<float>(padded);
    for (size_t i = 0; i < padded / kPanel * panel_size; ++i) {
      weight[i] = static_cast<int8_t>(kLargest * uniform());
      sums[i / panel_size * kPanel + i / kQuad % kPanel] += weight[i];
    }
    layer.weight = latest_.bytes = weight;
    layer.scale = latest_.scale = noise(padded, 0.5f / kLargest);
    layer.sums = sums;
  }

  // From -1 to 1.
  float uniform() { return static_cast<float>(random_()) * (2.0f / static_cast<float>(random_.max())) - 1; }

  const float* noise(size_t count, float size = 1) {
    float* const values = zeros<float>(count);
    std::generate_n(values, count, [&] { return size * uniform(); });
    return values;
  }

  template <class Element>
  Element* zeros(size_t count) {
    memory_.emplace_back(ceil_div(count * sizeof(Element), sizeof(CacheLine)));
    return reinterpret_cast<Element*>(memory_.back().data());
  }

  const Layers& layers_;
  const Weights weights_;
  Stored latest_{};  // The weights of the layer that was made last, as a graph stores them.
  std::minstd_rand random_;
  std::vector<std::vector<CacheLine>> memory_;
};

bool agree(const Result& wanted, const Result& found, float tolerance) {
  float energy = 0, error = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    energy += wanted[i] * wanted[i];
    error += (found[i] - wanted[i]) * (found[i] - wanted[i]);
  }
  return error <= tolerance * energy;  // False for NaN too.
}

}  // namespace

const char* wrong_arithmetic(const Kernels& kernels) {
  for (const Arithmetic& arithmetic : kArithmetics) {
    const Results wanted = Trial(kPortableKernels, arithmetic).results();
    const Results found = Trial(kernels, arithmetic).results();
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (!agree(wanted[i], found[i], arithmetic.tolerance)) return arithmetic.name;
    }
  }
  return nullptr;
}

}  // namespace swin
