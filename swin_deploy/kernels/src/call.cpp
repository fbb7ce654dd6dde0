#include "call.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <string_view>

namespace swin {
namespace {

// What some node still holds under this fingerprint. If none does, `offered` takes the place.
std::shared_ptr<void> share(const std::string& fingerprint, const std::shared_ptr<void>& offered) {
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<void>> shared;
  const std::lock_guard<std::mutex> lock(mutex);
  if (const auto entry = shared.find(fingerprint); entry != shared.end()) {
    if (std::shared_ptr<void> held = entry->second.lock()) return held;
  }
  if (!offered) return nullptr;
  for (auto entry = shared.begin(); entry != shared.end();)
    entry = entry->second.expired() ? shared.erase(entry) : ++entry;
  shared[fingerprint] = offered;
  return offered;
}

}  // namespace

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

Call::Call(Node& node, ort::Context* context) : node(node), context_(context) {
  if (node.has_constants.load(std::memory_order_acquire)) return;
  const std::lock_guard<std::mutex> lock(node.keeping);
  if (node.has_constants) return;
  node.constants.resize(node.constant_bytes.size());
  for (size_t slot = 0; slot < node.constants.size(); ++slot) {
    if (is_constant(slot)) node.constants[slot] = fetch_input(slot);
  }
  node.has_constants = true;
}

const void* Call::any_input(size_t slot, std::vector<size_t>& shape) {
  if (is_constant(slot)) {
    shape = node.constants[slot].shape;
    return node.constants[slot].data;
  }
  Input input = fetch_input(slot);
  shape = std::move(input.shape);
  return input.data;
}

Input Call::fetch_input(size_t slot) {
  const ort::Api& api = *node.api;
  const ort::Value* value = nullptr;
  check(api.KernelContext_GetInput(context_, slot, &value));
  require(value != nullptr, "an input is missing");

  ort::TensorInfo* info = nullptr;
  size_t rank = 0;
  int64_t lengths[kMostAxes] = {};
  check(api.GetTensorTypeAndShape(value, &info));
  ort::Status* status = api.GetDimensionsCount(info, &rank);
  if (!status && rank <= kMostAxes) status = api.GetDimensions(info, lengths, rank);
  api.ReleaseTensorTypeAndShapeInfo(info);
  check(status);
  require(rank <= kMostAxes, "an input has too many axes");

  void* data = nullptr;
  check(api.GetTensorMutableData(const_cast<ort::Value*>(value), &data));
  return {data, {lengths, lengths + rank}};
}

const void* Call::input_data(size_t slot, const char* name, Shape expected, size_t* actual) {
  const Input fetched = is_constant(slot) ? Input{} : fetch_input(slot);
  const auto& [data, shape] = is_constant(slot) ? node.constants[slot] : fetched;
  const auto fits = [](size_t length, size_t wanted) { return length && (wanted == kAnyLength || wanted == length); };
  if (!std::equal(shape.begin(), shape.end(), expected.begin(), expected.end(), fits)) {
    throw std::invalid_argument(std::string(name) + " has the wrong shape");
  }
  std::copy(shape.begin(), shape.end(), actual);
  return data;
}

const float* Call::input_of_any_rank(size_t slot, std::vector<size_t>& shape) {
  const void* const data = any_input(slot, shape);
  require(!shape.empty() && !std::count(shape.begin(), shape.end(), 0), "an input is empty, or has no axis");
  return static_cast<const float*>(data);
}

float* Call::output(const std::vector<size_t>& shape, size_t slot) {
  const std::vector<int64_t> lengths(shape.begin(), shape.end());
  ort::Value* value = nullptr;
  void* data = nullptr;
  check(node.api->KernelContext_GetOutput(context_, slot, lengths.data(), lengths.size(), &value));
  require(value != nullptr, "the output is missing");
  check(node.api->GetTensorMutableData(value, &data));
  return static_cast<float*>(data);
}

size_t Call::setting(const char* name, size_t lowest, size_t highest) const {
  const auto value = static_cast<size_t>(node.settings.at(name));
  if (value < lowest || value > highest) {
    throw std::invalid_argument("the " + std::string(name) + " attribute is out of range");
  }
  return value;
}

std::string Call::fingerprint(Key key) {
  std::string text = node.description;
  const auto add = [&](size_t number) { text += ' ' + std::to_string(number); };
  std::for_each(key.begin(), key.end(), add);
  for (size_t slot = 0; slot < node.constant_bytes.size(); ++slot) {
    text += ';';
    if (!is_constant(slot)) continue;
    std::vector<size_t> shape;
    const auto* const data = static_cast<const char*>(any_input(slot, shape));
    size_t bytes = node.constant_bytes[slot];
    for (const size_t length : shape) {
      add(length);
      bytes *= length;
    }
    add(std::hash<std::string_view>{}({data, bytes}));
  }
  return text;
}

std::shared_ptr<void> Call::kept(Key key, const std::function<std::shared_ptr<void>()>& make) {
  const std::lock_guard<std::mutex> lock(node.keeping);
  std::shared_ptr<void>& own = node.kept[key];
  if (own) return own;
  // The input after a weight, such as its scale, may go into what is made of it.
  const size_t next = key[0] + 1;
  if (!is_constant(key[0]) || (next < node.constant_bytes.size() && !is_constant(next))) return own = make();
  const std::string name = fingerprint(key);
  own = share(name, nullptr);
  if (!own) own = share(name, make());
  return own;
}

// Threads are counted as they take tasks. Assume two at least, or the first run would have no task for a second.
size_t Call::width() const {
  if (node.threads_stated) return node.threads_stated;
  return std::max<size_t>(node.threads_seen.load(std::memory_order_relaxed), 2);
}

void Call::run(size_t count, Callback callback, const void* state) {
  if (times) {
    times->loops.push_back(count);
    Stopwatch watch;
    for (size_t i = 0; i < count; ++i) {
      callback(state, i);
      times->seconds.push_back(watch.lap());
    }
    return;
  }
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
