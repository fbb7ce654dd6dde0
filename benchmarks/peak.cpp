// Prints the GMAC/s of the kernels' INT8 dot-product step with everything in registers: the ceiling for
// a matrix product on this CPU. Usage: peak THREADS. Build with -march=native.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#ifdef __AVX512BW__
#include "../swin_deploy/kernels/src/vector_avx512.h"
#else
#include "../swin_deploy/kernels/src/vector_avx2.h"
#endif

constexpr size_t kSums = swin::kLanes == 16 ? 20 : 8, kSteps = 5000000;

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

int main(int argc, char** argv) {
  const size_t count = argc > 1 ? std::strtoul(argv[1], nullptr, 10) : 1;
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::thread> threads;
  for (size_t i = 0; i < count; ++i) threads.emplace_back(spin);
  for (auto& thread : threads) thread.join();
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  std::printf("%.1f\n", 1e-9 * count * kSteps * kSums * 4 * swin::kDotQuads * swin::kLanes / seconds.count());
}
