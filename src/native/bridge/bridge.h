// What the two halves of the bridge share. opferry/ort/bridge.py is the Python side.
#pragma once

#include <Python.h>

#include <cstdint>

#include "slots.h"

namespace opferry::bridge {

// Objects of the module, which live as long as the process. Touch them only with the GIL.
struct Shared {
  PyObject* dtypes;    // ONNX element type -> (numpy.dtype, bytes in an element)
  PyObject* kernels;   // id -> weak reference to a HostedKernel, which its session owns
  PyObject* failures;  // ticket -> what a kernel raised, until the caller of run collects it
  PyObject* plan_name;  // The string "plan", made once.
};
extern Shared shared;

// Call it once, before Call. Returns false with a Python exception set.
bool ImportNumPy();

// Runs one node on its Python kernel. Call it on any thread, without the GIL.
OrtStatus* Call(const OrtApi* api, int64_t id, OrtKernelContext* context);

}  // namespace opferry::bridge
