// Runs the native operators from C++ alone, through ONNX Runtime's own headers.
// Arguments: the operator library, and the model that .ci/native writes from run_model.onnxtxt.
#include <dlfcn.h>
#include <onnxruntime_cxx_api.h>

#include <cmath>
#include <cstdio>
#include <vector>

int main(int count, char** arguments) {
  if (count != 3) return std::puts("usage: run_model LIBRARY MODEL"), 2;
  Ort::Env env(ORT_LOGGING_LEVEL_FATAL);
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(arguments[1]);
  Ort::Session session(env, arguments[2], options);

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
  if (dlsym(RTLD_DEFAULT, "Py_Initialize")) return std::puts("Python was loaded"), 1;

  index[3] = 4;
  try {
    run();
  } catch (const Ort::Exception& error) {
    std::printf("ONNX Runtime %s ran the operators without Python\n", Ort::GetVersionString().c_str());
    return error.GetOrtErrorCode() != ORT_INVALID_ARGUMENT;
  }
  return std::puts("an index out of range was accepted"), 1;
}
