// Writing a map with its residual, its activation and a pixel shuffle, none of which then costs a pass of its own.
#pragma once

#include "functions.h"

namespace swin {
namespace {

// A result of this many floats would not stay in the cache, so it is better streamed past it.
constexpr size_t kLargerThanCache = size_t{1} << 22;

inline bool is_large(const MapOutput& y, size_t images) {
  return images * y.height * y.breadth * y.channels >= kLargerThanCache;
}

// The hardware does not fetch across the end of a page, so a pass over a map fetches this far ahead.
constexpr size_t kFloatsAhead = 1024;

// Whether a vector is one whole cache line, here and at every multiple of the stride. Only such are worth streaming.
inline bool fills_lines(const float* start, size_t stride) {
  return sizeof(Floats) == sizeof(CacheLine) && reinterpret_cast<uintptr_t>(start) % sizeof(CacheLine) == 0 &&
         stride % kLanes == 0;
}

// Writes one vector of channels, at any pixel of one image.
class ChannelWriter {
 public:
  ChannelWriter() = default;
  // If it `may_stream`, the task must end with `finish_streaming`.
  ChannelWriter(const MapOutput& y, size_t image, size_t channel, bool may_stream = false)
      : lanes_(least(kLanes, y.channels - channel)),
        across_(y.channels),
        down_(y.breadth * y.channels),
        slope_(splat(y.slope)) {
    size_t start = image * y.height * down_ + channel;
    if (y.shuffle > 1) {  // A pixel's channels are the rows of its squares, one after another.
      across_ /= y.layers * y.shuffle;
      down_ /= y.layers;
      const size_t row = channel / across_, slice = image * y.layers + row / y.shuffle;
      start = slice * y.height * down_ + row % y.shuffle * y.breadth * across_ + channel % across_;
    }
    to_ = y.data + start;
    streams_ = may_stream && fills_lines(to_, across_);
    residual_ = y.residual ? y.residual + start : nullptr;
  }

  SWIN_INLINE void operator()(size_t row, size_t column, Floats v) const {
    const size_t at = row * down_ + column * across_;
    if (residual_) v += load(residual_ + at, lanes_);
    streams_ ? stream(to_ + at, sloped(v, slope_)) : store(to_ + at, sloped(v, slope_), lanes_);
  }

  // For a kernel that visits a map a few channels at a time, which the hardware does not foresee.
  SWIN_INLINE void prefetch(size_t row, size_t column) const {
    const size_t at = row * down_ + column * across_;
    if (residual_) __builtin_prefetch(residual_ + at, 0, 2);
    if (!streams_) __builtin_prefetch(to_ + at, 0, 2);
  }

 private:
  size_t lanes_, across_, down_;
  bool streams_;
  Floats slope_;
  float* to_;
  const float* residual_;
};

// Writes some channels of a run of one row. `values` has a row for each pixel.
inline void write_run(const MapOutput& y, size_t image, size_t row, Range run, Range channels, Matrix values,
                      bool may_stream) {
  for (size_t i = 0; i < channels.count; i += kLanes) {
    const ChannelWriter write(y, image, channels.first + i, may_stream);
    for (size_t step = 0; step < run.count; ++step) write(row, run.first + step, load(values[step] + i));
  }
}

// Asks for these floats to be brought to the second-level cache.
SWIN_INLINE inline void fetch(const float* from, size_t count) {
  for (size_t i = 0; i < count; i += kPanel) __builtin_prefetch(from + i, 0, 2);
}

}  // namespace
}  // namespace swin
