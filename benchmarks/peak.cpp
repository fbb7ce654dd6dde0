// Prints the GMAC/s of the kernels' INT8 dot-product step with everything in registers: the ceiling for
// a matrix product on this CPU. Usage: peak THREADS. Build with -march=native, and for AMX's tiles with -DSWIN_AMX.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#ifdef SWIN_AMX
#include <sys/syscall.h>
#include <unistd.h>

#include "../swin_deploy/kernels/src/amx.h"

// Each step is the four products of two tiles of rows and two of columns, with 64 inputs to a row.
constexpr size_t kSteps = 2000000, kStepMultiplies = 4 * 16 * 16 * 64;

static bool prepare() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

static void spin() {
  using namespace swin;
  TileShapes shapes;
  for (int tile = 0; tile < 8; ++tile) shapes.rows[tile] = 16, shapes.row_bytes[tile] = 64;
  const BorrowedTiles tiles(shapes);
  for (size_t step = 0; step < kSteps; ++step) {
    add_tile_product<0, 4, 6>();
    add_tile_product<1, 4, 7>();
    add_tile_product<2, 5, 6>();
    add_tile_product<3, 5, 7>();
  }
}
#else
#ifdef __AVX512BW__
#include "../swin_deploy/kernels/src/vector_avx512.h"
#else
#include "../swin_deploy/kernels/src/vector_avx2.h"
#endif

constexpr size_t kSums = swin::kLanes == 16 ? 20 : 8, kSteps = 5000000;
constexpr size_t kStepMultiplies = kSums * 4 * swin::kDotQuads * swin::kLanes;

static bool prepare() { return true; }

static void spin() {
  swin::Sums sums[kSums] = {};
  swin::Ints a[2] = {}, b[2] = {};
  asm volatile("" : "+v"(b[0]), "+v"(b[1]));
  for (size_t step = 0; step < kSteps; ++step) {
#pragma GCC unroll 20
    for (auto& sum : sums) {
      asm volatile("" : "+v"(a[0]), "+v"(a[1]));
      sum = swin::add_dot(sum, a, b);
    }
  }
#pragma GCC unroll 20
  for (auto& sum : sums) asm volatile("" : : "v"(sum));
}
#endif

int main(int argc, char** argv) {
  if (!prepare()) return 1;
  const size_t count = argc > 1 ? std::strtoul(argv[1], nullptr, 10) : 1;
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::thread> threads;
  for (size_t i = 0; i < count; ++i) threads.emplace_back(spin);
  for (auto& thread : threads) thread.join();
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  std::printf("%.1f\n", 1e-9 * count * kSteps * kStepMultiplies / seconds.count());
}
