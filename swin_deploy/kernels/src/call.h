// One run of one node: its inputs, its output and ONNX Runtime's thread pool.
#pragma once

#include <array>
#include <atomic>
#include <initializer_list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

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
  std::map<std::string, int64_t> settings{};
  float slope = 1;
  // What a run has made of a weight, by a key that starts with the weight's slot.
  std::map<std::array<size_t, 4>, Lines> packed{};
  std::mutex packing{};
};

using Shape = std::initializer_list<size_t>;
constexpr size_t kAnyLength = 0, kMostAxes = 6;

template <class Element>
struct Tensor {
  const Element* data;
  size_t shape[kMostAxes];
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
  // A float input of any rank, and its shape.
  const float* input_of_any_rank(size_t slot, std::vector<size_t>& shape);
  float* output(const std::vector<size_t>& shape);
  float* output(size_t images, size_t tokens, size_t width) { return output({images, tokens, width}); }

  // One of the operator's settings, which must lie in this range.
  size_t setting(const char* name, size_t lowest, size_t highest) const;

  // Memory that `fill` fills the first time that the node asks for this key, and that the node then keeps.
  template <class Fill>
  CacheLine* packed(std::array<size_t, 4> key, size_t bytes, const Fill& fill) {
    const std::lock_guard<std::mutex> lock(node.packing);
    Lines& kept = node.packed[key];
    if (!kept) {
      Lines lines = allocate_lines(bytes);
      fill(lines.get());
      kept = std::move(lines);
    }
    return kept.get();
  }

  size_t width() const override;

  Node& node;

 private:
  const void* input_data(size_t slot, const char* name, Shape expected, size_t* actual);
  const void* any_input(size_t slot, std::vector<size_t>& shape);
  void run(size_t count, Callback callback, const void* state) override;

  ort::Context* context_;
};

}  // namespace swin
