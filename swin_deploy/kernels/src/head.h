// Attention for one head of one window. A block of queries meets one block of keys after another.
#pragma once

#include "schedule.h"
#include "scores.h"

namespace swin {
namespace {

struct Head {
  Matrix query, key, value;  // each [token][depth], in scratch
  Matrix out;                // [slot][depth]
  size_t index, depth;
  // It computes every `parts`th block of queries, from this one on. No result depends on that.
  size_t part, parts;
};

// How many parts each of these heads is cut into. Every part lays out all the keys and values again.
inline size_t parts_of_heads(const Pool& pool, size_t heads, size_t queries) {
  if (are_enough_tasks(pool, heads)) return 1;
  return least(ceil_div(kTasksPerThread * pool.width(), heads), ceil_div(most(queries, 2) - 1, kTileColumns));
}

// Scales each row to the given length, for V2's cosine attention. A zero row stays zero.
inline void set_length(Matrix rows, size_t count, size_t depth, float length) {
  for (size_t first = 0; first < count; first += kLanes) {
    float gains[kLanes];
    store(gains, splat(length) / max(splat(1e-12f), lengths_of(rows.from(first), count - first, depth)));
    for (size_t r = 0; r < least(kLanes, count - first); ++r) {
      float* const row = rows[first + r];
      for_vectors(depth, [&](size_t i, size_t n) { store(row + i, load(row + i, n) * splat(gains[r]), n); });
    }
  }
}

// The weighted values of some channels, for a block of queries.
struct Mixing {
  const float* weights;  // [step of keys][query]
  size_t steps;
  Matrix values;  // [step of keys][channel]
  size_t channels;
  float* sums;             // [query][kTileColumns], over the earlier keys
  const Running* running;  // has the factors of those sums and the new ones, or is null if there are no earlier keys
  const float* inverses;   // [query]: one over the sum of its weights, or null if there are later keys
  const float* units;      // [channel]
  Matrix out;              // [slot][channel]
  const size_t* slots;     // [query]
  size_t queries;
};

template <class Math, size_t Vectors>
__attribute__((noinline)) void mix_values(const Mixing& given) {
  const Mixing m = given;  // A copy cannot be changed by the stores, so it stays in registers.
  for_tiles(m.queries, [&](size_t first, auto height) SWIN_INLINE {
    constexpr size_t rows = height.value;
    Floats sums[rows][Vectors];
    small_tile<Math, rows, Vectors>({m.weights + first, 1, kScoreStride}, m.values.data, m.values.stride, m.steps,
                                    [&](size_t r, size_t i, Floats v) SWIN_INLINE { sums[r][i / kLanes] = v; });
    float* const earlier = m.sums + first * kTileColumns;
    const auto each = [&](const auto& body) SWIN_INLINE {
      SWIN_EACH(r, rows) {
        SWIN_EACH(v, Vectors) body(r, earlier + r * kTileColumns + v * kLanes, sums[r][v]);
      }
    };
    if (m.running) {
      each([&](size_t r, const float* kept, Floats& v) SWIN_INLINE {
        v = fma(load(kept), splat(m.running->earlier[first + r]), v * splat(m.running->latest[first + r]));
      });
    }
    if (!m.inverses) return each([&](size_t, float* kept, Floats v) SWIN_INLINE { store(kept, v); });
    constexpr size_t last = Vectors - 1;
    SWIN_EACH(r, rows) {
      const Floats inverse = splat(m.inverses[first + r]);
      float* const to = m.out[m.slots[first + r]];
      SWIN_EACH(v, Vectors) {
        store(to + v * kLanes, sums[r][v] * inverse * load(m.units + v * kLanes),
              v < last ? kLanes : m.channels - last * kLanes);
      }
    }
  });
}

// The length of the blocks when `total` is cut evenly, into as few as can be of `longest` at most.
inline size_t even_block(size_t total, size_t longest, size_t grain) {
  return round_up(ceil_div(total, ceil_div(total, longest)), grain);
}

// The head's queries, keys and values are those of the region alone. `mask` may be given only with the whole window.
template <class InScores, class InMixing>
__attribute__((noinline)) void attend_region(const Head& head, const Region& region, const float* mask) {
  const size_t size = region.keys, depth = head.depth;
  const bool has_lone_query = size == region.queries && size > 1 && size < kBlockKeys && size % kLanes == 1;
  const size_t rest = region.queries - has_lone_query, query_step = even_block(rest, kTileColumns, kLanes);
  const size_t key_step = even_block(size, kBlockKeys, 8);
  if (head.part * query_step >= rest) return;

  const size_t steps = ceil_div(depth, InScores::kInputs), padded_steps = round_up(steps, kLanes);
  const size_t channels = round_up(depth, kLanes), value_rows = ceil_div(size, InMixing::kInputs);
  const size_t floats = kBlockKeys * kScoreStride + padded_steps * (kTileColumns + size) + channels * (value_rows + 1) +
                        round_up(depth, kTileColumns) * kScoreStride;
  auto* const weights = static_cast<float*>(scratch(Slot::kScores, floats * sizeof(float)));
  const Matrix queries{weights + kBlockKeys * kScoreStride, kTileColumns};
  const Matrix keys{queries[padded_steps], padded_steps}, values{keys[size], channels};
  float *const units = values[value_rows], *const sums = units + channels;

  const Floats query_scale = score_scale<InScores>(head.query, region.queries, depth);
  const Floats key_scale = score_scale<InScores>(head.key, size, depth);
  lay_keys<InScores>(head.key, size, depth, key_scale, keys);
  lay_values<InMixing>(head.value, size, depth, values, units);
  const float unit = kScoreUnit / query_scale[0] / key_scale[0];
  const Scoring scoring{keys, size, steps, unit, region.tables + head.index * region.table_size, region.rows, mask};

  for (size_t block = head.part; block * query_step < rest; block += head.parts) {
    const Range own = piece(block, query_step, rest);
    const bool takes_lone_query = has_lone_query && own.end() == rest;
    const size_t count = own.count + takes_lone_query;
    Running running;
    lay_queries<InScores>(head.query.from(own.first), own.count, depth, query_scale, queries.data);
    for (size_t run = 0; run * key_step < size; ++run) {
      const Range some = piece(run, key_step, size);
      alignas(64) float peaks[kScoreStride], inverses[kScoreStride];
      with_constant<kTileVectors>(ceil_div(own.count, kLanes), [&](auto vectors) {
        score_queries<InScores, vectors.value>(scoring, own, some, queries.data, weights, peaks);
      });
      if (takes_lone_query) {
        lay_keys<InScores>(head.query.from(rest), 1, depth, query_scale, queries);
        score_last_query<InScores>(scoring, queries.data, weights + own.count, peaks + own.count);
      }
      weigh_block<InMixing>(weights, count, some.count, peaks, !run, running);
      const bool ends = some.end() == size;
      for (size_t i = 0; ends && i < count; i += kLanes) store(inverses + i, splat(1) / load(running.sums + i));
      for (size_t first = 0; first < depth; first += kTileColumns) {
        const Mixing mixing{weights,
                            ceil_div(some.count, InMixing::kInputs),
                            values.from(some.first / InMixing::kInputs, first),
                            least(kTileColumns, depth - first),
                            sums + first * kScoreStride,
                            run ? &running : nullptr,
                            ends ? inverses : nullptr,
                            units + first,
                            head.out.from(0, first),
                            region.slots + own.first,
                            count};
        with_constant<kTileVectors>(ceil_div(mixing.channels, kLanes),
                                    [&](auto vectors) { mix_values<InMixing, vectors.value>(mixing); });
      }
    }
  }
}

template <class Math>
constexpr auto attend = attend_region<typename Math::InScores, typename Math::InMixing>;

// NaN if there is one.
inline float longest(Matrix rows, size_t count, size_t depth) {
  Floats lengths = splat(0);
  for (size_t first = 0; first < count; first += kLanes) {
    lengths = larger(lengths, lengths_of(rows.from(first), count - first, depth));
  }
  return reduce_all(lengths, larger)[0];
}

// A finite mask need not hide a key: V2's scores reach 100, as its mask does. No product exceeds that of the two
// lengths. So this is true only if each masked key weighs less than e ** -30 of any other, which no arithmetic
// resolves.
inline bool hides_keys(const Division& division, const Head& head, const WindowBias& bias) {
  constexpr float kMargin = 30;
  const auto longest_of = [&](Matrix rows) { return longest(rows, bias.whole.keys, head.depth); };
  return 2 * longest_of(head.query) * longest_of(head.key) + bias.spreads[head.index] + kMargin < division.barrier;
}

// Where a mask hides the regions of a window from each other, each is attended by itself. A token's query, key and
// value must lie side by side.
template <class Math>
inline void attend_window(const Head& head, const WindowBias& bias, const float* masks, size_t kind) {
  if (!kind) return attend<Math>(head, bias.whole, nullptr);
  const Division division = bias.divisions ? bias.divisions[kind] : Division{};
  if (!division.count || !hides_keys(division, head, bias)) {
    return attend<Math>(head, bias.whole, masks + kind * bias.whole.keys * bias.whole.keys);
  }
  const size_t depth = head.depth;
  const Matrix copy = scratch_matrix(Slot::kRow, bias.whole.keys, 3 * depth);
  for (size_t i = 0; i < division.count; ++i) {
    const Region& region = division.regions[i];
    for (size_t token = 0; token < region.keys; ++token) {
      float* const to = copy[token];
      const float* const from = head.query[region.slots[token]];
      for (size_t channel = 0; channel < 3 * depth; channel += kLanes) store(to + channel, load(from + channel));
    }
    // Small regions have few blocks, so the parts take turns to begin.
    attend<Math>({copy, copy.from(0, depth), copy.from(0, 2 * depth), head.out, head.index, depth,
                  (head.part + i) % head.parts, head.parts},
                 region, nullptr);
  }
}

}  // namespace
}  // namespace swin
