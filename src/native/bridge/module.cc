// The two entry points: Python imports this file, and ORT loads it as a custom-op library.
#include <atomic>
#include <climits>
#include <new>

#include "bridge.h"

namespace opferry::bridge {

Shared shared{};

namespace {

using ort::CustomOp;

// The table of kBridgeApiVersion. The one that ORT passes to CreateKernel may be shorter.
std::atomic<const OrtApi*> bridge_api;

// It holds no Python object, so ORT may destroy it on any thread and at any time.
struct Kernel {
  int64_t id;
};

OrtStatus* CreateKernel(const CustomOp*, const OrtApi* api, const OrtKernelInfo* info, void** out) {
  int64_t id = 0;
  if (OrtStatus* status = ort::KernelInfoGetAttribute_int64(api, info, "id", &id)) return status;
  *out = new (std::nothrow) Kernel{id};
  return *out ? nullptr : ort::CreateStatus(api, ort::ErrorCode::kFail, "out of memory");
}

// One operator serves every node: any number of inputs and outputs, of any types.
CustomOp MakeOperator() {
  CustomOp op{};
  op.version = ort::kApiVersion;  // The layout of CustomOp.
  op.GetName = [](const CustomOp*) { return "PythonKernel"; };
  op.GetExecutionProviderType = [](const CustomOp*) -> const char* { return nullptr; };
  op.GetInputTypeCount = op.GetOutputTypeCount = [](const CustomOp*) -> size_t { return 1; };
  op.GetInputType = op.GetOutputType = [](const CustomOp*, size_t) {
    return ort::ElementType::kUndefined;
  };
  op.GetInputCharacteristic = op.GetOutputCharacteristic = [](const CustomOp*, size_t) {
    return ort::Arity::kVariadic;
  };
  op.GetInputMemoryType = [](const CustomOp*, size_t) { return ort::MemoryType::kDefault; };
  op.GetVariadicInputMinArity = op.GetVariadicOutputMinArity = op.GetVariadicInputHomogeneity =
      op.GetVariadicOutputHomogeneity = [](const CustomOp*) { return 0; };
  op.GetStartVersion = [](const CustomOp*) { return 1; };
  op.GetEndVersion = [](const CustomOp*) { return INT_MAX; };
  op.CreateKernelV2 = CreateKernel;
  op.KernelComputeV2 = [](void* state, OrtKernelContext* context) {
    return Call(bridge_api, static_cast<const Kernel*>(state)->id, context);
  };
  op.KernelDestroy = [](void* state) { delete static_cast<Kernel*>(state); };
  return op;
}

// Sessions point into the domain, so it is made once and never released.
OrtCustomOpDomain* MakeDomain(const OrtApi* api) {
  bridge_api = api;
  static const CustomOp op = MakeOperator();
  OrtCustomOpDomain* domain = nullptr;
  OrtStatus* status = ort::CreateCustomOpDomain(api, "opferry.python", &domain);
  if (!status) status = ort::CustomOpDomain_Add(api, domain, &op);
  if (!status) return domain;
  ort::ReleaseStatus(api, status);
  return nullptr;
}

bool AddDictionary(PyObject* module, const char* name, PyObject** slot) {
  if (!*slot) *slot = PyDict_New();
  return *slot && PyModule_AddObjectRef(module, name, *slot) == 0;
}

PyObject* MakeModule() {
  static PyModuleDef definition{};
  definition.m_base = PyModuleDef_HEAD_INIT;
  definition.m_name = "opferry.ort._bridge";
  definition.m_size = -1;
  shared.plan_name = PyUnicode_InternFromString("plan");
  PyObject* module = shared.plan_name && ImportNumPy() ? PyModule_Create(&definition) : nullptr;
  if (module && !(AddDictionary(module, "dtypes", &shared.dtypes) &&
                  AddDictionary(module, "kernels", &shared.kernels) &&
                  AddDictionary(module, "failures", &shared.failures))) {
    Py_CLEAR(module);
  }
  return module;
}

}  // namespace
}  // namespace opferry::bridge

PyMODINIT_FUNC PyInit__bridge() { return opferry::bridge::MakeModule(); }

OPFERRY_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                            const opferry::ort::ApiBase* base) {
  using namespace opferry;
  const OrtApi* api = base->GetApi(ort::kBridgeApiVersion);
  if (!api) {
    return ort::CreateStatus(base->GetApi(1), ort::ErrorCode::kFail,
                             "Python kernels need ONNX Runtime 1.24 or later");
  }
  static OrtCustomOpDomain* const domain = bridge::MakeDomain(api);
  if (!domain || !bridge::shared.failures) {
    return ort::CreateStatus(api, ort::ErrorCode::kFail,
                             "only opferry.InferenceSession can register the Python bridge");
  }
  return ort::AddCustomOpDomain(api, options, domain);
}
