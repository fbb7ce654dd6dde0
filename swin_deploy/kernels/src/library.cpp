// The library's entry points, and the callbacks through which ONNX Runtime runs an operator.
#include <atomic>
#include <cstring>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>

#include "operators.h"

namespace swin {
namespace {

struct Registration : ort::CustomOp {
  const Operator* op;
};

// How many nodes each operator has been given, and the kernels that the latest one got.
std::atomic<uint64_t> nodes_created[kOperatorCount];
std::atomic<const char*> latest_kernels;

// The threads of the sessions that this thread opens, or 0 if they are not known.
thread_local size_t threads_stated = 0;

// It is told of each node that this thread runs: its operator, its seconds, its loops' sizes and their tasks' seconds.
using Observer = void (*)(const char* name, double seconds, size_t loops, const size_t* sizes, const double* tasks);
thread_local Observer observer = nullptr;

struct Instance {
  const Operator& op;
  const Kernels& kernels;
  Node node;
};

const Operator& operator_of(const ort::CustomOp* registration) {
  return *static_cast<const Registration*>(registration)->op;
}

template <class Body>
ort::Status* guarded(const ort::Api& api, const char* name, const Body& body) {
  try {
    body();
    return nullptr;
  } catch (const OrtFailure& failure) {
    return failure.status;
  } catch (const std::exception& error) {
    return api.CreateStatus(ort::ErrorCode::kInvalidArgument,
                            ("swin-deploy " + std::string(name) + ": " + error.what()).c_str());
  }
}

size_t element_bytes(char letter) { return letter == 'b' ? 1 : letter == 'h' ? 2 : 4; }

std::string description_of(const Instance& instance) {
  const Node& node = instance.node;
  std::ostringstream text;
  text << instance.op.name << ' ' << instance.kernels.name << ' ' << node.version << ' ' << node.size;
  text << std::hexfloat << ' ' << node.epsilon << ' ' << node.slope;
  for (const auto& setting : node.settings) text << ' ' << setting.second;
  return text.str();
}

ort::Status* create(const ort::CustomOp* registration, const ort::Api* api, const ort::KernelInfo* info,
                    void** kernel) {
  const Operator& op = operator_of(registration);
  return guarded(*api, op.name, [&] {
    std::unique_ptr<Instance> instance(new Instance{op, *select_kernels(), {api, 0, 0, 0}});
    Node& node = instance->node;
    check(api->KernelInfoGetAttribute_int64(info, "version", &node.version));
    check(api->KernelInfoGetAttribute_int64(info, "size", &node.size));
    check(api->KernelInfoGetAttribute_float(info, "epsilon", &node.epsilon));
    require(node.version == 1 || node.version == 2, "the version attribute must be 1 or 2");
    std::istringstream names(op.settings);
    for (std::string name; names >> name;) {
      check(api->KernelInfoGetAttribute_int64(info, name.c_str(), &node.settings[name]));
    }
    if (*op.settings) check(api->KernelInfoGetAttribute_float(info, "slope", &node.slope));
    for (size_t slot = 0; op.inputs[slot]; ++slot) {
      int constant = 0;
      const ort::Value* value = nullptr;
      check(api->KernelInfoGetConstantInput_tensor(info, slot, &constant, &value));
      const bool is_filter = node.settings.count("side") && slot == 1;
      require(constant || (op.inputs[slot] != 'h' && !is_filter),
              "a filter or a float16 weight is converted only once, so it must be a constant");
      node.constant_bytes.push_back(constant ? element_bytes(op.inputs[slot]) : 0);
    }
    node.description = description_of(*instance);
    node.threads_stated = threads_stated;
    latest_kernels = instance->kernels.name;
    ++nodes_created[&op - kOperators.data()];
    *kernel = instance.release();
  });
}

ort::Status* compute(void* kernel, ort::Context* context) {
  Instance& instance = *static_cast<Instance*>(kernel);
  return guarded(*instance.node.api, instance.op.name, [&] {
    Call call(instance.node, context);
    if (!observer) return instance.op.run(call, instance.kernels);
    TaskTimes times;
    call.times = &times;
    Stopwatch watch;
    instance.op.run(call, instance.kernels);
    observer(instance.op.name, watch.lap(), times.loops.size(), times.loops.data(), times.seconds.data());
  });
}

Registration describe(const Operator& op) {
  using ort::CustomOp, ort::Element;
  Registration r{};
  r.op = &op;
  r.version = ort::kApiVersion;
  r.name = [](const CustomOp* self) { return operator_of(self).name; };
  r.provider = [](const CustomOp*) { return "CPUExecutionProvider"; };
  r.input_count = [](const CustomOp* self) { return std::strlen(operator_of(self).inputs); };
  r.input_type = [](const CustomOp* self, size_t index) {
    const char letter = operator_of(self).inputs[index];
    return letter == 'f'   ? Element::kFloat
           : letter == 'h' ? Element::kHalf
           : letter == 'b' ? Element::kInt8
                           : Element::kInt32;
  };
  r.output_count = [](const CustomOp* self) { return operator_of(self).results; };
  r.output_type = [](const CustomOp*, size_t) { return Element::kFloat; };
  // Zero means required, and in the provider's own memory.
  r.input_optionality = r.output_optionality = r.input_memory = [](const CustomOp*, size_t) { return 0; };
  r.create = create;
  r.compute = compute;
  r.destroy = [](void* kernel) { delete static_cast<Instance*>(kernel); };
  if (op.in_place) {
    r.in_place_pairs = [](int** inputs, int** outputs) {
      static int first = 0;
      *inputs = *outputs = &first;
      return size_t{1};
    };
    r.release_pairs = [](int*, int*) {};
  }
  return r;
}

// Sessions keep pointers into the domain, so it lives as long as the library.
ort::Domain* make_domain(const ort::Api& api) {
  static std::array<Registration, kOperatorCount> registrations;
  ort::Domain* domain = nullptr;
  check(api.CreateCustomOpDomain(kDomain, &domain));
  for (size_t i = 0; i < kOperators.size(); ++i) {
    registrations[i] = describe(kOperators[i]);
    check(api.CustomOpDomain_Add(domain, &registrations[i]));
  }
  return domain;
}

}  // namespace
}  // namespace swin

#define SWIN_EXPORT extern "C" __attribute__((visibility("default")))

// On a CPU or a runtime that is too old this registers nothing, and the standard operators run.
SWIN_EXPORT swin::ort::Status* RegisterCustomOps(swin::ort::SessionOptions* options, const swin::ort::ApiBase* base) {
  using namespace swin;
  const ort::Api* const api = base->get_api(ort::kApiVersion);
  if (!api || !select_kernels()) return nullptr;
  return guarded(*api, "registration", [&] {
    static ort::Domain* const domain = make_domain(*api);
    check(api->AddCustomOpDomain(options, domain));
  });
}

// The name of the kernels that this CPU runs, or null.
SWIN_EXPORT const char* swin_deploy_instruction_set() {
  const swin::Kernels* const kernels = swin::select_kernels();
  return kernels ? kernels->name : nullptr;
}

// Python calls these two before and after it opens a session, to learn which operators and kernels the session uses.
SWIN_EXPORT uint64_t swin_deploy_nodes_created(const char* name) {
  for (size_t i = 0; i < swin::kOperatorCount; ++i) {
    if (!std::strcmp(swin::kOperators[i].name, name)) return swin::nodes_created[i];
  }
  return 0;
}

SWIN_EXPORT const char* swin_deploy_latest_kernels() { return swin::latest_kernels; }

// The sessions that this thread opens from now on cut their work for this many threads. With 0, they count them.
SWIN_EXPORT void swin_deploy_state_threads(size_t threads) { swin::threads_stated = threads; }

// For benchmarks/many_cores.py. Null ends it.
SWIN_EXPORT void swin_deploy_observe_tasks(swin::Observer observer) { swin::observer = observer; }
