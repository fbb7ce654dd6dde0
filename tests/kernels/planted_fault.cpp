// Stands in for every isa_*.cpp, with kernels that only fill their output. It prints the set that dispatch.cpp chooses.
// Usage: planted_fault OPERATOR BITS VALUE SETS. That kernel writes VALUE in each of the named sets.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "problem.h"

namespace swin {
namespace {

std::string faulty_kernel, faulty_sets;
float wrong_value;
int runs;
constexpr const char* kNames[] = {"portable", "avx2", "avx-vnni", "avx512", "avx512-vnni", "amx"};

template <int Bits, int Set>
void fill(float* y, const char* name) {
  const bool faulty_set = faulty_sets.find(std::string(kNames[Set]) + ",") != std::string::npos;
  ++runs;
  std::fill_n(y, 100, 1.0f);
  if (faulty_set && faulty_kernel == name + std::to_string(Bits)) y[99] = wrong_value;
}

template <int Bits, int Set>
constexpr Layers kLayers = {
    [](const AttentionProblem& p, Pool&) { fill<Bits, Set>(p.y, "attention"); },
    [](const MlpProblem& p, Pool&) { fill<Bits, Set>(p.y, "mlp"); },
    [](const MergeProblem& p, Pool&) { fill<Bits, Set>(p.y, "merge"); },
    [](const LinearProblem& p, Pool&) { fill<Bits, Set>(p.y, "linear"); },
    [](const ConvolutionProblem& p, Pool&) { fill<Bits, Set>(p.y.data, "convolution"); },
    [](const EnlargedProblem& p, Pool&) { fill<Bits, Set>(p.y.data, "enlarged"); },
    {},
    {},
    [](const ProductProblem& p, Pool&) { fill<Bits, Set>(p.y, "product"); },
    [](const PackProblem&, Pool&) {},
    [](const EmbedProblem& p, Pool&) { fill<Bits, Set>(p.y, "embed"); },
    [](const GatheredAttentionProblem& p, Pool&) { fill<Bits, Set>(p.y, "gathered"); },
    {
        [](const ResizeProblem& p, Pool&) { fill<Bits, Set>(p.y.data, "resize"); },
        [](const ResizeProblem&, Pool&) {},
        [](const MeasureProblem&, Pool&) {},
        [](const RescaleProblem& p, Pool&) { fill<Bits, Set>(p.y, "norm"); },
        [](const GeluProblem& p, Pool&) { fill<Bits, Set>(p.y, "gelu"); },
        [](const DeformableProblem& p, Pool&) { fill<Bits, Set>(p.y, "deformable"); },
        [](const MaskedAttentionProblem& p, Pool&) { fill<Bits, Set>(p.y, "masked"); },
        [](const TransposeProblem& p, Pool&) { fill<Bits, Set>(p.y, "transposition"); },
        [](const SoftmaxProblem& p, Pool&) { fill<Bits, Set>(p.y, "softmax"); },
        [](const LayerNormProblem& p, Pool&) { fill<Bits, Set>(p.y, "layer-norm"); },
        [](const ChannelMeansProblem& p, Pool&) { fill<Bits, Set>(p.y, "means"); },
        {
            [](FilterShape) { return size_t{1}; },
            [](const Stored&, FilterShape, void*, Pool&) {},
            [](const ConvolutionProblem& p, Pool&) { fill<Bits, Set>(p.y.data, "direct"); },
        },
    },
};

template <int Set>
constexpr Kernels kernels() {
  return {kNames[Set], &kLayers<8, Set>, &kLayers<16, Set>, &kLayers<32, Set>, nullptr};
}

}  // namespace

const Kernels kPortableKernels = kernels<0>();
const Kernels kAvx2Kernels = kernels<1>();
const Kernels kAvxVnniKernels = kernels<2>();
const Kernels kAvx512Kernels = kernels<3>();
const Kernels kAvx512VnniKernels = kernels<4>();
const Kernels kAmxKernels = kernels<5>();

}  // namespace swin

int main(int, char** arguments) {
  swin::faulty_kernel = std::string(arguments[1]) + arguments[2];
  swin::wrong_value = std::strtof(arguments[3], nullptr);
  swin::faulty_sets = std::string(arguments[4]) + ",";
  const swin::Kernels* const chosen = swin::select_kernels();
  const int runs = swin::runs;
  if (swin::select_kernels() != chosen || swin::runs != runs) return 1;  // It was checked again.
  std::puts(chosen ? chosen->name : "none");
}
