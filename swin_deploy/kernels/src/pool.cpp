#include "pool.h"

#include <vector>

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

void* scratch(Slot slot, size_t bytes) {
  thread_local std::vector<CacheLine> buffers[static_cast<size_t>(Slot::kCount)];
  auto& buffer = buffers[static_cast<size_t>(slot)];
  const size_t lines = bytes / sizeof(CacheLine) + 3;
  if (buffer.size() < lines) buffer = std::vector<CacheLine>(lines);
  return buffer.data();
}

}  // namespace swin
