// AMX's eight tile registers. These are assembly because GCC's intrinsics do not say that they touch memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace swin {
namespace {

constexpr size_t kMostTileRows = 16;

struct alignas(64) TileShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

// A guard that sets the thread's tile shapes and later restores them, since ONNX Runtime may set its own only once.
class BorrowedTiles {
 public:
  explicit BorrowedTiles(const TileShapes& shapes) {
    asm volatile("sttilecfg %0" : "=m"(before_));
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  ~BorrowedTiles() { asm volatile("ldtilecfg %0" : : "m"(before_)); }

 private:
  TileShapes before_;
};

template <int Tile>
inline void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
inline void load_tile(const void* from, [[maybe_unused]] size_t rows, size_t stride) {
#ifdef __SANITIZE_ADDRESS__  // The sanitizer does not check assembly, so read the first and last rows here.
  asm volatile("" : : "r"(*static_cast<const char*>(from)), "r"(static_cast<const char*>(from)[(rows - 1) * stride]));
#endif
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(Tile), "r"(from), "r"(stride) : "memory");
}

template <int Tile>
inline void store_tile(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(Tile), "r"(to), "r"(stride) : "memory");
}

// Adds unsigned Left times signed Right to Sum.
template <int Sum, int Left, int Right>
inline void add_tile_product() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(Left), "i"(Right));
}

// The same for signed Left.
template <int Sum, int Left, int Right>
inline void add_signed_tile_product() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(Left), "i"(Right));
}

}  // namespace
}  // namespace swin
