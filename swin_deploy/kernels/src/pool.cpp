#include "pool.h"

#include <sys/mman.h>

#include <cstring>
#include <new>

namespace swin {
namespace {

class SerialPool final : public Pool {
  size_t width() const override { return 1; }
  void run(size_t count, Callback callback, const void* state) override {
    for (size_t i = 0; i < count; ++i) callback(state, i);
  }
};

}  // namespace

Pool& serial_pool() {
  static SerialPool pool;
  return pool;
}

Lines allocate_lines(size_t bytes) {
  constexpr size_t kHugePage = size_t{1} << 21;
  const size_t alignment = bytes >= kHugePage ? kHugePage : sizeof(CacheLine);
  void* memory = nullptr;
  if (posix_memalign(&memory, alignment, bytes)) throw std::bad_alloc();
  if (bytes >= kHugePage) madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  std::memset(memory, 0, bytes);
  return Lines(static_cast<CacheLine*>(memory));
}

void* scratch(Slot slot, size_t bytes) {
  struct Buffer {
    Lines lines;
    size_t bytes = 0;
  };
  thread_local Buffer buffers[static_cast<size_t>(Slot::kCount)];
  Buffer& buffer = buffers[static_cast<size_t>(slot)];
  const size_t wanted = (bytes / sizeof(CacheLine) + 3) * sizeof(CacheLine);
  if (buffer.bytes < wanted) buffer = {allocate_lines(wanted), wanted};
  return buffer.lines.get();
}

}  // namespace swin
