// One call of a Python kernel: tensors to arrays, the call, arrays to tensors.
//
// A function that returns null or false has set a Python exception.
#include <chrono>
#include <cstring>
#include <memory>
#include <thread>

#include "bridge.h"

namespace opferry::bridge {
namespace {

constexpr size_t kMaxRank = 64;           // NumPy's limit.
constexpr Py_ssize_t kLarge = 256 << 10;  // LARGE in bridge.py.
constexpr long long kKeptFailures = 1024;

struct Decref {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Ref = std::unique_ptr<PyObject, Decref>;

// At exit, CPython before 3.14 ends a daemon thread that asks for the GIL by unwinding its stack,
// which aborts the process when it reaches ORT. Do as 3.14 does: let the thread sleep.
template <class Function>
auto MayTakeGil(Function function) {
  try {
    return function();
  } catch (...) {
    for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
  }
}

bool Fail(const char* message) {
  PyErr_SetString(PyExc_RuntimeError, message);
  return false;
}

bool Ok(const OrtApi* api, OrtStatus* status) {
  if (!status) return true;
  Fail(ort::GetErrorMessage(api, status));
  ort::ReleaseStatus(api, status);
  return false;
}

void Copy(void* to, const void* from, Py_ssize_t bytes) {
  if (bytes == 0) return;
  PyThreadState* thread = bytes >= kLarge ? PyEval_SaveThread() : nullptr;
  std::memcpy(to, from, static_cast<size_t>(bytes));
  if (thread) MayTakeGil([&] { PyEval_RestoreThread(thread); });
}

struct Tensor {
  void* data;
  Py_ssize_t bytes;
  PyObject* dtype;  // Borrowed from shared.dtypes.
  size_t rank;
  int64_t shape[kMaxRank];
};

bool Describe(const OrtApi* api, const OrtValue* value, Tensor* tensor) {
  if (!value) return Fail("ONNX Runtime gave the kernel no tensor");
  ort::ShapeInfo* info = nullptr;
  if (!Ok(api, ort::GetTensorTypeAndShape(api, value, &info))) return false;
  ort::ElementType type{};
  const bool ok = Ok(api, ort::GetTensorElementType(api, info, &type)) &&
                  Ok(api, ort::GetDimensionsCount(api, info, &tensor->rank)) &&
                  (tensor->rank <= kMaxRank || Fail("NumPy takes at most 64 dimensions")) &&
                  Ok(api, ort::GetDimensions(api, info, tensor->shape, tensor->rank));
  ort::ReleaseTensorTypeAndShapeInfo(api, info);
  if (!ok) return false;
  const Ref key(PyLong_FromLong(static_cast<long>(type)));
  PyObject* entry = key ? PyDict_GetItem(shared.dtypes, key.get()) : nullptr;
  if (!entry) return Fail("a Python kernel takes and returns tensors of numbers or booleans only");
  tensor->dtype = PyTuple_GetItem(entry, 0);
  size_t bytes = PyLong_AsSize_t(PyTuple_GetItem(entry, 1));
  for (size_t i = 0; i < tensor->rank; ++i) bytes *= static_cast<size_t>(tensor->shape[i]);
  tensor->bytes = static_cast<Py_ssize_t>(bytes);
  return Ok(api, ort::GetTensorMutableData(api, const_cast<OrtValue*>(value), &tensor->data));
}

// A kernel may keep an input, or any view of it, for ever, while ORT reuses and frees its buffers.
// So an input lies only in memory that Python owns: the caller's own array, or else a copy.
Ref ReadOnlyMemory(PyObject* kernel, const Tensor& tensor) {
  if (tensor.bytes >= kLarge) {
    const auto address = static_cast<unsigned long long>(reinterpret_cast<uintptr_t>(tensor.data));
    Ref lent(MayTakeGil(
        [&] { return PyObject_CallMethod(kernel, "borrow", "Kn", address, tensor.bytes); }));
    if (lent.get() != Py_None) return lent;
  }
  Ref copy(PyBytes_FromStringAndSize(nullptr, tensor.bytes));
  if (copy) Copy(PyBytes_AsString(copy.get()), tensor.data, tensor.bytes);
  return copy;
}

Ref ReadInput(const OrtApi* api, OrtKernelContext* context, size_t index, PyObject* kernel) {
  const OrtValue* value = nullptr;
  Tensor tensor;
  if (!Ok(api, ort::KernelContext_GetInput(api, context, index, &value)) ||
      !Describe(api, value, &tensor)) {
    return nullptr;
  }
  const Ref shape(PyTuple_New(static_cast<Py_ssize_t>(tensor.rank)));
  if (!shape) return nullptr;
  for (size_t i = 0; i < tensor.rank; ++i) {
    PyObject* size = PyLong_FromLongLong(tensor.shape[i]);
    if (!size || PyTuple_SetItem(shape.get(), static_cast<Py_ssize_t>(i), size)) return nullptr;
  }
  const Ref memory = ReadOnlyMemory(kernel, tensor);
  if (!memory) return nullptr;
  return Ref(PyObject_CallFunctionObjArgs(shared.ndarray, shape.get(), tensor.dtype, memory.get(),
                                          nullptr));
}

bool WriteOutput(const OrtApi* api, OrtKernelContext* context, size_t index, PyObject* array) {
  // Asking for no format is what lets NumPy export bfloat16.
  Py_buffer view;
  if (PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS)) return false;
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&view, PyBuffer_Release);
  const auto rank = static_cast<size_t>(view.ndim);
  if (rank > kMaxRank) return Fail("NumPy takes at most 64 dimensions");
  Tensor tensor;
  for (size_t i = 0; i < rank; ++i) tensor.shape[i] = view.shape[i];
  OrtValue* value = nullptr;
  if (!Ok(api, ort::KernelContext_GetOutput(api, context, index, tensor.shape, rank, &value)) ||
      !Describe(api, value, &tensor)) {
    return false;
  }
  if (tensor.bytes != view.len) return Fail("a result does not fit the tensor allocated for it");
  // IOBinding may have bound an output to the array that the result is a view of.
  const auto to = reinterpret_cast<uintptr_t>(tensor.data);
  const auto from = reinterpret_cast<uintptr_t>(view.buf);
  if ((to < from ? from - to : to - from) < static_cast<uintptr_t>(view.len)) {
    std::memmove(tensor.data, view.buf, static_cast<size_t>(view.len));
  } else {
    Copy(tensor.data, view.buf, view.len);
  }
  return true;
}

Ref FindKernel(int64_t id) {
  const Ref key(PyLong_FromLongLong(id));
  PyObject* weak = key ? PyDict_GetItem(shared.kernels, key.get()) : nullptr;
  Ref kernel(weak ? PyObject_CallNoArgs(weak) : nullptr);
  if (kernel && kernel.get() != Py_None) return kernel;
  Fail("the opferry.InferenceSession that owned this Python kernel no longer exists");
  return nullptr;
}

bool Run(const OrtApi* api, int64_t id, OrtKernelContext* context) {
  size_t input_count = 0, output_count = 0;
  const Ref kernel = FindKernel(id);
  if (!kernel || !Ok(api, ort::KernelContext_GetInputCount(api, context, &input_count)) ||
      !Ok(api, ort::KernelContext_GetOutputCount(api, context, &output_count))) {
    return false;
  }
  const Ref inputs(PyTuple_New(static_cast<Py_ssize_t>(input_count)));
  if (!inputs) return false;
  for (size_t i = 0; i < input_count; ++i) {
    Ref array = ReadInput(api, context, i, kernel.get());
    if (!array || PyTuple_SetItem(inputs.get(), static_cast<Py_ssize_t>(i), array.release())) {
      return false;
    }
  }
  const Ref outputs(
      MayTakeGil([&] { return PyObject_CallFunctionObjArgs(kernel.get(), inputs.get(), nullptr); }));
  if (!outputs) return false;
  for (size_t i = 0; i < output_count; ++i) {
    PyObject* array = PyTuple_GetItem(outputs.get(), static_cast<Py_ssize_t>(i));
    if (!array || !WriteOutput(api, context, i, array)) return false;
  }
  return true;
}

// Only text crosses ORT, and perhaps to another thread. The exception waits under a ticket.
OrtStatus* StatusOfException(const OrtApi* api) {
  static long long last_ticket = 0;
  PyObject *type = nullptr, *value = nullptr, *traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  const Ref owned[] = {Ref(type), Ref(value), Ref(traceback)};
  if (value && traceback) PyException_SetTraceback(value, traceback);

  const long long ticket = ++last_ticket;
  const Ref key(PyLong_FromLongLong(ticket));
  if (key && value) PyDict_SetItem(shared.failures, key.get(), value);
  // When parallel branches fail together, ORT reports one and nobody collects the others.
  const Ref stale(PyLong_FromLongLong(ticket - kKeptFailures));
  if (stale) PyDict_DelItem(shared.failures, stale.get());
  PyErr_Clear();

  const Ref text(PyUnicode_FromFormat("[opferry failure %lld] a Python kernel failed", ticket));
  const char* message = text ? PyUnicode_AsUTF8AndSize(text.get(), nullptr) : nullptr;
  PyErr_Clear();
  return ort::CreateStatus(api, ort::ErrorCode::kFail, message ? message : "out of memory");
}

}  // namespace

OrtStatus* Call(const OrtApi* api, int64_t id, OrtKernelContext* context) {
  const PyGILState_STATE gil = MayTakeGil(PyGILState_Ensure);
  OrtStatus* status = Run(api, id, context) ? nullptr : StatusOfException(api);
  PyGILState_Release(gil);
  return status;
}

}  // namespace opferry::bridge
