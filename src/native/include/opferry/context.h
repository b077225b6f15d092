// What a kernel sees of ONNX Runtime: a node's attributes, and the tensors of one call.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "ort_abi.h"
#include "tensor.h"

namespace opferry {

template <class T>
constexpr ort::ElementType element_type() {
  using ort::ElementType;
  if constexpr (std::is_same_v<T, float>) return ElementType::kFloat;
  else if constexpr (std::is_same_v<T, double>) return ElementType::kDouble;
  else if constexpr (std::is_same_v<T, bool>) return ElementType::kBool;
  else if constexpr (std::is_same_v<T, int8_t>) return ElementType::kInt8;
  else if constexpr (std::is_same_v<T, int16_t>) return ElementType::kInt16;
  else if constexpr (std::is_same_v<T, int32_t>) return ElementType::kInt32;
  else if constexpr (std::is_same_v<T, int64_t>) return ElementType::kInt64;
  else if constexpr (std::is_same_v<T, uint8_t>) return ElementType::kUint8;
  else if constexpr (std::is_same_v<T, uint16_t>) return ElementType::kUint16;
  else if constexpr (std::is_same_v<T, uint32_t>) return ElementType::kUint32;
  else if constexpr (std::is_same_v<T, uint64_t>) return ElementType::kUint64;
  else static_assert(sizeof(T) == 0, "ONNX has no tensor of this element type");
}

// Frees a status, and returns its message.
inline std::string consume(const OrtApi* api, OrtStatus* status) {
  std::string message = ort::GetErrorMessage(api, status);
  ort::ReleaseStatus(api, status);
  return message;
}

inline void check(const OrtApi* api, OrtStatus* status) {
  if (status) throw std::runtime_error(consume(api, status));
}

// A node's attributes, valid only while its kernel is constructed. Each getter returns `fallback`
// for an attribute that is absent, and throws for one of another type.
class Attributes {
 public:
  Attributes(const OrtApi* api, const OrtKernelInfo* info) : api_(api), info_(info) {}

  float number(const char* name, float fallback) const {
    float value = 0;
    OrtStatus* status = ort::KernelInfoGetAttribute_float(api_, info_, name, &value);
    return found(status, name, "a float") ? value : fallback;
  }

  int64_t integer(const char* name, int64_t fallback) const {
    int64_t value = 0;
    OrtStatus* status = ort::KernelInfoGetAttribute_int64(api_, info_, name, &value);
    return found(status, name, "an integer") ? value : fallback;
  }

  bool flag(const char* name, bool fallback) const {
    const int64_t value = integer(name, fallback);
    if (value != 0 && value != 1) refuse(name, "0 or 1");
    return value;
  }

  std::string text(const char* name, std::string fallback) const {
    size_t size = 0;  // With the terminator.
    OrtStatus* status = ort::KernelInfoGetAttribute_string(api_, info_, name, nullptr, &size);
    if (!found(status, name, "a string")) return fallback;
    std::string value(size, '\0');
    check(api_, ort::KernelInfoGetAttribute_string(api_, info_, name, value.data(), &size));
    value.pop_back();
    return value;
  }

  // Some versions of ORT read an attribute of any other type as an empty list, so that is refused.
  std::vector<int64_t> integers(const char* name, std::vector<int64_t> fallback) const {
    const char* expected = "a list of at least one integer";
    size_t size = 0;
    OrtStatus* status = ort::KernelInfoGetAttributeArray_int64(api_, info_, name, nullptr, &size);
    if (!found(status, name, expected)) return fallback;
    if (size == 0) refuse(name, expected);
    std::vector<int64_t> values(size);
    check(api_, ort::KernelInfoGetAttributeArray_int64(api_, info_, name, values.data(), &size));
    return values;
  }

  [[noreturn]] static void refuse(const char* name, const char* expected) {
    throw std::invalid_argument(std::string("attribute '") + name + "' must be " + expected);
  }

 private:
  // Only the message tells an absent attribute from one of the wrong type.
  bool found(OrtStatus* status, const char* name, const char* expected) const {
    if (!status) return true;
    if (consume(api_, status).find("No attribute") == std::string::npos) refuse(name, expected);
    return false;
  }

  const OrtApi* api_;
  const OrtKernelInfo* info_;
};

// One call of a kernel. ORT owns every buffer, and none may be kept after the call.
class Context {
 public:
  Context(const OrtApi* api, OrtKernelContext* context) : api_(api), context_(context) {}

  template <class T>
  Tensor<T> input(size_t index) const {
    auto tensor = optional_input<T>(index);
    if (!tensor) throw std::invalid_argument("input " + std::to_string(index) + " is missing");
    return *std::move(tensor);
  }

  template <class T>
  std::optional<Tensor<T>> optional_input(size_t index) const {
    size_t count = 0;
    const OrtValue* value = nullptr;
    check(api_, ort::KernelContext_GetInputCount(api_, context_, &count));
    if (index < count) check(api_, ort::KernelContext_GetInput(api_, context_, index, &value));
    if (!value) return std::nullopt;

    const auto info = typed_info<T>(value, "input", index);
    size_t rank = 0;
    check(api_, ort::GetDimensionsCount(api_, info.get(), &rank));
    Shape shape(rank);
    if (rank) check(api_, ort::GetDimensions(api_, info.get(), shape.data(), rank));
    const size_t size = element_count(shape);
    return Tensor<T>{data<T>(const_cast<OrtValue*>(value)), std::move(shape), size};
  }

  // Has ORT allocate an output, uninitialised. Null for an optional one that the node leaves out.
  template <class T>
  T* output(size_t index, const Shape& shape) const {
    element_count(shape);
    size_t count = 0;
    check(api_, ort::KernelContext_GetOutputCount(api_, context_, &count));
    if (index >= count) return nullptr;
    OrtValue* value = nullptr;
    check(api_, ort::KernelContext_GetOutput(api_, context_, index, shape.data(), shape.size(),
                                             &value));
    if (!value) return nullptr;
    typed_info<T>(value, "output", index);
    return data<T>(value);
  }

  // Runs task(0) to task(count - 1) on ORT's thread pool. If some throw, the exception of the
  // lowest is thrown here, so that the error is the same for any number of threads.
  void parallel_for(size_t count, const std::function<void(size_t)>& task) const {
    if (count == 1) task(0);
    if (count <= 1) return;
    struct Work {
      const std::function<void(size_t)>& task;
      size_t failed;
      std::exception_ptr error;
      std::mutex mutex;
    } work{task, count, {}, {}};
    const auto run = [](void* pointer, size_t index) {
      Work& work = *static_cast<Work*>(pointer);
      try {
        work.task(index);
      } catch (...) {
        std::lock_guard<std::mutex> lock(work.mutex);
        if (index > work.failed) return;
        work.failed = index;
        work.error = std::current_exception();
      }
    };
    check(api_, ort::KernelContext_ParallelFor(api_, context_, run, count, 0, &work));
    if (work.error) std::rethrow_exception(work.error);
  }

 private:
  struct Release {
    const OrtApi* api;
    void operator()(ort::ShapeInfo* info) const { ort::ReleaseTensorTypeAndShapeInfo(api, info); }
  };

  // Reading or writing a buffer as another type would run past its end.
  template <class T>
  std::unique_ptr<ort::ShapeInfo, Release> typed_info(const OrtValue* value, const char* role,
                                                      size_t index) const {
    ort::ShapeInfo* pointer = nullptr;
    check(api_, ort::GetTensorTypeAndShape(api_, value, &pointer));
    std::unique_ptr<ort::ShapeInfo, Release> info(pointer, Release{api_});
    ort::ElementType type;
    check(api_, ort::GetTensorElementType(api_, pointer, &type));
    if (type != element_type<T>()) {
      throw std::invalid_argument(std::string(role) + " " + std::to_string(index) +
                                  " has ONNX element type " + std::to_string(int(type)) +
                                  ", but the kernel asks for " +
                                  std::to_string(int(element_type<T>())));
    }
    return info;
  }

  template <class T>
  T* data(OrtValue* value) const {
    void* pointer = nullptr;
    check(api_, ort::GetTensorMutableData(api_, value, &pointer));
    return static_cast<T*>(pointer);
  }

  const OrtApi* api_;
  OrtKernelContext* context_;
};

}  // namespace opferry
