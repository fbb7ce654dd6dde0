// Threads and scratch memory, as the kernels see them.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>

namespace swin {

class Pool {
 public:
  // Calls task(0) to task(count - 1) in any order and on any thread, and waits for them.
  template <class Task>
  void for_each(size_t count, const Task& task) {
    run(count, [](const void* state, size_t i) { (*static_cast<const Task*>(state))(i); }, &task);
  }

  // How many threads to cut work for. It affects speed only, never a result.
  virtual size_t width() const = 0;

 protected:
  using Callback = void (*)(const void* state, size_t index);
  virtual void run(size_t count, Callback callback, const void* state) = 0;
  ~Pool() = default;
};

// Runs everything on the calling thread.
Pool& serial_pool();

struct alignas(64) CacheLine {
  char bytes[64];
};

struct FreeLines {
  void operator()(CacheLine* lines) const { std::free(lines); }
};
using Lines = std::unique_ptr<CacheLine[], FreeLines>;

// Zeroed memory. A large block asks for huge pages, as small ones would overflow the TLB and map unevenly to the cache.
Lines allocate_lines(size_t bytes);

// Buffers that are alive at the same time take different slots.
enum class Slot { kInput, kHidden, kBranch, kTask, kScores, kRow, kTargets, kPlaces, kTaps, kCount };

// The calling thread's buffer for a slot: 64-byte aligned, valid until that thread asks for the slot
// again, and readable for a few vectors past its end.
void* scratch(Slot slot, size_t bytes);

}  // namespace swin
