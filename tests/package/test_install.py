"""Install the package outside the checkout, in each way that a reader may."""

import os
import re
import shutil
import subprocess
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.package

ROOT = Path(__file__).parents[2]
WITHOUT_TORCH = """
import importlib.util, numpy as np, onnx, onnxruntime, opferry

assert importlib.util.find_spec("torch") is None
model = onnx.parser.parse_model('''
    <ir_version: 10, opset_import: ["": 18, "opferry": 1]>
    g (float[2] x) => (float[2] y) { a = Abs(x)  y = opferry.LeakyRelu<alpha = 0.5>(a) }''')
feeds, kernels = {"x": np.float32([-4, 2])}, {("", "Abs"): lambda node, x: -x}
for runner in (opferry.Evaluator, opferry.InferenceSession):
    assert runner(model, kernels=kernels).run(None, feeds)[0].tolist() == [4, -1]
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(opferry.library_path())
plain = onnxruntime.InferenceSession(opferry.use_native_kernels(model).SerializeToString(), options)
assert plain.run(None, feeds)[0].tolist() == [4, 2]
try:
    opferry.export(None, ())
except ImportError as error:
    print(error)
"""
WITHOUT_PLUGIN = """
import numpy as np, onnx, opferry, torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x.median(0).values

model, x = Model().eval(), torch.tensor([3.0, 1, 2])
assert not opferry.diagnose(model, (x,)).findings
program = opferry.export(model, (x,), "standard.onnx")
opferry.verify(model, program, (x,))
native = opferry.export(model, (x,), native=True, check=False)
for runner in opferry.Evaluator(native), opferry.InferenceSession("standard.onnx"):
    assert runner.run(None, {"x": x.numpy()})[0] == 2
absolute = onnx.parser.parse_model(
    '<ir_version: 10, opset_import: ["": 18]> g (float[2] x) => (float[2] y) { y = Abs(x) }')
for call in (
    opferry.library_path,
    lambda: opferry.export(model, (x,), native=True),
    lambda: opferry.InferenceSession(native),
    lambda: opferry.InferenceSession(absolute, kernels={("", "Abs"): lambda node, x: x}),
):
    try:
        call()
    except Exception as error:
        print(" ".join(str(error).split()))
"""


def attempt(folder, *command, **variables):
    environment = {**os.environ, "MPLBACKEND": "agg", "PYTHONPATH": "", **variables}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def run(folder, *command, **variables):
    done = attempt(folder, *command, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("un dossier à part")
    venv.create(folder / "env", with_pip=True)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def sources(folder):
    run(folder, ROOT / ".ci/wheel", folder / "dist")
    (wheel,), (sdist,) = folder.glob("dist/*.whl"), folder.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist}


def install(folder, requirement, **variables):
    pip = [folder / "env/bin/python", "-m", "pip"]
    run(folder, *pip, "uninstall", "-y", "opferry")
    options = ["--no-compile", "--no-cache-dir", "-c", ROOT / "constraints.txt"]
    run(folder, *pip, "install", *options, requirement, **variables)


def test_the_wheel_is_abi3_with_types_and_headers(sources):
    assert re.search("-cp311-abi3-.*manylinux_2_28", sources["wheel"].name)
    names = set(zipfile.ZipFile(sources["wheel"]).namelist())
    headers = {path.name for path in ROOT.glob("src/native/include/opferry/*.h")}
    assert headers and {f"opferry/include/opferry/{name}" for name in headers} <= names
    assert "opferry/py.typed" in names


def test_the_base_install_runs_without_torch(folder, sources):
    install(folder, sources["wheel"])
    assert "'torch' extra" in run(folder, folder / "env/bin/python", "-c", WITHOUT_TORCH)


@pytest.mark.parametrize("source", ["wheel", "sdist"])
def test_the_readme_and_the_plugin_tutorials_run(source, folder, sources):
    install(folder, f"opferry[tutorials] @ {sources[source].as_uri()}")
    python = folder / "env/bin/python"
    assert str(folder) in run(folder, python, "-c", "import opferry; print(opferry.library_path())")
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    (folder / "example.py").write_text(example)
    run(folder, python, "example.py")
    assert (folder / "model.onnx").exists()
    (folder / "model.onnx").unlink()
    for name in ("plot_native_operators.py", "plot_cpp_kernel.py"):
        run(folder, python, shutil.copy(ROOT / "examples_ort" / name, folder))


def test_without_a_compiler_only_the_plugin_is_missing(folder, sources):
    empty_path = {"PATH": str(folder / "env/bin"), "CXX": ""}
    install(folder, f"opferry[torch] @ {sources['sdist'].as_uri()}", **empty_path)
    errors = run(folder, folder / "env/bin/python", "-c", WITHOUT_PLUGIN).splitlines()
    assert len(errors) == 4
    assert all(re.search("Install a C.. compiler .* or install a wheel", each) for each in errors)


def test_a_compiler_that_fails_is_an_error(folder, sources):
    pip = [folder / "env/bin/python", "-m", "pip", "wheel", "--no-deps", "--no-cache-dir"]
    done = attempt(folder, *pip, sources["sdist"], CXXFLAGS="-include no_such_header.h")
    assert done.returncode and "no_such_header.h" in done.stdout + done.stderr
