// Stands in for src/amx.h on a CPU without AMX. It aborts on whatever makes the real instructions fault.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace swin {
namespace {

constexpr size_t kMostTileRows = 16, kTileRowBytes = 64, kTiles = 8;

struct TileShapes {
  uint16_t row_bytes[kTiles] = {};
  uint8_t rows[kTiles] = {};
};

thread_local TileShapes shapes;
thread_local uint8_t tiles[kTiles][kMostTileRows][kTileRowBytes];

inline void fault_unless(bool legal) {
  if (!legal) std::abort();
}

struct BorrowedTiles {
  explicit BorrowedTiles(const TileShapes& wanted) {
    shapes = wanted;
    for (size_t tile = 0; tile < kTiles; ++tile) {
      fault_unless(shapes.rows[tile] && shapes.rows[tile] <= kMostTileRows);
      fault_unless(shapes.row_bytes[tile] && shapes.row_bytes[tile] <= kTileRowBytes);
      fault_unless(shapes.row_bytes[tile] % 4 == 0);
    }
  }
  ~BorrowedTiles() { shapes = {}; }
};

template <int Tile>
void zero_tile() {
  fault_unless(shapes.rows[Tile]);
  std::memset(tiles[Tile], 0, sizeof tiles[Tile]);
}

template <int Tile>
void load_tile(const void* from, size_t, size_t stride) {
  zero_tile<Tile>();
  for (size_t r = 0; r < shapes.rows[Tile]; ++r) {
    std::memcpy(tiles[Tile][r], static_cast<const char*>(from) + r * stride, shapes.row_bytes[Tile]);
  }
}

template <int Tile>
void store_tile(void* to, size_t stride) {
  for (size_t r = 0; r < shapes.rows[Tile]; ++r) {
    std::memcpy(static_cast<char*>(to) + r * stride, tiles[Tile][r], shapes.row_bytes[Tile]);
  }
}

// A signed byte is the unsigned one with its top bit flipped, less 128.
template <int Sum, int Left, int Right, bool Signed = false>
void add_tile_product() {
  fault_unless(shapes.rows[Sum] == shapes.rows[Left] && shapes.row_bytes[Sum] == shapes.row_bytes[Right]);
  fault_unless(shapes.row_bytes[Left] == 4 * shapes.rows[Right]);
  for (size_t r = 0; r < shapes.rows[Sum]; ++r) {
    __m512i sums = _mm512_loadu_si512(tiles[Sum][r]);
    for (size_t k = 0; k < shapes.rows[Right]; ++k) {
      int32_t quad;
      std::memcpy(&quad, &tiles[Left][r][4 * k], sizeof quad);
      const __m512i right = _mm512_loadu_si512(tiles[Right][k]), bias = _mm512_set1_epi8(Signed ? -128 : 0);
      sums = _mm512_dpbusd_epi32(sums, _mm512_xor_si512(_mm512_set1_epi32(quad), bias), right);
      sums = _mm512_sub_epi32(sums, _mm512_dpbusd_epi32(_mm512_setzero_si512(), bias, right));
    }
    _mm512_storeu_si512(tiles[Sum][r], sums);
  }
}

template <int Sum, int Left, int Right>
void add_signed_tile_product() {
  add_tile_product<Sum, Left, Right, true>();
}

}  // namespace
}  // namespace swin
