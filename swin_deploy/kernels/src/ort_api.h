// The few entries of ONNX Runtime's C API that this library uses.
//
// The API is an append-only table of function pointers, so an entry is identified by its position.
// tests/kernels/check_abi.cpp compares the positions, signatures and layouts with the real header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace swin::ort {

// The first version that lets an operator write its output over an input.
constexpr uint32_t kApiVersion = 18;

struct Status;
struct SessionOptions;
struct Domain;
struct KernelInfo;
struct Context;
struct Value;
struct TensorInfo;
struct CustomOp;

enum class Element : int { kFloat = 1, kInt8 = 3, kInt32 = 6, kHalf = 10 };
enum class ErrorCode : int { kInvalidArgument = 2 };

// ENTRY(position, name, result, parameters...)
#define SWIN_ORT_ENTRIES(ENTRY)                                                                          \
  ENTRY(0, CreateStatus, Status*, ErrorCode, const char*)                                                \
  ENTRY(26, CreateCustomOpDomain, Status*, const char*, Domain**)                                        \
  ENTRY(27, CustomOpDomain_Add, Status*, Domain*, const CustomOp*)                                       \
  ENTRY(28, AddCustomOpDomain, Status*, SessionOptions*, Domain*)                                        \
  ENTRY(51, GetTensorMutableData, Status*, Value*, void**)                                               \
  ENTRY(61, GetDimensionsCount, Status*, const TensorInfo*, size_t*)                                     \
  ENTRY(62, GetDimensions, Status*, const TensorInfo*, int64_t*, size_t)                                 \
  ENTRY(65, GetTensorTypeAndShape, Status*, const Value*, TensorInfo**)                                  \
  ENTRY(85, KernelInfoGetAttribute_float, Status*, const KernelInfo*, const char*, float*)               \
  ENTRY(86, KernelInfoGetAttribute_int64, Status*, const KernelInfo*, const char*, int64_t*)             \
  ENTRY(90, KernelContext_GetInput, Status*, const Context*, size_t, const Value**)                      \
  ENTRY(91, KernelContext_GetOutput, Status*, Context*, size_t, const int64_t*, size_t, Value**)         \
  ENTRY(99, ReleaseTensorTypeAndShapeInfo, void, TensorInfo*)                                            \
  ENTRY(249, KernelInfoGetConstantInput_tensor, Status*, const KernelInfo*, size_t, int*, const Value**) \
  ENTRY(274, KernelContext_ParallelFor, Status*, const Context*, void (*)(void*, size_t), size_t, size_t, void*)

struct Api {
#define SWIN_ORT_METHOD(position, name, result, ...)                        \
  template <class... Arguments>                                             \
  result name(Arguments... arguments) const {                               \
    using Function = result (*)(__VA_ARGS__);                               \
    return reinterpret_cast<const Function*>(this)[position](arguments...); \
  }
  SWIN_ORT_ENTRIES(SWIN_ORT_METHOD)
#undef SWIN_ORT_METHOD
};

struct ApiBase {
  const Api* (*get_api)(uint32_t version);
};

// An operator's callbacks, as of kApiVersion. Those that we leave null are only reserved.
struct CustomOp {
  uint32_t version;
  void* create_without_status;
  const char* (*name)(const CustomOp*);
  const char* (*provider)(const CustomOp*);
  Element (*input_type)(const CustomOp*, size_t);
  size_t (*input_count)(const CustomOp*);
  Element (*output_type)(const CustomOp*, size_t);
  size_t (*output_count)(const CustomOp*);
  void* compute_without_status;
  void (*destroy)(void* kernel);
  int (*input_optionality)(const CustomOp*, size_t);
  int (*output_optionality)(const CustomOp*, size_t);
  int (*input_memory)(const CustomOp*, size_t);
  void* variadic_callbacks[4];
  Status* (*create)(const CustomOp*, const Api*, const KernelInfo*, void** kernel);
  Status* (*compute)(void* kernel, Context*);
  void* shape_and_version_callbacks[3];
  size_t (*in_place_pairs)(int** inputs, int** outputs);
  void (*release_pairs)(int* inputs, int* outputs);
  void* alias_callbacks[2];
};

}  // namespace swin::ort
