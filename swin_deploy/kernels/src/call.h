// One run of one node: its inputs, its output and ONNX Runtime's thread pool.
#pragma once

#include <atomic>
#include <initializer_list>
#include <map>
#include <memory>
#include <mutex>

#include "ort_api.h"
#include "pool.h"

namespace swin {

// An exception that carries an error status from ONNX Runtime, so that the operator can return it.
struct OrtFailure {
  ort::Status* status;
};

inline void check(ort::Status* status) {
  if (status) throw OrtFailure{status};
}

// Throws std::invalid_argument unless the condition holds.
void require(bool condition, const char* what);

// A node's attributes, and all that it keeps between runs.
struct Node {
  const ort::Api* api;
  int64_t version, size;
  float epsilon;
  // The C API does not tell the pool's size, so we count the threads that take a task.
  std::atomic<size_t> threads_seen{1};
  // The scales and int16 weights that the first run makes of each float16 input, by its slot.
  std::map<size_t, std::unique_ptr<CacheLine[]>> packed{};
  std::mutex packing{};
};

using Shape = std::initializer_list<size_t>;
constexpr size_t kAnyLength = 0;

template <class Element>
struct Tensor {
  const Element* data;
  size_t shape[4];
};

class Call final : public Pool {
 public:
  Call(Node& node, ort::Context* context) : node(node), context_(context) {}

  // The input in a slot, which must have this shape and not be empty. ONNX Runtime has checked its type.
  template <class Element = float>
  Tensor<Element> input(size_t slot, const char* name, Shape shape) {
    Tensor<Element> tensor{};
    tensor.data = static_cast<const Element*>(input_data(slot, name, shape, tensor.shape));
    return tensor;
  }
  float* output(size_t images, size_t tokens, size_t width);

  size_t width() const override;

  Node& node;

 private:
  const void* input_data(size_t slot, const char* name, Shape expected, size_t* actual);
  void run(size_t count, Callback callback, const void* state) override;

  ort::Context* context_;
};

}  // namespace swin
