// The entries of ONNX Runtime's table with which a program runs a model, for a program that lacks
// ORT's own headers. With those, ort::Run(api, ...) is written api->Run(...).
#pragma once

#include "ort_abi.h"

struct OrtEnv;
struct OrtMemoryInfo;
struct OrtRunOptions;
struct OrtSession;

namespace opferry::ort {

enum class LogLevel : int { kWarning = 2, kError = 3, kFatal = 4 };
enum class AllocatorType : int { kDevice = 0 };

// Paths are as on Linux and macOS: Windows takes wide characters.
// clang-format off
OPFERRY_ORT_SLOT(3, CreateEnv, OrtStatus*(LogLevel, const char* name, OrtEnv**));
OPFERRY_ORT_SLOT(7, CreateSession, OrtStatus*(const OrtEnv*, const char* path, const OrtSessionOptions*, OrtSession**));
OPFERRY_ORT_SLOT(9, Run, OrtStatus*(OrtSession*, const OrtRunOptions*, const char* const* input_names, const OrtValue* const* inputs, size_t, const char* const* output_names, size_t, OrtValue** outputs));
OPFERRY_ORT_SLOT(10, CreateSessionOptions, OrtStatus*(OrtSessionOptions**));
OPFERRY_ORT_SLOT(24, SetIntraOpNumThreads, OrtStatus*(OrtSessionOptions*, int));
OPFERRY_ORT_SLOT(49, CreateTensorWithDataAsOrtValue, OrtStatus*(const OrtMemoryInfo*, void* data, size_t bytes, const int64_t* shape, size_t rank, ElementType, OrtValue**));
OPFERRY_ORT_SLOT(69, CreateCpuMemoryInfo, OrtStatus*(AllocatorType, MemoryType, OrtMemoryInfo**));
OPFERRY_ORT_SLOT(92, ReleaseEnv, void(OrtEnv*));
OPFERRY_ORT_SLOT(94, ReleaseMemoryInfo, void(OrtMemoryInfo*));
OPFERRY_ORT_SLOT(95, ReleaseSession, void(OrtSession*));
OPFERRY_ORT_SLOT(96, ReleaseValue, void(OrtValue*));
OPFERRY_ORT_SLOT(100, ReleaseSessionOptions, void(OrtSessionOptions*));
OPFERRY_ORT_SLOT(228, RegisterCustomOpsLibrary_V2, OrtStatus*(OrtSessionOptions*, const char* path));
// clang-format on

}  // namespace opferry::ort
