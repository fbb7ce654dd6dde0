// A LayerNorm that no other kernel has taken over.
#pragma once

#include "norm.h"
#include "schedule.h"

namespace swin {
namespace {

inline void layer_norm(const LayerNormProblem& p, Pool& pool) {
  for_rows(pool, p.rows, [&](Range rows) {
    const Matrix x{const_cast<float*>(p.x), p.width}, y{p.y, p.width};
    normalise_rows(x.from(rows.first), y.from(rows.first), rows.count, p.width, p.norm, true);
  });
}

}  // namespace
}  // namespace swin
