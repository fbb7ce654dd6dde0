#include "call.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace swin {

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

const void* Call::input_data(size_t slot, const char* name, Shape expected, size_t* actual) {
  const ort::Api& api = *node.api;
  const ort::Value* value = nullptr;
  check(api.KernelContext_GetInput(context_, slot, &value));
  require(value != nullptr, "an input is missing");

  ort::TensorInfo* info = nullptr;
  size_t rank = 0;
  int64_t lengths[4] = {};
  check(api.GetTensorTypeAndShape(value, &info));
  ort::Status* status = api.GetDimensionsCount(info, &rank);
  if (!status && rank == expected.size()) status = api.GetDimensions(info, lengths, rank);
  api.ReleaseTensorTypeAndShapeInfo(info);
  check(status);

  for (size_t axis = 0; axis < expected.size(); ++axis) {
    const size_t wanted = expected.begin()[axis];
    actual[axis] = static_cast<size_t>(lengths[axis]);
    if (lengths[axis] <= 0 || (wanted != kAnyLength && wanted != actual[axis])) {
      throw std::invalid_argument(std::string(name) + " has the wrong shape");
    }
  }
  void* data = nullptr;
  check(api.GetTensorMutableData(const_cast<ort::Value*>(value), &data));
  return data;
}

float* Call::output(size_t images, size_t tokens, size_t width) {
  const int64_t shape[] = {static_cast<int64_t>(images), static_cast<int64_t>(tokens), static_cast<int64_t>(width)};
  ort::Value* value = nullptr;
  void* data = nullptr;
  check(node.api->KernelContext_GetOutput(context_, size_t{0}, shape, size_t{3}, &value));
  require(value != nullptr, "the output is missing");
  check(node.api->GetTensorMutableData(value, &data));
  return static_cast<float*>(data);
}

// Threads are counted as they take tasks. Assume two at least, or the first run would have no task for a second.
size_t Call::width() const { return std::max<size_t>(node.threads_seen.load(std::memory_order_relaxed), 2); }

void Call::run(size_t count, Callback callback, const void* state) {
  static std::atomic<uint64_t> loops{0};
  struct Loop {
    Callback callback;
    const void* state;
    uint64_t id;
    std::atomic<size_t> threads{0};
    std::atomic<bool> out_of_memory{false};
  } loop{callback, state, ++loops};

  const auto task = [](void* argument, size_t index) {
    Loop& own = *static_cast<Loop*>(argument);
    thread_local uint64_t last_joined = 0;
    if (last_joined != own.id) ++own.threads;
    last_joined = own.id;
    try {
      own.callback(own.state, index);
    } catch (const std::exception&) {  // Nothing may be thrown through ONNX Runtime's workers.
      own.out_of_memory = true;
    }
  };
  check(node.api->KernelContext_ParallelFor(context_, +task, count, size_t{0}, &loop));
  if (loop.out_of_memory) throw std::bad_alloc();
  if (loop.threads > node.threads_seen) node.threads_seen = loop.threads.load();
}

}  // namespace swin
