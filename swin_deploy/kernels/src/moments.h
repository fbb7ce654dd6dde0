// The mean and the variance of each channel of a map, which a convolution can gather from its results as it writes
// them.
//
// A map is cut into cells, in a way that neither the batch nor the thread count changes. One task tallies a cell in
// floats, and the cells are then added in doubles.
#pragma once

#include "map_output.h"
#include "schedule.h"

namespace swin {
namespace {

// For each channel of one cell: how many values it has had, their mean, and the sum of squares about that.
struct Tally {
  float *counts, *means, *squares;

  explicit operator bool() const { return counts; }

  // Adds some pixels' values for the vector of channels that starts at `channel`. They are summed a few at a time and
  // about the first of those, so that a large mean costs no digits.
  __attribute__((noinline)) void add(size_t channel, Matrix values, size_t pixels, size_t lanes = kLanes) const {
    constexpr size_t kAtOnce = 16;
    Floats count = load(counts + channel), mean = load(means + channel), total = load(squares + channel);
    for (size_t first = 0; first < pixels; first += kAtOnce) {
      const size_t end = least(first + kAtOnce, pixels);
      const Floats origin = load(values[first], lanes), own = splat(static_cast<float>(end - first));
      Floats sum = splat(0), square = splat(0);
      for (size_t pixel = first + 1; pixel < end; ++pixel) {
        const Floats gap = load(values[pixel], lanes) - origin;
        sum += gap;
        square = fma(gap, gap, square);
      }
      const Floats offset = sum / own, gap = origin - mean + offset, shift = gap * (own / (count + own));
      total += fma(shift * count, gap, max(splat(0), fma(-offset, sum, square)));
      mean += shift;
      count += own;
    }
    store(counts + channel, count);
    store(means + channel, mean);
    store(squares + channel, total);
  }
};

// The cells of some images. Where no `moments` are wanted, it does nothing, and each of its tallies is false.
class Tallies {
 public:
  Tallies(Moments* moments, size_t channels, size_t cells, size_t images = 1)
      : moments_(moments),
        channels_(channels),
        cells_(cells),
        images_(images),
        rows_{nullptr, round_up(channels, kPanel)} {
    if (!moments) return;
    const size_t bytes = 3 * images * cells * rows_.stride * sizeof(float);
    rows_.data = static_cast<float*>(__builtin_memset(scratch(Slot::kBranch, bytes), 0, bytes));
  }

  Tally operator[](size_t cell) const {
    return moments_ ? Tally{rows_[3 * cell], rows_[3 * cell + 1], rows_[3 * cell + 2]} : Tally{};
  }

  // Writes the moments, once every cell is complete.
  __attribute__((noinline)) void finish(Pool& pool) const {
    if (!moments_) return;
    const size_t panels = rows_.stride / kPanel;
    pool.for_each(images_ * panels, [&](size_t i) { join(i / panels, piece(i % panels, kPanel, channels_)); });
  }

 private:
  void join(size_t image, Range channels) const {
    const float* const origins = (*this)[image * cells_].means + channels.first;
    double pixels = 0, sums[kPanel] = {}, squares[kPanel] = {};
    for (size_t cell = 0; cell < cells_; ++cell) {
      const Tally own = (*this)[image * cells_ + cell];
      const double count = own.counts[channels.first];
      pixels += count;
      for (size_t c = 0; c < kPanel; ++c) {
        const double gap = double{own.means[channels.first + c]} - origins[c];
        sums[c] += count * gap;
        squares[c] += own.squares[channels.first + c] + count * gap * gap;
      }
    }
    for (size_t c = 0; c < channels.count; ++c) {
      const double gap = sums[c] / pixels;
      moments_[image * channels_ + channels.first + c] = {origins[c] + gap, squares[c] / pixels - gap * gap};
    }
  }

  Moments* moments_;
  size_t channels_, cells_, images_;
  Matrix rows_;
};

// As `schedule_rows`, for phases(chunk, pool, tally) that write y. If its moments are wanted, each chunk is a cell.
template <class Phases>
inline void schedule_tallied(Pool& threads, const MapOutput& y, size_t total, size_t shortest, size_t longest,
                             const Phases& phases) {
  if (!y.moments) {
    return schedule_rows(threads, total, shortest, longest, [&](Range chunk, Pool& pool) { phases(chunk, pool, {}); });
  }
  const size_t cells = ceil_div(total, longest);
  const Tallies tallies(y.moments, y.channels, cells);
  threads.for_each(cells, [&](size_t i) { phases(piece(i, longest, total), serial_pool(), tallies[i]); });
  tallies.finish(threads);
}

// The moments of a map that is already written.
inline void measure(const MeasureProblem& p, Pool& pool) {
  constexpr size_t kCellPixels = 256, kRunPixels = 16;
  const size_t area = p.x.height * p.x.breadth, channels = p.x.channels, cells = ceil_div(area, kCellPixels);
  const size_t ahead = most(kFloatsAhead, kRunPixels * channels);
  const Tallies tallies(p.moments, channels, cells, p.x.images);
  for_blocks(pool, p.x.images * cells, 1, cells, 1, [&](Range some, size_t) {
    for (size_t cell = some.first; cell < some.end(); ++cell) {
      const Range pixels = piece(cell % cells, kCellPixels, area);
      const Matrix values{const_cast<float*>(p.x.at(cell / cells, 0, pixels.first)), channels};
      for (size_t first = 0; first < pixels.count; first += kRunPixels) {
        const size_t count = least(kRunPixels, pixels.count - first);
        for (size_t i = 0; i < channels; i += kLanes) {
          fetch(values[first] + ahead + i * count, kLanes * count);
          tallies[cell].add(i, values.from(first, i), count, least(kLanes, channels - i));
        }
      }
    }
  });
  tallies.finish(pool);
}

}  // namespace
}  // namespace swin
