// The operators that the library registers.
#pragma once

#include <array>

#include "call.h"
#include "problem.h"

namespace swin {

struct Operator {
  const char* name;
  const char* inputs;  // one letter each: f is float, b is int8, i is int32
  void (*run)(Call&, const Kernels&);
  bool in_place = false;  // whether y may be x, which halves the stream's share of the cache
};

// The Shifted and Padded names exist because their standard-operator bodies differ; the kernel is the same.
extern const std::array<Operator, 8> kOperators;

}  // namespace swin
