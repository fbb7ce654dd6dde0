// The matrix product, where most of the time goes.
//
// multiply(input, rows, layer, columns, targets) writes input[rows] * layer[columns] + bias to the rows' targets.
// The columns start at a panel and are rounded up to one. In vector registers, it also fetches any `Lookahead`.
#pragma once

#ifdef SWIN_AMX
#include "amx_product.h"
#else
#include "vector_product.h"
#endif

namespace swin {
namespace {

template <class Math>
inline void multiply(const QuantisedRows<Math>& input, Range rows, const Linear& layer, Range columns, Matrix out,
                     Lookahead* lookahead = nullptr) {
  Target* const targets = scratch_targets(rows.count);
  for (size_t r = 0; r < rows.count; ++r) targets[r] = {out[r], nullptr};
  multiply(input, rows, layer, columns, targets, lookahead);
}

}  // namespace
}  // namespace swin
