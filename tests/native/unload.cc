// Unloads ONNX Runtime, and exits while the operator library may still be loaded. A static
// destructor in that library would then call into code that is gone.
#include <dlfcn.h>
#include <onnxruntime_c_api.h>

#include <cstdio>

int main(int count, char** arguments) {
  if (count != 3) return std::puts("usage: unload RUNTIME LIBRARY"), 2;
  void* runtime = dlopen(arguments[1], RTLD_NOW);
  if (!runtime) return std::puts(dlerror()), 1;
  const auto base = reinterpret_cast<const OrtApiBase* (*)()>(dlsym(runtime, "OrtGetApiBase"));
  const OrtApi* api = base()->GetApi(17);
  for (int round = 0; round < 2; ++round) {
    OrtSessionOptions* options = nullptr;
    OrtStatus* status = api->CreateSessionOptions(&options);
    if (!status) status = api->RegisterCustomOpsLibrary_V2(options, arguments[2]);
    if (status) return std::puts(api->GetErrorMessage(status)), 1;
    api->ReleaseSessionOptions(options);
  }
  return dlclose(runtime);
}
