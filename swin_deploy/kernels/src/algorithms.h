// Every algorithm, written over whichever vector layer was included before this file.
//
// They all live in an unnamed namespace, so the linker can never swap one instruction set's copy of a
// function for another's.
#pragma once

#include "attention.h"
#include "channel_means.h"
#include "convolution.h"
#include "deformable.h"
#include "direct_convolution.h"
#include "embed.h"
#include "enlarged.h"
#include "gathered_attention.h"
#include "layer_norm.h"
#include "linear.h"
#include "lone_gelu.h"
#include "masked_attention.h"
#include "merge.h"
#include "mlp.h"
#include "moments.h"
#include "pack.h"
#include "planar_convolution.h"
#include "rescale.h"
#include "resize.h"
#include "short_softmax.h"
#include "transposition.h"
#include "two_activations.h"
#include "winograd.h"
#ifdef SWIN_AMX
#include "amx_convolution.h"
#endif

namespace swin {
namespace {

template <class Math>
constexpr Layers layers_in() {
  Layers layers{};
  layers.attention = attention<Math>;
  layers.mlp = mlp<Math>;
  layers.merge = merge<Math>;
  layers.linear = linear<Math>;
  layers.convolution = gathered_convolution<Math>;
  layers.enlarged_convolution = enlarged_convolution<Math>;
  if constexpr (!is<Math, InBytes>) {
    layers.fast = {winograd_bytes<Math>, prepare_winograd<Math>, winograd<Math>};
    layers.product = product_of_activations<Math>;
    layers.gathered_attention = gathered_attention<Math>;
  }
  if constexpr (is<Math, InBytes>) layers.planar = kPlanar<InPairs>;
#ifdef SWIN_AMX
  if constexpr (is<Math, InBytes>) layers.fast = {patch_filter_bytes, prepare_patch_filter, patch_convolution};
#endif
  if constexpr (Math::kInputs == 2) layers.pack = pack<Math>;
  if constexpr (is<Math, InFloats>) {
    layers.embed = embed;
    layers.planar = kPlanar<InFloats>;
    const FastConvolution direct{direct_filter_bytes, prepare_direct_filter, direct_convolution};
    layers.others = {resize_map,       resize_planes, measure,       rescale,    lone_gelu,     deformable_attention,
                     masked_attention, transposition, short_softmax, layer_norm, channel_means, direct};
  }
  return layers;
}

// This must be a constant. An initialiser would run at load time, with instructions that the CPU may not have.
template <class Math>
constexpr Layers kLayers = layers_in<Math>();

}  // namespace
}  // namespace swin
