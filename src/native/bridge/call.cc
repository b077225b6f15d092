// One call of a Python kernel: tensors to arrays, the call, arrays to tensors.
//
// A function that returns null or false has set a Python exception.
#include "bridge.h"

#include <numpy/arrayobject.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <memory>
#include <thread>

namespace opferry::bridge {
namespace {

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

PyArrayObject* AsArray(PyObject* object) { return reinterpret_cast<PyArrayObject*>(object); }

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
  // IOBinding may have bound an output to the very array that a result is a view of.
  std::memmove(to, from, static_cast<size_t>(bytes));
  if (thread) MayTakeGil([&] { PyEval_RestoreThread(thread); });
}

struct Tensor {
  void* data;
  Py_ssize_t bytes;
  PyObject* dtype;  // Borrowed from shared.dtypes.
  size_t rank;
  const int64_t* shape;
};

bool Describe(const OrtApi* api, const OrtValue* value, Tensor* tensor) {
  if (!value) return Fail("ONNX Runtime gave the kernel no tensor");
  ort::ElementType type{};
  if (!Ok(api, ort::GetTensorElementTypeAndShapeDataReference(api, value, &type, &tensor->shape,
                                                              &tensor->rank))) {
    return false;
  }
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
// So an input lies only in memory that Python owns: a copy, unless the caller's array holds it.
Ref ReadOnlyMemory(PyObject* hosted, const Tensor& tensor, void** data) {
  if (tensor.bytes >= kLarge) {
    const auto address = static_cast<unsigned long long>(reinterpret_cast<uintptr_t>(tensor.data));
    Ref array(MayTakeGil(
        [&] { return PyObject_CallMethod(hosted, "memory", "Kn", address, tensor.bytes); }));
    if (array) *data = PyArray_DATA(AsArray(array.get()));
    return array;
  }
  Ref copy(PyBytes_FromStringAndSize(nullptr, tensor.bytes));
  if (copy) Copy(*data = PyBytes_AsString(copy.get()), tensor.data, tensor.bytes);
  return copy;
}

Ref ReadInput(const OrtApi* api, OrtKernelContext* context, size_t index, PyObject* hosted) {
  const OrtValue* value = nullptr;
  Tensor tensor;
  if (!Ok(api, ort::KernelContext_GetInput(api, context, index, &value)) ||
      !Describe(api, value, &tensor)) {
    return nullptr;
  }
  if (tensor.rank > NPY_MAXDIMS) {
    Fail("an input has more dimensions than NumPy takes");
    return nullptr;
  }
  npy_intp shape[NPY_MAXDIMS];
  std::copy_n(tensor.shape, tensor.rank, shape);
  void* data = nullptr;
  Ref owner = ReadOnlyMemory(hosted, tensor, &data);
  if (!owner) return nullptr;
  auto* dtype = reinterpret_cast<PyArray_Descr*>(Py_NewRef(tensor.dtype));
  Ref array(PyArray_NewFromDescr(&PyArray_Type, dtype, static_cast<int>(tensor.rank), shape,
                                 nullptr, data, NPY_ARRAY_CARRAY_RO, nullptr));
  if (!array || PyArray_SetBaseObject(AsArray(array.get()), owner.release())) return nullptr;
  return array;
}

// The fields of bridge.Plan, all borrowed.
struct Plan {
  explicit Plan(PyObject* tuple)
      : kernel(PyTuple_GetItem(tuple, 0)),
        node(PyTuple_GetItem(tuple, 1)),
        calls(PyTuple_GetItem(tuple, 2)),
        name(PyTuple_GetItem(tuple, 3)),
        outputs(PyTuple_GetItem(tuple, 4)) {}
  PyObject *kernel, *node, *calls, *name, *outputs;
};

// Whether a result plainly is what its kernels.Expected asks for.
bool IsUsual(PyObject* result, PyObject* expected) {
  PyArrayObject* array = AsArray(result);
  if (!PyArray_CheckExact(result) || !PyArray_IS_C_CONTIGUOUS(array) ||
      reinterpret_cast<PyObject*>(PyArray_DESCR(array)) != PyTuple_GetItem(expected, 0)) {
    return false;
  }
  PyObject* shape = PyTuple_GetItem(expected, 1);
  if (shape == Py_None) return true;
  if (PyTuple_Size(shape) != PyArray_NDIM(array)) return false;
  for (int i = 0; i < PyArray_NDIM(array); ++i) {
    PyObject* size = PyTuple_GetItem(shape, i);
    if (size != Py_None && PyLong_AsSsize_t(size) != PyArray_DIM(array, i)) return false;
  }
  return true;
}

bool WriteOutput(const OrtApi* api, OrtKernelContext* context, Py_ssize_t index, PyObject* result) {
  PyArrayObject* array = AsArray(result);
  const auto rank = static_cast<size_t>(PyArray_NDIM(array));
  int64_t shape[NPY_MAXDIMS];
  std::copy_n(PyArray_DIMS(array), rank, shape);
  OrtValue* value = nullptr;
  Tensor tensor;
  if (!Ok(api, ort::KernelContext_GetOutput(api, context, static_cast<size_t>(index), shape, rank,
                                            &value)) ||
      !Describe(api, value, &tensor)) {
    return false;
  }
  if (tensor.bytes != PyArray_NBYTES(array)) return Fail("a result does not fit its tensor");
  Copy(tensor.data, PyArray_DATA(array), tensor.bytes);
  return true;
}

bool WriteOutputs(const OrtApi* api, OrtKernelContext* context, PyObject* hosted, const Plan& plan,
                  PyObject* result) {
  const Py_ssize_t count = PyTuple_Size(plan.outputs);
  bool several = PyTuple_CheckExact(result);
  const auto item = [&](Py_ssize_t i) { return several ? PyTuple_GetItem(result, i) : result; };
  bool usual = count == (several ? PyTuple_Size(result) : 1);
  for (Py_ssize_t i = 0; usual && i < count; ++i) {
    usual = IsUsual(item(i), PyTuple_GetItem(plan.outputs, i));
  }
  Ref checked;
  if (!usual) {
    // Python holds the whole contract: it converts the result, or says what is wrong with it.
    checked.reset(MayTakeGil([&] { return PyObject_CallMethod(hosted, "check", "(O)", result); }));
    if (!checked) return false;
    result = checked.get();
    several = true;
  }
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (!WriteOutput(api, context, i, item(i))) return false;
  }
  return true;
}

Ref FindHosted(int64_t id) {
  const Ref key(PyLong_FromLongLong(id));
  PyObject* weak = key ? PyDict_GetItem(shared.kernels, key.get()) : nullptr;
  Ref hosted(weak ? PyObject_CallNoArgs(weak) : nullptr);
  if (hosted && hosted.get() != Py_None) return hosted;
  Fail("the opferry.InferenceSession that owned this Python kernel no longer exists");
  return nullptr;
}

bool Count(const Plan& plan) {
  PyObject* before = PyDict_GetItem(plan.calls, plan.name);
  const Ref after(PyLong_FromLongLong(1 + (before ? PyLong_AsLongLong(before) : 0)));
  return !PyErr_Occurred() && PyDict_SetItem(plan.calls, plan.name, after.get()) == 0;
}

Ref TakeException() {
  PyObject *type = nullptr, *value = nullptr, *traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  const Ref owned[] = {Ref(type), Ref(traceback)};
  if (value && traceback) PyException_SetTraceback(value, traceback);
  return Ref(value);
}

bool Run(const OrtApi* api, int64_t id, OrtKernelContext* context) {
  size_t count = 0;
  const Ref hosted = FindHosted(id);
  const Ref fields(hosted ? PyObject_GetAttr(hosted.get(), shared.plan_name) : nullptr);
  if (!fields || !Ok(api, ort::KernelContext_GetInputCount(api, context, &count))) return false;
  const Plan plan(fields.get());
  const Ref arguments(PyTuple_New(static_cast<Py_ssize_t>(1 + count)));
  if (!arguments || PyTuple_SetItem(arguments.get(), 0, Py_NewRef(plan.node))) return false;
  for (size_t i = 0; i < count; ++i) {
    PyObject* array = ReadInput(api, context, i, hosted.get()).release();
    if (!array || PyTuple_SetItem(arguments.get(), static_cast<Py_ssize_t>(1 + i), array)) {
      return false;
    }
  }
  if (!Count(plan)) return false;
  const Ref result(MayTakeGil([&] { return PyObject_CallObject(plan.kernel, arguments.get()); }));
  if (result) return WriteOutputs(api, context, hosted.get(), plan, result.get());
  const Ref error = TakeException();
  MayTakeGil([&] { Py_XDECREF(PyObject_CallMethod(hosted.get(), "fail", "(O)", error.get())); });
  return false;
}

// Only text crosses ORT, and perhaps to another thread. The exception waits under a ticket.
OrtStatus* StatusOfException(const OrtApi* api) {
  static long long last_ticket = 0;
  const Ref error = TakeException();
  const long long ticket = ++last_ticket;
  const Ref key(PyLong_FromLongLong(ticket));
  if (key && error) PyDict_SetItem(shared.failures, key.get(), error.get());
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

bool ImportNumPy() { return PyArray_ImportNumPyAPI() == 0; }

OrtStatus* Call(const OrtApi* api, int64_t id, OrtKernelContext* context) {
  const PyGILState_STATE gil = MayTakeGil(PyGILState_Ensure);
  OrtStatus* status = Run(api, id, context) ? nullptr : StatusOfException(api);
  PyGILState_Release(gil);
  return status;
}

}  // namespace opferry::bridge
