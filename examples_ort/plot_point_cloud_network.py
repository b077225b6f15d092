"""
Run a point-cloud network without Python
========================================

A network such as PointNet++ picks well-spread centres from a cloud, and pools the features of each
centre's neighbours. ONNX has no operator for either search. This tutorial exports such a layer with
opferry's native operators, and runs it in a C++ program. You need a C++17 compiler to follow it.

If your model calls ``fps``, ``knn`` or ``radius`` from torch-cluster or PyTorch Geometric, it
exports as it is, with or without ``native=True``. Those calls need a compiled extension, so this
model uses NumPy and SciPy instead, and names the native operators itself.
"""

# %%
# The two searches
# ----------------
# PyTorch cannot capture a call to NumPy or SciPy. :func:`opferry.custom_op` turns each function
# into one operator, and ``onnx=`` gives the nodes that replace it in the file.

# sphinx_gallery_parallel = False
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import onnxscript
import torch
from onnxscript import opset18 as op
from scipy.spatial import KDTree

import opferry
from opferry import gallery

native = onnxscript.values.Opset("opferry", 1)


@onnxscript.script()
def sample_nodes(points):
    # The operators take a batch of clouds. The bounds of a single one are 0 and its length.
    bounds = op.Shape(points, end=1) * op.Constant(value_ints=[0, 1])
    counts, starts = op.Constant(value_ints=[128]), op.Constant(value_ints=[0])
    return native.FarthestPoints(points, bounds, counts, starts)


@onnxscript.script()
def search_nodes(points, centres):
    bounds = op.Shape(points, end=1) * op.Constant(value_ints=[0, 1])
    queries = op.Shape(centres, end=1) * op.Constant(value_ints=[0, 1])
    return native.NearestNeighbors(points, centres, bounds, queries, op.Constant(value_int=16))


@opferry.custom_op("clouds::sample", shape=lambda x: x.new_empty(128).long(), onnx=sample_nodes)
def sample(points: np.ndarray) -> np.ndarray:
    """128 points, each as far as possible from those before it."""
    chosen, reach = [0], np.inf
    while len(chosen) < 128:
        reach = np.minimum(reach, np.square(points - points[chosen[-1]]).sum(1))
        chosen.append(reach.argmax())
    return np.array(chosen, np.int64)


def like_pairs(points, centres):
    return points.new_empty(2, 16 * centres.shape[0], dtype=torch.int64)


@opferry.custom_op("clouds::search", shape=like_pairs, onnx=search_nodes)
def search(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Pairs of a centre and one of its 16 nearest points."""
    nearest = KDTree(points).query(centres, 16)[1]
    return np.stack([np.arange(len(centres)).repeat(16), nearest.ravel()])


# %%
# Export the network
# ------------------
# The export check runs the native operators against the two functions above.


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.local, self.whole = torch.nn.Linear(3, 32), torch.nn.Linear(35, 32)

    def forward(self, points):
        centres = points[sample(points)]
        centre, neighbour = search(points, centres)
        features = self.local(points[neighbour] - centres[centre]).relu()
        pooled = features.unflatten(0, (-1, 16)).amax(1)
        return self.whole(torch.cat([pooled, centres], dim=1)).amax(0)


def torus(count):
    u, v = np.random.default_rng(count).uniform(0, 2 * np.pi, (2, count))
    ring = 2 + np.cos(v)
    return np.stack([ring * np.cos(u), ring * np.sin(u), np.sin(v)], axis=1, dtype=np.float32)


torch.manual_seed(0)
model, example = Encoder().eval().requires_grad_(False), (torch.from_numpy(torus(500)),)
program = opferry.export(
    model, example, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), output_names=["code"]
)
print("Native nodes:", [node.op_type for node in program.model.graph if node.domain == "opferry"])

# %%
# Run it from C++
# ---------------
# The program reads a cloud from its standard input, and prints the 32 features. Its arguments are
# the paths of ONNX Runtime's library and of opferry's.

SOURCE = """
#include <dlfcn.h>
#include <opferry/ort_session_abi.h>
#include <iostream>
#include <iterator>
#include <vector>
using namespace opferry::ort;
#define ORT(call, ...) \\
  if (auto failed = call(api, __VA_ARGS__)) return std::cerr << GetErrorMessage(api, failed), 1

int main(int, char** libraries) {
  std::vector<float> cloud(std::istream_iterator<float>(std::cin), {});
  const int64_t shape[] = {int64_t(cloud.size() / 3), 3};
  auto base = (const ApiBase* (*)())dlsym(dlopen(libraries[1], RTLD_NOW), "OrtGetApiBase");
  const OrtApi* api = base()->GetApi(kApiVersion);

  OrtEnv* env; OrtSessionOptions* options; OrtSession* encoder; OrtMemoryInfo* memory;
  OrtValue *points, *code = nullptr;
  const char* names[] = {"points", "code"};
  void* features;
  ORT(CreateEnv, LogLevel::kError, "encoder", &env);
  ORT(CreateSessionOptions, &options);
  ORT(RegisterCustomOpsLibrary_V2, options, libraries[2]);
  ORT(CreateSession, env, "encoder.onnx", options, &encoder);
  ORT(CreateCpuMemoryInfo, AllocatorType::kDevice, MemoryType::kDefault, &memory);
  ORT(CreateTensorWithDataAsOrtValue, memory, cloud.data(), 4 * cloud.size(), shape, 2,
      ElementType::kFloat, &points);
  ORT(Run, encoder, nullptr, names, &points, 1, names + 1, 1, &code);
  ORT(GetTensorMutableData, code, &features);
  std::cout.precision(9);
  for (int i = 0; i < 32; ++i) std::cout << ((float*)features)[i] << " ";
  ReleaseSession(api, encoder); ReleaseEnv(api, env);
}
"""

points = torus(5000)
with tempfile.TemporaryDirectory() as folder:
    program.save(Path(folder, "encoder.onnx"))
    Path(folder, "main.cc").write_text(SOURCE)
    build = ["c++", "-std=c++17", "-I", opferry.get_include(), "main.cc", "-ldl", "-o", "encode"]
    subprocess.run(build, cwd=folder, check=True)
    (runtime, *_) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.*")
    command = ["./encode", runtime, opferry.library_path()]
    text = " ".join(map(str, points.flat))
    printed = subprocess.check_output(command, input=text, text=True, cwd=folder, env={})

code = np.array(printed.split(), np.float32)
expected = model(torch.from_numpy(points)).numpy()
np.testing.assert_allclose(code, expected, atol=1e-5)
gallery.compare(
    expected,
    {"the C++ program": code},
    title="The features of a torus of 5,000 points",
    xlabel="feature",
    reference="PyTorch with NumPy and SciPy",
)

# %%
# Time it
# -------
# The C++ program agrees with the original model, on ten times as many points as the example had.
# The file is also faster than the model, mostly because each sample now takes one pass over the
# cloud, where NumPy took several.

session = opferry.InferenceSession(program)
sizes, timings = [500, 2000, 8000, 32_000], []
for cloud in map(torus, sizes):
    calls = {
        "PyTorch with NumPy and SciPy": partial(model, torch.from_numpy(cloud)),
        "ONNX Runtime with opferry": partial(session.run, None, {"points": cloud}),
    }
    timings.append(gallery.time_calls(calls, 0.05))
gallery.plot_speed(sizes, timings, title="Encoding one cloud", xlabel="points")
plt.show()

# %%
# Next steps
# ----------
# - :doc:`/lowerings` describes how calls to torch-cluster and PyTorch Geometric are exported, and
#   :doc:`/benchmarks` times the native operators against torch-cluster.
# - :ref:`sphx_glr_auto_ort_plot_deploy_without_python.py` shows which files to ship with a program.
