// The entries of ORT's table that only the bridge uses. It runs beside the onnxruntime package that
// opferry depends on, so it may ask for a later version than the operator library does.
#pragma once

#include "opferry/ort_abi.h"

namespace opferry::ort {

inline constexpr uint32_t kBridgeApiVersion = 24;

// clang-format off
OPFERRY_ORT_SLOT(414, GetTensorElementTypeAndShapeDataReference, OrtStatus*(const OrtValue*, ElementType*, const int64_t** shape, size_t* rank));
// clang-format on

}  // namespace opferry::ort
