// Checking an instruction set on the CPU at hand, before it is given a model.
#pragma once

#include "problem.h"

namespace swin {

// Runs every operator in every arithmetic on a tiny problem, with these kernels and with the portable ones.
// Returns the name of the first arithmetic in which they differ by more than rounding, or null.
const char* wrong_arithmetic(const Kernels& kernels);

}  // namespace swin
