// A 3x3 convolution of an enlarged map, without enlarging it first.
//
// Resizing and the mixing of channels are both linear, and act on different axes. So each of the nine taps mixes the
// channels of the small map. Each result is then resized, shifted by its tap, and added up.
#pragma once

#include "product.h"
#include "resize.h"

namespace swin {
namespace {

// Whether each pixel of the small map becomes a square of four, as in most U-Nets.
inline bool doubles(const EnlargedProblem& p) {
  return p.sampling == Sampling::kNearest && p.y.height == 2 * p.x.height && p.y.breadth == 2 * p.x.breadth;
}

// The taps of one chunk of outputs, for the last few rows of the small map that a task has reached.
template <class Math>
class TappedRows {
 public:
  TappedRows(const EnlargedProblem& p, const QuantisedRows<Math>& input, size_t image, Range columns, Range rows)
      : p_(p),
        input_(input),
        first_pixel_(image * p.x.height * p.x.breadth),
        columns_(columns),
        next_(rows.first),
        end_(rows.end()),
        block_(ceil_div(2 * kRowGrain, p.x.breadth)),
        capacity_(block_ + (doubles(p) ? 1 : 2 * ceil_div(p.x.height, p.y.height) + 2)),
        ring_(scratch_matrix(Slot::kTask, capacity_ * p.x.breadth, columns.count)) {}

  // Computes the rows up to this one.
  void reach(size_t row) {
    while (next_ <= row) {
      const size_t count = least(block_, end_ - next_), breadth = p_.x.breadth;
      Target* const targets = scratch_targets(count * breadth);
      for (size_t i = 0; i < count * breadth; ++i) targets[i] = {(*this)[next_ + i / breadth][i % breadth], nullptr};
      multiply(input_, {first_pixel_ + next_ * breadth, count * breadth}, p_.taps, columns_, targets);
      next_ += count;
    }
  }

  Matrix operator[](size_t row) const { return ring_.from(row % capacity_ * p_.x.breadth); }

 private:
  const EnlargedProblem& p_;
  const QuantisedRows<Math>& input_;
  const size_t first_pixel_;
  const Range columns_;
  size_t next_;
  const size_t end_, block_, capacity_;
  const Matrix ring_;
};

// For each column of the small map and each tap across: the sum of the three taps down, at one row of the result.
// Unless the sampling `Blends`, a pixel's second source has no share.
template <bool Blends, class Math>
inline void add_taps_down(const EnlargedProblem& p, const TappedRows<Math>& taps, size_t row, size_t chunk,
                          Matrix sums) {
  Matrix sources[6];
  Floats shares[6];
  for (size_t tap = 0; tap < 3; ++tap) {
    const bool inside = row + tap - 1 < p.y.height;
    const Blend blend = blend_at(p.sampling, inside ? row + tap - 1 : row, p.x.height, p.y.height);
    sources[2 * tap] = taps[blend.first].from(0, 3 * chunk * tap);
    sources[2 * tap + 1] = taps[blend.second].from(0, 3 * chunk * tap);
    shares[2 * tap] = splat(inside ? blend.first_share : 0);
    shares[2 * tap + 1] = splat(inside ? blend.second_share : 0);
  }
  for (size_t column = 0, breadth = p.x.breadth; column < breadth; ++column) {
    const size_t start = column * sources[0].stride;
    for (size_t i = 0; i < 3 * chunk; i += kLanes) {
      Floats sum = load(sources[0].data + start + i) * shares[0];
      SWIN_EACH(source, 5) {
        if (Blends || source % 2) sum = fma(load(sources[source + 1].data + start + i), shares[source + 1], sum);
      }
      store(sums[column] + i, sum);
    }
  }
}

template <bool Blends>
inline void add_taps_across(const EnlargedProblem& p, const Blend* across, size_t image, size_t row, Range outputs,
                            size_t chunk, Matrix sums) {
  const size_t next = least(row + 1, p.y.height - 1);
  for (size_t i = 0; i < outputs.count; i += kLanes) {
    const ChannelWriter write(p.y, image, outputs.first + i);
    for (size_t column = 0, breadth = p.y.breadth; column < breadth; ++column) {
      Floats taps[3];
      SWIN_EACH(tap, 3) {
        const Blend& blend = (across - 1)[column + tap];
        const Floats first = load(sums[blend.first] + tap * chunk + i);
        taps[tap] = Blends ? blended(blend, first, load(sums[blend.second] + tap * chunk + i))
                           : first * splat(blend.first_share);
      }
      write.prefetch(next, column);
      write(row, column, taps[0] + taps[1] + taps[2]);
    }
  }
}

// Both of those in one pass, where the resize `doubles`.
template <class Math>
inline void add_doubled_taps(const EnlargedProblem& p, const TappedRows<Math>& taps, size_t image, size_t row,
                             Range outputs, size_t chunk) {
  Matrix sources[3];
  Floats shares[3];
  SWIN_EACH(tap, 3) {
    const bool inside = row + tap - 1 < p.y.height;
    sources[tap] = taps[(inside ? row + tap - 1 : row) / 2].from(0, 3 * chunk * tap);
    shares[tap] = splat(inside ? 1 : 0);
  }
  const size_t next = least(row + 1, p.y.height - 1), breadth = p.x.breadth, stride = sources[0].stride;
  for (size_t i = 0; i < outputs.count; i += kLanes) {
    const auto summed_down = [&](size_t column, size_t tap) SWIN_INLINE {
      const size_t at = column * stride + tap * chunk + i;
      return fma(load(sources[2].data + at), shares[2],
                 fma(load(sources[0].data + at), shares[0], load(sources[1].data + at)));
    };
    const ChannelWriter write(p.y, image, outputs.first + i, is_large(p.y, p.x.images));
    Floats left_of_before = splat(0), right = summed_down(0, 2);
    for (size_t column = 0; column < breadth; ++column) {
      const Floats left = summed_down(column, 0), middle = summed_down(column, 1);
      const Floats right_of_after = column + 1 < breadth ? summed_down(column + 1, 2) : splat(0);
      SWIN_EACH(half, 2) write.prefetch(next, 2 * column + half);
      write(row, 2 * column, left_of_before + middle + right);
      write(row, 2 * column + 1, left + middle + right_of_after);
      left_of_before = left;
      right = right_of_after;
    }
  }
}

// The bias belongs to the middle tap, which never falls in the padding.
template <class Math>
void enlarged_convolution(const EnlargedProblem& p, Pool& pool) {
  const size_t chunk = tapped_chunk(p.y.channels), chunks = ceil_div(p.y.channels, chunk);
  const size_t pixels = p.x.images * p.x.height * p.x.breadth, channels = p.x.channels;
  const auto input = scratch_quantised<Math>(Slot::kInput, pixels, channels);
  for_rows(pool, pixels, [&](Range rows) {
    const auto source = [&](size_t row) {
      fetch(p.x.data + (row + 2 * kLanes) * channels, channels);
      return p.x.data + row * channels;
    };
    quantise_rows(source, {0, channels}, kUnchanged, input, rows);
  });
  const Blend* const across = blends_along(p.sampling, p.x.breadth, p.y.breadth);
  for_blocks(pool, p.y.height, 1, p.y.height, p.x.images * chunks, [&](Range rows, size_t task) {
    const size_t image = task / chunks, index = task % chunks;
    const auto source_of = [&](size_t row) { return blend_at(p.sampling, row, p.x.height, p.y.height); };
    const auto last_source = [&](size_t row) { return source_of(least(row + 1, p.y.height - 1)).second; };
    const size_t first = source_of(rows.first ? rows.first - 1 : 0).first;
    TappedRows<Math> taps(p, input, image, {9 * chunk * index, 9 * chunk},
                          {first, last_source(rows.end() - 1) + 1 - first});
    const Matrix sums = scratch_matrix(Slot::kBranch, p.x.breadth, 3 * chunk);
    for (size_t row = rows.first; row < rows.end(); ++row) {
      taps.reach(last_source(row));
      if (doubles(p)) {
        add_doubled_taps(p, taps, image, row, piece(index, chunk, p.y.channels), chunk);
        continue;
      }
      const auto add_taps = [&](auto blends) {
        add_taps_down<blends.value>(p, taps, row, chunk, sums);
        add_taps_across<blends.value>(p, across, image, row, piece(index, chunk, p.y.channels), chunk, sums);
      };
      p.sampling == Sampling::kNearest ? add_taps(std::false_type{}) : add_taps(std::true_type{});
    }
    finish_streaming();
  });
}

}  // namespace
}  // namespace swin
