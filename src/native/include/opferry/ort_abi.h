// The part of ONNX Runtime's C interface that opferry uses, at API version 17.
//
// No onnxruntime wheel carries the C headers. ORT hands a library a table of function pointers and
// only ever appends to it, so the position and the signature of each entry are all that we need.
// tests/native/check_abi.cc holds every declaration here against the real header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

struct OrtApi;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtOpAttr;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;  // A null status means success.
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

#if defined(_WIN32)
#define OPFERRY_EXPORT extern "C" __declspec(dllexport)
#else
#define OPFERRY_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace opferry::ort {

inline constexpr uint32_t kApiVersion = 17;

enum class ErrorCode : int { kFail = 1, kInvalidArgument = 2, kRuntimeException = 6 };

// The values of onnx.TensorProto.DataType. In an operator's signature, kUndefined means any type.
enum class ElementType : int {
  kUndefined = 0,
  kFloat = 1,
  kUint8 = 2,
  kInt8 = 3,
  kUint16 = 4,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kString = 8,
  kBool = 9,
  kFloat16 = 10,
  kDouble = 11,
  kUint32 = 12,
  kUint64 = 13,
  kComplex64 = 14,
  kComplex128 = 15,
  kBfloat16 = 16,
};

enum class Arity : int { kRequired = 0, kOptional = 1, kVariadic = 2 };
enum class MemoryType : int { kDefault = 0 };

// OrtApiBase: what RegisterCustomOps receives. GetApi returns null for a version that is too new.
struct ApiBase {
  const OrtApi* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

// OrtCustomOp. ORT uses CreateKernelV2 and KernelComputeV2 when KernelCompute is null.
struct CustomOp {
  uint32_t version;
  void* (*CreateKernel)(const CustomOp*, const OrtApi*, const OrtKernelInfo*);
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  ElementType (*GetInputType)(const CustomOp*, size_t index);
  size_t (*GetInputTypeCount)(const CustomOp*);
  ElementType (*GetOutputType)(const CustomOp*, size_t index);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void (*KernelCompute)(void* kernel, OrtKernelContext*);
  void (*KernelDestroy)(void* kernel);
  Arity (*GetInputCharacteristic)(const CustomOp*, size_t index);
  Arity (*GetOutputCharacteristic)(const CustomOp*, size_t index);
  MemoryType (*GetInputMemoryType)(const CustomOp*, size_t index);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  OrtStatus* (*CreateKernelV2)(const CustomOp*, const OrtApi*, const OrtKernelInfo*, void** kernel);
  OrtStatus* (*KernelComputeV2)(void* kernel, OrtKernelContext*);
  OrtStatus* (*InferOutputShapeFn)(const CustomOp*, OrtShapeInferContext*);  // May be null.
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
};

// One entry of the OrtApi table. Call it with the table first: ort::ReleaseStatus(api, status).
template <size_t Index, class Signature>
struct Slot;

template <size_t Index, class Result, class... Args>
struct Slot<Index, Result(Args...)> {
  Result operator()(const OrtApi* api, Args... args) const {
    Result (*function)(Args...);
    std::memcpy(&function, reinterpret_cast<const char*>(api) + Index * sizeof function,
                sizeof function);
    return function(args...);
  }
};

// The ABI check defines this first, so it covers the slots of every header that it includes.
#ifndef OPFERRY_CHECK_SLOT
#define OPFERRY_CHECK_SLOT(index, name, ...) static_assert(true)
#endif

// Use inside namespace opferry::ort: OPFERRY_ORT_SLOT(index, Name, Result(Arguments...));
#define OPFERRY_ORT_SLOT(index, name, ...)                           \
  inline constexpr ::opferry::ort::Slot<index, __VA_ARGS__> name{}; \
  OPFERRY_CHECK_SLOT(index, name, __VA_ARGS__)

using ShapeInfo = OrtTensorTypeAndShapeInfo;

// clang-format off
OPFERRY_ORT_SLOT(0, CreateStatus, OrtStatus*(ErrorCode, const char* message));
OPFERRY_ORT_SLOT(2, GetErrorMessage, const char*(const OrtStatus*));
OPFERRY_ORT_SLOT(26, CreateCustomOpDomain, OrtStatus*(const char* name, OrtCustomOpDomain**));
OPFERRY_ORT_SLOT(27, CustomOpDomain_Add, OrtStatus*(OrtCustomOpDomain*, const CustomOp*));
OPFERRY_ORT_SLOT(28, AddCustomOpDomain, OrtStatus*(OrtSessionOptions*, OrtCustomOpDomain*));
OPFERRY_ORT_SLOT(51, GetTensorMutableData, OrtStatus*(OrtValue*, void**));
OPFERRY_ORT_SLOT(57, CreateTensorTypeAndShapeInfo, OrtStatus*(ShapeInfo**));
OPFERRY_ORT_SLOT(58, SetTensorElementType, OrtStatus*(ShapeInfo*, ElementType));
OPFERRY_ORT_SLOT(59, SetDimensions, OrtStatus*(ShapeInfo*, const int64_t*, size_t rank));
OPFERRY_ORT_SLOT(60, GetTensorElementType, OrtStatus*(const ShapeInfo*, ElementType*));
OPFERRY_ORT_SLOT(61, GetDimensionsCount, OrtStatus*(const ShapeInfo*, size_t*));
OPFERRY_ORT_SLOT(62, GetDimensions, OrtStatus*(const ShapeInfo*, int64_t*, size_t rank));
OPFERRY_ORT_SLOT(65, GetTensorTypeAndShape, OrtStatus*(const OrtValue*, ShapeInfo**));
OPFERRY_ORT_SLOT(85, KernelInfoGetAttribute_float, OrtStatus*(const OrtKernelInfo*, const char*, float*));
OPFERRY_ORT_SLOT(86, KernelInfoGetAttribute_int64, OrtStatus*(const OrtKernelInfo*, const char*, int64_t*));
OPFERRY_ORT_SLOT(87, KernelInfoGetAttribute_string, OrtStatus*(const OrtKernelInfo*, const char*, char*, size_t*));
OPFERRY_ORT_SLOT(88, KernelContext_GetInputCount, OrtStatus*(const OrtKernelContext*, size_t*));
OPFERRY_ORT_SLOT(89, KernelContext_GetOutputCount, OrtStatus*(const OrtKernelContext*, size_t*));
OPFERRY_ORT_SLOT(90, KernelContext_GetInput, OrtStatus*(const OrtKernelContext*, size_t, const OrtValue**));
OPFERRY_ORT_SLOT(91, KernelContext_GetOutput, OrtStatus*(OrtKernelContext*, size_t, const int64_t*, size_t rank, OrtValue**));
OPFERRY_ORT_SLOT(93, ReleaseStatus, void(OrtStatus*));
OPFERRY_ORT_SLOT(99, ReleaseTensorTypeAndShapeInfo, void(ShapeInfo*));
OPFERRY_ORT_SLOT(101, ReleaseCustomOpDomain, void(OrtCustomOpDomain*));
OPFERRY_ORT_SLOT(163, KernelInfoGetAttributeArray_int64, OrtStatus*(const OrtKernelInfo*, const char*, int64_t*, size_t*));
OPFERRY_ORT_SLOT(267, ShapeInferContext_GetInputCount, OrtStatus*(const OrtShapeInferContext*, size_t*));
OPFERRY_ORT_SLOT(268, ShapeInferContext_GetInputTypeShape, OrtStatus*(const OrtShapeInferContext*, size_t, ShapeInfo**));
OPFERRY_ORT_SLOT(270, ShapeInferContext_SetOutputTypeShape, OrtStatus*(const OrtShapeInferContext*, size_t, const ShapeInfo*));
OPFERRY_ORT_SLOT(274, KernelContext_ParallelFor, OrtStatus*(const OrtKernelContext*, void (*)(void*, size_t), size_t total, size_t batches, void*));
// clang-format on

}  // namespace opferry::ort
