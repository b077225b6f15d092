// Runs the native operators from C++ alone, through ONNX Runtime's own headers.
// Arguments: the operator library, and the two models that write_models.py writes.
#include <onnxruntime_cxx_api.h>
#ifndef _WIN32
#include <dlfcn.h>
#endif

#include <cmath>
#include <cstdio>
#include <filesystem>
#include <vector>

// Each output says whether one result of a saved model is what it should be.
static bool all_hold(Ort::Session session) {
  for (size_t i = 0; i < session.GetOutputCount(); ++i) {
    const auto owner = session.GetOutputNameAllocated(i, Ort::AllocatorWithDefaultOptions());
    const char* name = owner.get();
    if (!*session.Run({}, nullptr, nullptr, 0, &name, 1)[0].GetTensorData<bool>()) {
      return std::printf("%s is wrong\n", name), false;
    }
  }
  return session.GetOutputCount() > 0;
}

int main(int count, char** arguments) {
  if (count != 4) return std::puts("usage: run_model LIBRARY MODEL CHECKS"), 2;
  const std::vector<std::filesystem::path> paths(arguments + 1, arguments + count);
  Ort::Env env(ORT_LOGGING_LEVEL_FATAL);
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(paths[0].c_str());
  if (!all_hold(Ort::Session(env, paths[2].c_str(), options))) return 1;
  Ort::Session session(env, paths[1].c_str(), options);

  std::vector<float> x{1, 2, 4, 8};
  std::vector<int64_t> index{0, 0, 1, 1};
  const int64_t length = 4;
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  const Ort::Value inputs[] = {Ort::Value::CreateTensor(memory, x.data(), 4, &length, 1),
                               Ort::Value::CreateTensor(memory, index.data(), 4, &length, 1)};
  const char* input_names[] = {"x", "index"};
  const char* output_names[] = {"logs", "sums", "variance"};
  const auto run = [&] { return session.Run({}, input_names, inputs, 2, output_names, 3); };

  const std::vector<std::vector<double>> expected{
      {0, std::log(2), std::log(4), std::log(8)}, {4, 14, 4, 8}, {7.1875}};
  const auto outputs = run();
  for (size_t i = 0; i < expected.size(); ++i) {
    for (size_t k = 0; k < expected[i].size(); ++k) {
      const double value = outputs[i].GetTensorData<float>()[k];
      if (!(std::abs(value - expected[i][k]) < 1e-6)) {
        return std::printf("%s[%zu] is %g, not %g\n", output_names[i], k, value, expected[i][k]), 1;
      }
    }
  }
#ifndef _WIN32
  if (dlsym(RTLD_DEFAULT, "Py_Initialize")) return std::puts("Python was loaded"), 1;
#endif

  index[3] = 4;
  try {
    run();
  } catch (const Ort::Exception& error) {
    std::printf("ONNX Runtime %s ran the operators without Python\n", Ort::GetVersionString().c_str());
    return error.GetOrtErrorCode() != ORT_INVALID_ARGUMENT;
  }
  return std::puts("an index out of range was accepted"), 1;
}
