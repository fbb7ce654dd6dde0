// A GELU that no other kernel has taken over, as after a convolution.
#pragma once

#include "functions.h"
#include "schedule.h"

namespace swin {
namespace {

inline void lone_gelu(const GeluProblem& p, Pool& pool) {
  constexpr size_t kStripValues = kStrip * kLanes;
  for_blocks(pool, p.count, kStripValues, p.count, 1, [&](Range some, size_t) {
    for (size_t first = some.first; first < some.end(); first += kStripValues) {
      const auto start = [&](size_t i) { return least(first + i * kLanes, some.end()); };
      Strip v;
      SWIN_EACH(i, kStrip) v[i] = load(p.x + start(i), start(i + 1) - start(i));
      gelu<InFloats>(v);
      SWIN_EACH(i, kStrip) store(p.y + start(i), v[i], start(i + 1) - start(i));
    }
  });
}

}  // namespace
}  // namespace swin
