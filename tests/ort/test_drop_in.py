"""``opferry.InferenceSession`` takes whatever ONNX Runtime's own session takes."""

import numpy as np
import onnx
import onnxruntime
import pytest

import opferry

CPU = ["CPUExecutionProvider"]
RANDOM = np.random.default_rng(0)
X, W, B = (RANDOM.random(shape, np.float32) for shape in [(2, 300), (300, 300), (300,)])
WITH_AND_WITHOUT_KERNELS = pytest.mark.parametrize(
    "kernels", [None, {("", "Neg"): lambda node, x: -x}], ids=["plain", "hosted"]
)


def parse(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> g {graph}')


def linear():
    model = parse("(float[n,300] x) => (float[n,300] y) {a=MatMul(x,w) s=Add(a,b) y=Neg(s)}")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (W, B), "wb"))
    return model


def saved_apart(folder):
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(linear(), path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def assert_right(session):
    np.testing.assert_allclose(session.run(None, {"x": X})[0], -(X @ W + B), rtol=1e-5)


@WITH_AND_WITHOUT_KERNELS
def test_the_arguments_of_onnx_runtime(kernels):
    data = linear().SerializeToString()
    assert_right(opferry.InferenceSession(data, None, CPU, [{}], kernels=kernels))
    session = opferry.InferenceSession(
        path_or_bytes=data,
        providers=CPU,
        provider_options=[{}],
        disabled_optimizers={"MatMulAddFusion"},
        enable_fallback=0,
        kernels=kernels,
    )
    session.set_providers(CPU)
    assert_right(session)
    with pytest.raises(TypeError, match="model once"):
        opferry.InferenceSession()


def test_new_providers_keep_the_digits_of_float64():
    graph = "(double[1] x) => (double[1] y) <double k={1.00000001}> {a=Mul(x,k) y=Neg(a)}"
    session = opferry.InferenceSession(parse(graph))
    session.set_providers(CPU)
    assert session.run(None, {"x": np.ones(1)})[0] == -1.00000001


def test_the_ort_format(tmp_path):
    path, options = tmp_path / "model.ort", onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    onnxruntime.InferenceSession(linear().SerializeToString(), options)
    assert_right(opferry.InferenceSession(path))
    assert_right(opferry.InferenceSession(path.read_bytes(), onnxruntime.SessionOptions()))
    with pytest.raises(ValueError, match=r"need the \.onnx file"):
        opferry.InferenceSession(path, kernels={("", "Neg"): lambda node, x: -x})


@WITH_AND_WITHOUT_KERNELS
@pytest.mark.parametrize("how", ["values", "files", "shared"])
@pytest.mark.parametrize("form", [str, lambda path: path.read_bytes(), "proto"])
def test_weights_that_come_in_the_options(tmp_path, kernels, how, form):
    path, options = saved_apart(tmp_path), onnxruntime.SessionOptions()
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in (W, B)]
    data = (tmp_path / "weights").read_bytes()
    (tmp_path / "weights").unlink()
    if how == "values":
        options.add_external_initializers(["w", "b"], values)
    elif how == "files":
        options.add_external_initializers_from_files_in_memory(["weights"], [data], [len(data)])
    else:
        onnx.save(linear(), path)
        options.add_initializer("w", values[0])
    model = onnx.load(path, load_external_data=False) if form == "proto" else form(path)
    assert_right(opferry.InferenceSession(model, options, kernels=kernels))


@WITH_AND_WITHOUT_KERNELS
@pytest.mark.parametrize("layout", ["cache", "folder", "up from a link", "model alone"])
def test_paths_through_symbolic_links(tmp_path, kernels, layout):
    (tmp_path / "store").mkdir()
    real, view = saved_apart(tmp_path / "store" / "blobs"), tmp_path / "view"
    path = view / "model.onnx"
    if layout == "cache":  # As Hugging Face's cache has it.
        view.mkdir()
        path.symlink_to(real.rename(real.with_name("1f")))
        (view / "weights").symlink_to(real.with_name("weights").rename(real.with_name("2e")))
    elif layout == "model alone":
        view.mkdir()
        path.symlink_to(real)
        real.with_name("weights").rename(view / "weights")
    else:
        view.symlink_to(real.parent)
        path = path if layout == "folder" else view / ".." / "blobs" / "model.onnx"
    assert_right(onnxruntime.InferenceSession(path))
    assert_right(opferry.InferenceSession(path, kernels=kernels))
