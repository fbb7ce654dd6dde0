#include "bias_tables.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "problem.h"

namespace swin {
namespace {

using Indices = std::vector<size_t>;

// A shift cuts each of up to three axes in two.
constexpr size_t kMostRegions = 8;
// In a window up to this size, attending each region by itself costs more than it saves.
constexpr size_t kLargestUndivided = 64;
// This bounds the search. A period is a row of a window, or a slice of one with three axes.
constexpr size_t kLongestPeriod = 256;

// A relative bias stays the same when a key and a query both move on by one row of the window. This finds the shortest
// such move, or gives the number of tokens.
size_t period_of(const float* bias, size_t heads, size_t area, const Indices& slots) {
  const size_t size = slots.size();
  const auto repeats_after = [&](size_t period) {
    for (const float* square = bias; square < bias + heads * area * area; square += area * area) {
      for (size_t key = period; key < size; ++key) {
        const float *const row = square + slots[key] * area, *const earlier = square + slots[key - period] * area;
        for (size_t query = period; query < size; ++query) {
          if (row[slots[query]] != earlier[slots[query - period]]) return false;
        }
      }
    }
    return true;
  };
  for (size_t period = 1; period <= least(size / 2, kLongestPeriod); ++period) {
    if (repeats_after(period)) return period;
  }
  return size;
}

struct Separation {
  std::vector<Indices> regions;
  float barrier = std::numeric_limits<float>::infinity();
};

// It has no regions unless the mask is zero within each, and negative between them.
Separation separation_by(const float* mask, size_t area) {
  Separation found;
  std::vector<size_t> region_of(area);
  for (size_t slot = 0; slot < area; ++slot) {
    const auto sees = [&](const Indices& region) { return mask[slot * area + region[0]] == 0; };
    region_of[slot] = std::find_if(found.regions.begin(), found.regions.end(), sees) - found.regions.begin();
    if (region_of[slot] == kMostRegions) return {};
    if (region_of[slot] == found.regions.size()) found.regions.emplace_back();
    found.regions[region_of[slot]].push_back(slot);
  }
  for (size_t key = 0; key < area; ++key) {
    for (size_t query = 0; query < area; ++query) {
      const float value = mask[key * area + query];
      const bool together = region_of[key] == region_of[query];
      if (!(together ? value == 0 : value < 0)) return {};
      if (!together) found.barrier = std::min(found.barrier, -value);
    }
  }
  return found;
}

}  // namespace

BiasTables::BiasTables(const float* bias, size_t heads, size_t area, const float* masks, size_t kinds) {
  Indices all(area);
  std::iota(all.begin(), all.end(), 0);
  whole_ = add_region(bias, heads, area, std::move(all));
  for (size_t head = 0; head < heads; ++head) {
    const float* const table = whole_.tables + head * whole_.table_size;
    const auto [lowest, highest] = std::minmax_element(table, table + whole_.table_size);
    spreads_.push_back((*highest - *lowest) / kScoreUnit);
  }
  divisions_.resize(kinds);
  for (size_t kind = 1; kind < kinds && area > kLargestUndivided; ++kind) {
    Separation found = separation_by(masks + kind * area * area, area);
    std::vector<Region>& regions = regions_.emplace_back();
    for (Indices& slots : found.regions) regions.push_back(add_region(bias, heads, area, std::move(slots)));
    divisions_[kind] = {regions.data(), regions.size(), found.barrier};
  }
}

BiasTables::BiasTables(const float* bias, size_t heads, size_t keys, size_t queries) {
  const size_t length =
      round_up(queries, kPanel) | kPanel;  // An odd number of cache lines spreads rows over cache sets.
  Indices& rows = indices_.emplace_back(keys);
  std::vector<float>& tables = tables_.emplace_back(heads * keys * length);
  for (size_t key = 0; key < keys; ++key) rows[key] = key * length;
  for (size_t row = 0; row < heads * keys; ++row) {
    for (size_t query = 0; query < queries; ++query)
      tables[row * length + query] = bias[row * queries + query] * kScoreUnit;
  }
  whole_ = {queries, keys, nullptr, rows.data(), tables.data(), keys * length};
}

// Keys that are a whole number of periods apart share one longer row, in which the later key starts earlier.
Region BiasTables::add_region(const float* bias, size_t heads, size_t area, Indices own_slots) {
  const Indices& slots = indices_.emplace_back(std::move(own_slots));
  const size_t size = slots.size(), period = period_of(bias, heads, area, slots);
  const size_t lead = round_up(size, period) - period, length = lead + size, table_size = period * length;
  Indices& rows = indices_.emplace_back(size);
  std::vector<float>& tables = tables_.emplace_back(heads * table_size + kPanel);
  for (size_t key = 0; key < size; ++key) {
    rows[key] = key % period * length + lead - key / period * period;
    for (size_t head = 0; head < heads; ++head) {
      const float* const from = bias + (head * area + slots[key]) * area;
      float* const to = &tables[head * table_size + rows[key]];
      // The key one period earlier has written all the rest.
      for (size_t query = 0; query < (key < period ? size : period); ++query)
        to[query] = from[slots[query]] * kScoreUnit;
    }
  }
  return {size, size, slots.data(), rows.data(), tables.data(), table_size};
}

}  // namespace swin
