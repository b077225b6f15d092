"""
Run a model with native kernels from C++, without Python
========================================================

A model that uses opferry's native kernels needs two shared libraries at run time, ONNX Runtime's
and opferry's. It does not need Python. This tutorial copies both libraries into a folder with a
model and a small C++ program, and runs the program there. You need a C++17 compiler to follow it.
"""

# %%
# The model
# ---------
# The model returns the logarithm of each row's variance. We use Python only to prepare two files,
# one with standard nodes and one in which native operators replace them.

import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

# sphinx_gallery_parallel = False
import matplotlib.pyplot as plt
import numpy as np
import onnx
import onnxruntime

import opferry
from opferry import gallery

standard = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18]>
    spread (float[N, 256] x) => (float[N, 1] y) <int64[1] last = {1}> {
        mean = ReduceMean(x, last)    distance = Sub(x, mean)    square = Mul(distance, distance)
        variance = ReduceMean(square, last)    y = Log(variance)
    }""")
models = {"standard.onnx": standard, "native.onnx": opferry.use_native_kernels(standard)}
gallery.draw_graphs(models, title="The two files")

# %%
# The C++ program
# ---------------
# The program reads rows from its standard input. It writes the results to its standard output,
# followed by its best time out of ten runs. The only line that is specific to opferry is the call
# to ``RegisterCustomOpsLibrary_V2``. In ONNX Runtime's C++ API, you would write that line as
# ``options.RegisterCustomOpsLibrary(path)``.
#
# The ``onnxruntime`` wheel includes the shared library but no headers, so this program uses
# declarations that come with opferry. In your own program, include ``onnxruntime_cxx_api.h`` from
# ONNX Runtime 1.17 or later.

SOURCE = """
#include <dlfcn.h>
#include <opferry/ort_session_abi.h>
#include <chrono>
#include <cstdio>
#include <cstdlib>
using namespace opferry::ort;

int main(int, char** arguments) {  // The model, and the number of rows.
  void* runtime = dlopen("./libonnxruntime.so", RTLD_NOW);
  if (!runtime) return fputs(dlerror(), stderr), 1;
  const OrtApi* api = ((const ApiBase* (*)())dlsym(runtime, "OrtGetApiBase"))()->GetApi(17);
  auto check = [&](OrtStatus* s) { if (s) fputs(GetErrorMessage(api, s), stderr), exit(1); };

  OrtEnv* env; OrtSessionOptions* options; OrtSession* session; OrtMemoryInfo* cpu;
  check(CreateEnv(api, LogLevel::kError, "app", &env));
  check(CreateSessionOptions(api, &options));
  check(SetIntraOpNumThreads(api, options, 1));
  check(RegisterCustomOpsLibrary_V2(api, options, "./libopferry_ops.so"));
  check(CreateSession(api, env, arguments[1], options, &session));

  const int64_t shape[] = {atol(arguments[2]), 256};
  const size_t rows = shape[0], bytes = rows * 256 * sizeof(float);
  void *x = malloc(bytes), *y;
  if (fread(x, 1, bytes, stdin) != bytes) return fputs("too few rows", stderr), 1;
  OrtValue *in, *out = nullptr;
  check(CreateCpuMemoryInfo(api, AllocatorType::kDevice, MemoryType::kDefault, &cpu));
  check(CreateTensorWithDataAsOrtValue(api, cpu, x, bytes, shape, 2, ElementType::kFloat, &in));

  const char *input = "x", *output = "y";
  float best = 1e9;
  for (int i = 0; i < 10; ++i) {
    const auto start = std::chrono::steady_clock::now();
    check(Run(api, session, nullptr, &input, &in, 1, &output, 1, &out));
    const std::chrono::duration<float> time = std::chrono::steady_clock::now() - start;
    if (time.count() < best) best = time.count();
  }
  check(GetTensorMutableData(api, out, &y));
  fwrite(y, sizeof(float), rows, stdout);
  fwrite(&best, sizeof best, 1, stdout);
  ReleaseValue(api, out); ReleaseValue(api, in); ReleaseMemoryInfo(api, cpu); free(x);
  ReleaseSession(api, session); ReleaseSessionOptions(api, options); ReleaseEnv(api, env);
}
"""

# %%
# Copy the files and run the program
# ----------------------------------
# The program starts with no environment variables, in a folder that holds only the files listed
# below.

rng = np.random.default_rng(0)
sizes = [4, 64, 1024, 16384]
inputs = [rng.standard_normal((rows, 256), np.float32) for rows in sizes]


def run(folder, name, x):
    command = ["./app", name, str(len(x))]
    output = subprocess.check_output(command, input=x.tobytes(), cwd=folder, env={})
    return np.frombuffer(output, np.float32)


with tempfile.TemporaryDirectory() as folder:
    runtime = next(Path(onnxruntime.__path__[0], "capi").glob("libonnxruntime.*"))
    shutil.copy(runtime, Path(folder, "libonnxruntime.so"))
    shutil.copy(opferry.library_path(), Path(folder, "libopferry_ops.so"))
    for name, model in models.items():
        onnx.save(model, Path(folder, name))
    flags = ["-std=c++17", "-I", opferry.get_include(), "-x", "c++", "-", "-ldl", "-o", "app"]
    subprocess.run(["c++", *flags], input=SOURCE.encode(), cwd=folder, check=True)

    for path in sorted(Path(folder).iterdir()):
        print(f"{path.name:20} {path.stat().st_size:12,} bytes")
    outputs = [{name: run(folder, name, x) for name in models} for x in inputs]

# %%
# Check the results and the speed
# -------------------------------
# We compare the program's output with NumPy. The times were measured inside the C++ program, so
# they include no Python overhead. For scale, we also time a plain copy of the input.

timings = []
for x, output in zip(inputs, outputs, strict=True):
    expected = np.log(x.var(axis=1, dtype=np.float64))
    np.testing.assert_allclose(output["native.onnx"][:-1], expected, atol=2e-7)
    copy = gallery.time_calls({"plain copy": partial(np.copyto, x.copy(), x)}, 0.05)
    timings.append({name: values[-1] for name, values in output.items()} | copy)

expected = np.log(inputs[1].var(axis=1, dtype=np.float64))
results = {name: values[:-1] for name, values in outputs[1].items()}
gallery.compare(expected, results, title="What the C++ program wrote", xlabel="row")
gallery.plot_speed(sizes, timings, title="Timed inside the C++ program", xlabel="rows of 256")
plt.show()

# %%
# Both files agree with NumPy to float32 rounding. On large inputs the native file is faster,
# because it does not build the intermediate tensors that the standard nodes need.
#
# Next steps
# ----------
# - :doc:`/format` explains how to build the library on its own, for another machine.
# - To build a library of your own kernels, read :ref:`sphx_glr_auto_ort_plot_cpp_kernel.py`.
