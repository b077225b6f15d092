// Compiles only if opferry's declarations agree with ONNX Runtime's own header.
#include <onnxruntime_c_api.h>

#include <cstddef>
#include <type_traits>

namespace opferry::ort {
struct CustomOp;
}

// A type as the calling convention sees it: our enums and structs stand for ORT's.
template <class T, class = void>
struct Erase { using type = T; };
template <class T>
using Erased = typename Erase<T>::type;
template <class T>
struct Erase<T, std::enable_if_t<std::is_enum_v<T> && !std::is_const_v<T>>> {
  using type = char[sizeof(T)];
};
template <>
struct Erase<opferry::ort::CustomOp> { using type = OrtCustomOp; };
template <class T>
struct Erase<const T> { using type = const Erased<T>; };
template <class T>
struct Erase<T*> { using type = Erased<T>*; };
template <class... Types>
struct Signature;
template <class Result, class... Args>
struct Erase<Result(Args...)> { using type = Signature<Erased<Result>, Erased<Args>...>; };
template <class Result, class... Args>
struct Erase<Result(Args...) noexcept> : Erase<Result(Args...)> {};

template <class Ours, class Theirs>
constexpr bool kSame = std::is_same_v<Erased<Ours>, Erased<Theirs>>;

// KernelContext_ParallelFor is followed by one more entry of version 17.
constexpr size_t kSlotsInVersion17 =
    offsetof(OrtApi, SessionOptionsAppendExecutionProvider_OpenVINO_V2) / sizeof(void*) + 1;

#define OPFERRY_CHECK_SLOT(index, name, ...)                                      \
  static_assert(offsetof(OrtApi, name) == index * sizeof(void*), #name " moved"); \
  static_assert(index < SLOT_LIMIT, #name " is too new");                         \
  static_assert(kSame<std::add_pointer_t<__VA_ARGS__>, decltype(OrtApi::name)>, #name " differs")

#define SLOT_LIMIT kSlotsInVersion17
#include <opferry/ort_abi.h>
#include <opferry/ort_session_abi.h>

// The bridge asks for a later version than the operator library does.
#undef SLOT_LIMIT
#define SLOT_LIMIT (sizeof(OrtApi) / sizeof(void*))
#include "../../src/native/bridge/slots.h"

namespace ort = opferry::ort;

#define CHECK_MEMBER(Type, name)                                        \
  static_assert(offsetof(ort::Type, name) == offsetof(Ort##Type, name)); \
  static_assert(kSame<decltype(ort::Type::name), decltype(Ort##Type::name)>)

CHECK_MEMBER(ApiBase, GetApi);
CHECK_MEMBER(ApiBase, GetVersionString);
CHECK_MEMBER(CustomOp, version);
CHECK_MEMBER(CustomOp, CreateKernel);
CHECK_MEMBER(CustomOp, GetName);
CHECK_MEMBER(CustomOp, GetExecutionProviderType);
CHECK_MEMBER(CustomOp, GetInputType);
CHECK_MEMBER(CustomOp, GetInputTypeCount);
CHECK_MEMBER(CustomOp, GetOutputType);
CHECK_MEMBER(CustomOp, GetOutputTypeCount);
CHECK_MEMBER(CustomOp, KernelCompute);
CHECK_MEMBER(CustomOp, KernelDestroy);
CHECK_MEMBER(CustomOp, GetInputCharacteristic);
CHECK_MEMBER(CustomOp, GetOutputCharacteristic);
CHECK_MEMBER(CustomOp, GetInputMemoryType);
CHECK_MEMBER(CustomOp, GetVariadicInputMinArity);
CHECK_MEMBER(CustomOp, GetVariadicInputHomogeneity);
CHECK_MEMBER(CustomOp, GetVariadicOutputMinArity);
CHECK_MEMBER(CustomOp, GetVariadicOutputHomogeneity);
CHECK_MEMBER(CustomOp, CreateKernelV2);
CHECK_MEMBER(CustomOp, KernelComputeV2);
CHECK_MEMBER(CustomOp, InferOutputShapeFn);
CHECK_MEMBER(CustomOp, GetStartVersion);
CHECK_MEMBER(CustomOp, GetEndVersion);
// GetMayInplace is the first member of version 18.
static_assert(sizeof(ort::CustomOp) == offsetof(OrtCustomOp, GetMayInplace));

#define CHECK_VALUE(ours, theirs) static_assert(int(ort::ours) == int(theirs))
#define CHECK_TYPE(ours, theirs) CHECK_VALUE(ElementType::ours, ONNX_TENSOR_ELEMENT_DATA_TYPE_##theirs)

CHECK_VALUE(ErrorCode::kFail, ORT_FAIL);
CHECK_VALUE(ErrorCode::kInvalidArgument, ORT_INVALID_ARGUMENT);
CHECK_VALUE(ErrorCode::kRuntimeException, ORT_RUNTIME_EXCEPTION);
CHECK_VALUE(Arity::kRequired, INPUT_OUTPUT_REQUIRED);
CHECK_VALUE(Arity::kOptional, INPUT_OUTPUT_OPTIONAL);
CHECK_VALUE(Arity::kVariadic, INPUT_OUTPUT_VARIADIC);
CHECK_VALUE(LogLevel::kWarning, ORT_LOGGING_LEVEL_WARNING);
CHECK_VALUE(LogLevel::kError, ORT_LOGGING_LEVEL_ERROR);
CHECK_VALUE(LogLevel::kFatal, ORT_LOGGING_LEVEL_FATAL);
CHECK_VALUE(AllocatorType::kDevice, OrtDeviceAllocator);
CHECK_VALUE(MemoryType::kDefault, OrtMemTypeDefault);
CHECK_TYPE(kUndefined, UNDEFINED);
CHECK_TYPE(kFloat, FLOAT);
CHECK_TYPE(kUint8, UINT8);
CHECK_TYPE(kInt8, INT8);
CHECK_TYPE(kUint16, UINT16);
CHECK_TYPE(kInt16, INT16);
CHECK_TYPE(kInt32, INT32);
CHECK_TYPE(kInt64, INT64);
CHECK_TYPE(kString, STRING);
CHECK_TYPE(kBool, BOOL);
CHECK_TYPE(kFloat16, FLOAT16);
CHECK_TYPE(kDouble, DOUBLE);
CHECK_TYPE(kUint32, UINT32);
CHECK_TYPE(kUint64, UINT64);
CHECK_TYPE(kComplex64, COMPLEX64);
CHECK_TYPE(kComplex128, COMPLEX128);
CHECK_TYPE(kBfloat16, BFLOAT16);
