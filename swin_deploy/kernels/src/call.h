// One run of one node: its inputs, its output and ONNX Runtime's thread pool.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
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

// Names something that a node makes of its constants. It starts with the slot of the weight.
using Key = std::array<size_t, 4>;

struct Input {
  const void* data;
  std::vector<size_t> shape;
};

// A node's attributes, and all that it keeps between runs.
struct Node {
  const ort::Api* api;
  int64_t version, size;
  float epsilon;
  // The C API does not tell the pool's size. Unless our loader has, we count the threads that take a task.
  size_t threads_stated = 0;
  std::atomic<size_t> threads_seen{1};
  std::map<std::string, int64_t> settings{};
  float slope = 1;
  std::atomic<size_t> checked_tokens{0};  // for which its gather index, if a constant, has been found right
  std::string description{};              // of its operator, its kernels and its attributes
  std::vector<size_t> constant_bytes{};   // for each input, the size of an element, or 0 if it is not a constant
  // Asking ONNX Runtime for every weight takes as long as a small node's work on many cores, so only the first run
  // does.
  std::vector<Input> constants{};
  std::atomic<bool> has_constants{false};
  std::map<Key, std::shared_ptr<void>> kept{};
  std::mutex keeping{};
};

// How long each task of a call took, in seconds, and how many tasks each of its loops had.
struct TaskTimes {
  std::vector<double> seconds;
  std::vector<size_t> loops;
};

class Stopwatch {
 public:
  // The seconds since the last lap, or since it was made.
  double lap() {
    const Clock::time_point before = std::exchange(start_, Clock::now());
    return std::chrono::duration<double>(start_ - before).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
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
  Call(Node& node, ort::Context* context);

  // The input in a slot, which must have this shape and not be empty. ONNX Runtime has checked its type.
  template <class Element = float>
  Tensor<Element> input(size_t slot, const char* name, Shape shape) {
    Tensor<Element> tensor{};
    tensor.data = static_cast<const Element*>(input_data(slot, name, shape, tensor.shape));
    return tensor;
  }
  // A float input of any rank, and its shape.
  const float* input_of_any_rank(size_t slot, std::vector<size_t>& shape);
  float* output(const std::vector<size_t>& shape, size_t slot = 0);
  float* output(size_t images, size_t tokens, size_t width) { return output({images, tokens, width}); }

  // One of the operator's settings, which must lie in this range.
  size_t setting(const char* name, size_t lowest, size_t highest) const;

  bool is_constant(size_t slot) const { return node.constant_bytes[slot] != 0; }

  // What `make` gives the first time that the node asks for this key. All the nodes of a process that have the same
  // attributes and constants share it, as those of several sessions of one bundle do.
  std::shared_ptr<void> kept(Key key, const std::function<std::shared_ptr<void>()>& make);

  // As `kept`, for memory that `fill` fills.
  template <class Fill>
  CacheLine* packed(Key key, size_t bytes, const Fill& fill) {
    const auto make = [&] {
      Lines lines = allocate_lines(bytes);
      fill(lines.get());
      return std::shared_ptr<CacheLine>(lines.release(), FreeLines{});
    };
    return static_cast<CacheLine*>(kept(key, make).get());
  }

  size_t width() const override;

  Node& node;
  TaskTimes* times = nullptr;  // If set, every task runs on the calling thread and is timed.

 private:
  const void* input_data(size_t slot, const char* name, Shape expected, size_t* actual);
  const void* any_input(size_t slot, std::vector<size_t>& shape);
  Input fetch_input(size_t slot);
  std::string fingerprint(Key key);
  void run(size_t count, Callback callback, const void* state) override;

  ort::Context* context_;
};

}  // namespace swin
