import io
import os
import stat

import onnx
import onnxruntime
import pytest
import torch

import opferry

X = torch.randn(2, 3, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def model():
    layers = torch.nn.Linear(32, 32), torch.nn.Unflatten(2, (4, 8))
    return torch.nn.Sequential(*layers).eval().requires_grad_(False)


def assert_runs(source, model, **weights):
    (got,) = onnxruntime.InferenceSession(source).run(None, {"input": X.numpy(), **weights})
    torch.testing.assert_close(torch.from_numpy(got), model(X))


@pytest.mark.parametrize("target", ["store/v1.onnx", "v1.onnx"])
def test_an_export_through_a_link_loads_by_both_paths(tmp_path, model, target):
    (tmp_path / "store").mkdir()
    link = tmp_path / "current.onnx"
    link.symlink_to(target)
    opferry.export(model, X, link)
    assert link.is_symlink()
    for path in (link, tmp_path / target):
        assert_runs(path, model)
        onnx.checker.check_model(onnx.load(path))


def test_a_private_model_stays_private_and_so_do_its_weights(tmp_path, model):
    path = tmp_path / "model.onnx"
    path.touch(0o600)
    opferry.export(model, X, path)
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}
    assert modes == {"model.onnx": 0o600, "model.onnx.data": 0o600}


def test_a_pipe_is_written_to_and_never_replaced(tmp_path, model):
    pipe = tmp_path / "model.onnx.data"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        opferry.export(model, X, pipe)
        assert_runs(reader.read(), model)
    with pytest.raises(FileExistsError, match="no ordinary file"):
        opferry.export(model, X, tmp_path / "model.onnx")
    assert pipe.is_fifo() and list(tmp_path.iterdir()) == [pipe]


def test_without_params_a_stream_and_a_file_take_the_weights_as_inputs(tmp_path, model):
    stream, path = io.BytesIO(), tmp_path / "model.onnx"
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    for f in (stream, path):
        program = opferry.export(model, X, f, export_params=False)
    for saved in (stream.getvalue(), path.read_bytes()):
        assert not onnx.load_from_string(saved).graph.initializer
        assert_runs(saved, model, **weights)
    torch.testing.assert_close(program(X)[0], model(X))


def test_a_stream_keeps_initializers_as_inputs(model):
    stream = io.BytesIO()
    opferry.export(model, X, stream, keep_initializers_as_inputs=True)
    assert "0.bias" in [
        value.name for value in onnx.load_from_string(stream.getvalue()).graph.input
    ]
    assert_runs(stream.getvalue(), model)
