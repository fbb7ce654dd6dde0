// Compiles only if ort_api.h agrees with ONNX Runtime's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "ort_api.h"

namespace swin::ort {

// The real type behind each of ours.
template <class T> struct Real { using type = T; };
template <class T> using RealOf = typename Real<T>::type;
template <class T> struct Real<T*> { using type = RealOf<T>*; };
template <class T> struct Real<const T> { using type = const RealOf<T>; };
template <class R, class... A> struct Real<R(A...)> { using type = RealOf<R>(RealOf<A>...); };
template <> struct Real<Status> { using type = OrtStatus; };
template <> struct Real<SessionOptions> { using type = OrtSessionOptions; };
template <> struct Real<Domain> { using type = OrtCustomOpDomain; };
template <> struct Real<KernelInfo> { using type = OrtKernelInfo; };
template <> struct Real<Context> { using type = OrtKernelContext; };
template <> struct Real<Value> { using type = OrtValue; };
template <> struct Real<TensorInfo> { using type = OrtTensorTypeAndShapeInfo; };
template <> struct Real<CustomOp> { using type = OrtCustomOp; };
template <> struct Real<Api> { using type = OrtApi; };
template <> struct Real<Element> { using type = ONNXTensorElementDataType; };
template <> struct Real<ErrorCode> { using type = OrtErrorCode; };

#define CHECK_ENTRY(position, name, result, ...)                      \
  static_assert(offsetof(OrtApi, name) == position * sizeof(void*)); \
  static_assert(std::is_convertible_v<decltype(OrtApi::name), RealOf<result(__VA_ARGS__)>*>);
SWIN_ORT_ENTRIES(CHECK_ENTRY)

#define CHECK_PLACE(ours, theirs) static_assert(offsetof(CustomOp, ours) == offsetof(OrtCustomOp, theirs));
#define CHECK_CALLBACK(ours, theirs) \
  CHECK_PLACE(ours, theirs) static_assert(std::is_same_v<RealOf<decltype(CustomOp::ours)>, decltype(OrtCustomOp::theirs)>);
CHECK_CALLBACK(version, version)
CHECK_CALLBACK(name, GetName)
CHECK_CALLBACK(provider, GetExecutionProviderType)
CHECK_CALLBACK(input_type, GetInputType)
CHECK_CALLBACK(input_count, GetInputTypeCount)
CHECK_CALLBACK(output_type, GetOutputType)
CHECK_CALLBACK(output_count, GetOutputTypeCount)
CHECK_CALLBACK(destroy, KernelDestroy)
CHECK_CALLBACK(create, CreateKernelV2)
CHECK_CALLBACK(compute, KernelComputeV2)
CHECK_PLACE(input_optionality, GetInputCharacteristic)
CHECK_PLACE(output_optionality, GetOutputCharacteristic)
CHECK_PLACE(input_memory, GetInputMemoryType)
CHECK_CALLBACK(in_place_pairs, GetMayInplace)
CHECK_CALLBACK(release_pairs, ReleaseMayInplace)
static_assert(sizeof(CustomOp) == offsetof(OrtCustomOp, ReleaseAliasMap) + sizeof(void*));
static_assert(offsetof(OrtApiBase, GetApi) == offsetof(ApiBase, get_api));

static_assert(int(Element::kFloat) == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
static_assert(int(Element::kHalf) == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16);
static_assert(int(Element::kInt8) == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8);
static_assert(int(Element::kInt32) == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32);
static_assert(int(ErrorCode::kInvalidArgument) == ORT_INVALID_ARGUMENT);
static_assert(INPUT_OUTPUT_REQUIRED == 0 && OrtMemTypeDefault == 0 && kApiVersion <= ORT_API_VERSION);

}  // namespace swin::ort
