// Writing a map with its residual, its activation and a pixel shuffle, none of which then costs a pass of its own.
#pragma once

#include "functions.h"

namespace swin {
namespace {

// Writes one vector of channels, at any pixel of one image.
class ChannelWriter {
 public:
  ChannelWriter(const MapOutput& y, size_t image, size_t channel)
      : lanes_(least(kLanes, y.channels - channel)),
        across_(y.channels / y.layers / y.shuffle),
        down_(y.breadth * y.channels / y.layers),
        slope_(splat(y.slope)) {
    // With a shuffle, a pixel's channels are the rows of its squares, one after another.
    const size_t row = channel / across_, slice = image * y.layers + row / y.shuffle;
    const size_t start = slice * y.height * down_ + row % y.shuffle * y.breadth * across_ + channel % across_;
    to_ = y.data + start;
    residual_ = y.residual ? y.residual + start : nullptr;
  }

  SWIN_INLINE void operator()(size_t row, size_t column, Floats v) const {
    const size_t at = row * down_ + column * across_;
    if (residual_) v += load(residual_ + at, lanes_);
    store(to_ + at, sloped(v, slope_), lanes_);
  }

  // For a kernel that visits a map a few channels at a time, which the hardware does not foresee.
  SWIN_INLINE void prefetch(size_t row, size_t column) const {
    const size_t at = row * down_ + column * across_;
    if (residual_) __builtin_prefetch(residual_ + at, 0, 2);
    __builtin_prefetch(to_ + at, 0, 2);
  }

 private:
  size_t lanes_, across_, down_;
  Floats slope_;
  float* to_;
  const float* residual_;
};

}  // namespace
}  // namespace swin
