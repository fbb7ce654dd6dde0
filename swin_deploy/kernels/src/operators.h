// The operators that the library registers.
#pragma once

#include <array>

#include "call.h"
#include "problem.h"

namespace swin {

struct Operator {
  const char* name;
  const char* inputs;  // one letter each: see kernels/contract.py
  void (*run)(Call&, const Kernels&);
  size_t results;
  bool in_place;         // whether y may be x
  const char* settings;  // the names of its further attributes, with spaces between them
};

extern const std::array<Operator, kOperatorCount> kOperators;

}  // namespace swin
