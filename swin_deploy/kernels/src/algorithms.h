// Every algorithm, written over whichever vector layer was included before this file.
//
// They all live in an unnamed namespace, so the linker can never swap one instruction set's copy of a
// function for another's.
#pragma once

#include "attention.h"
#include "embed.h"
#include "merge.h"
#include "mlp.h"
#include "pack.h"

namespace swin {
namespace {

template <class Math>
constexpr Layers layers_in() {
  Layers layers{attention<Math>, mlp<Math>, merge<Math>, nullptr, nullptr};
  if constexpr (is<Math, InPairs>) layers.pack = pack;
  if constexpr (is<Math, InFloats>) layers.embed = embed;
  return layers;
}

// This must be a constant. An initialiser would run at load time, with instructions that the CPU may not have.
template <class Math>
constexpr Layers kLayers = layers_in<Math>();

}  // namespace
}  // namespace swin
