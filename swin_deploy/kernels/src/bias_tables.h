// Finding the structure of a position bias and of shift masks, which a graph stores as plain squares.
#pragma once

#include <deque>
#include <vector>

#include "windows.h"

namespace swin {

class BiasTables {
 public:
  // `bias` is [heads][key][query], and `masks` is [kinds][key][query]. With no kinds, no window is ever divided.
  BiasTables(const float* bias, size_t heads, size_t area, const float* masks, size_t kinds);
  // For keys that are other tokens than the queries. It has only a whole region, without its slots.
  BiasTables(const float* bias, size_t heads, size_t keys, size_t queries);
  BiasTables(const BiasTables&) = delete;

  WindowBias view() const { return {whole_, spreads_.data(), divisions_.empty() ? nullptr : divisions_.data()}; }

 private:
  using Indices = std::vector<size_t>;

  Region add_region(const float* bias, size_t heads, size_t area, Indices slots);

  std::deque<Indices> indices_;
  std::deque<std::vector<float>> tables_;
  std::deque<std::vector<Region>> regions_;
  std::vector<Division> divisions_;
  std::vector<float> spreads_;
  Region whole_;
};

}  // namespace swin
