// What attention reads of a position bias and of shift masks, once bias_tables.cpp has worked out their structure.
#pragma once

#include <cstddef>

namespace swin {

// Scores are kept in a unit in which a factor of two in a weight is 2 ** 23, as in the bits of a float.
constexpr float kOctave = 0x1p23f, kScoreUnit = 1.44269504f * kOctave;

// Tokens of a window that attend to each other, with their position bias in score units.
struct Region {
  size_t queries, keys;  // the same tokens, but in a gathered attention
  const size_t* slots;   // [queries]: each one's place in the window
  const size_t* rows;    // [keys]: where a key's bias for all the queries starts in a head's table
  const float* tables;   // [heads][table_size], readable for a vector past the end
  size_t table_size;
};

// A mask that only keeps a few regions from seeing each other. There are no regions if it does anything else.
struct Division {
  const Region* regions;
  size_t count;
  float barrier;  // the least that it takes from a score between two regions
};

struct WindowBias {
  Region whole;
  const float* spreads;       // [heads]: the highest bias less the lowest
  const Division* divisions;  // [kinds]; null if the masks may change from run to run
};

}  // namespace swin
