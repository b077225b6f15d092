import gc
import io
import itertools
import os
import stat
import sys
import tempfile
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from exporting import mostly_slow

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


class Neutral(torch.nn.Module):
    """Each weight starts at a value for which an optimiser would drop its node."""

    def __init__(self):
        super().__init__()
        for name, start in {"gain": 1.0, "offset": 0, "on": True, "low": -1.0}.items():
            self.register_buffer(name, torch.tensor(start))

    def forward(self, x):
        results = x * self.gain, x / self.gain, x.long() + self.offset, (x > 0) & self.on
        return *results, x.clamp(max=2).maximum(self.low), x.relu().clamp(min=self.low)


AS_INPUTS = [{"export_params": False}, {"keep_initializers_as_inputs": True}]


@pytest.mark.parametrize("options", AS_INPUTS, ids=str)
def test_no_weight_that_may_be_fed_is_taken_for_a_constant(options):
    model, stream = Neutral().eval(), io.BytesIO()
    opferry.export(model, X, stream, **options)
    weights = {"gain": 3.0, "offset": 5, "on": False, "low": 0.5}
    model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    feeds = {name: x.numpy() for name, x in {"x": X, **model.state_dict()}.items()}
    got = onnxruntime.InferenceSession(stream.getvalue()).run(None, feeds)
    torch.testing.assert_close(tuple(map(torch.from_numpy, got)), model(X))


@pytest.mark.parametrize("options", AS_INPUTS, ids=str)
def test_weights_that_may_be_fed_are_neither_merged_nor_fused(options):
    norms = (torch.nn.BatchNorm1d(3) for _ in range(2))
    model, stream = torch.nn.Sequential(torch.nn.Conv1d(3, 3, 1), *norms).eval(), io.BytesIO()
    opferry.export(model.requires_grad_(False), X, stream, **options)
    generator = torch.Generator().manual_seed(0)
    weights = {name: x for name, x in model.state_dict().items() if x.is_floating_point()}
    fed = {name: x.uniform_(1, 2, generator=generator).numpy() for name, x in weights.items()}
    if "export_params" in options:
        fed |= {f"{layer}.num_batches_tracked": torch.tensor(0).numpy() for layer in (1, 2)}
    assert_runs(stream.getvalue(), model, **fed)


def test_a_stream_keeps_initializers_as_inputs(model):
    stream = io.BytesIO()
    opferry.export(model, X, stream, keep_initializers_as_inputs=True)
    assert "0.bias" in [
        value.name for value in onnx.load_from_string(stream.getvalue()).graph.input
    ]
    assert_runs(stream.getvalue(), model)


def versions():
    torch.manual_seed(0)
    models = [torch.nn.Linear(32, size).eval() for size in (16, 24, 32)]
    return [(each, opferry.export(each, X, check=False)) for each in models]


def held_by(path, models):
    """Which of the models the path holds, for both of the usual readers."""
    onnx.checker.check_model(onnx.load(path))
    (got,) = onnxruntime.InferenceSession(path).run(None, {"input": X.numpy()})
    (model,) = (each for each in models if each.out_features == got.shape[-1])
    torch.testing.assert_close(torch.from_numpy(got), model(X))
    return model


def saved_until(step, program, path, ending):
    """Save in a child that ends at its n-th access to a file. Return whether it got through."""
    if not (child := os.fork()):
        gc.freeze()  # Freeing a session of the parent would wait for threads that are not here.
        steps = itertools.count()

        def hook(event, arguments):
            is_access = event == "open" or event.startswith(("os.", "shutil."))
            if is_access and next(steps) == step:
                ending()

        sys.addaudithook(hook)
        try:
            program.save(path, external_data=True)
            os._exit(0 if next(steps) <= step else 1)
        finally:
            os._exit(1)
    return not os.waitpid(child, 0)[1]


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("how", mostly_slow(["killed", "interrupted"], "killed"))
def test_a_save_that_dies_at_any_point_leaves_the_old_model_or_the_new(tmp_path, how):
    (old, first), (new, second), (newest, third) = versions()
    path, seen = tmp_path / "model.onnx", set()
    ending = interrupt if how == "interrupted" else lambda: os._exit(9)
    for step in itertools.count():
        first.save(path, external_data=True)
        assert {each.name for each in tmp_path.iterdir()} == {"model.onnx", "model.onnx.data"}
        is_through = saved_until(step, second, path, ending)
        seen.add(present := held_by(path, [old, new]))
        if is_through:
            break
        if (
            present is new and how == "interrupted"
        ):  # A second death, on top of what the first left.
            saved_until(step - 1, third, path, lambda: os._exit(9))
            held_by(path, [new, newest])
    assert seen == {old, new} and b"saving" not in path.read_bytes()


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_a_write_protected_file_is_not_replaced(model, name):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        path = Path(folder, "model.onnx")
        program = opferry.export(model, X, path, check=False)
        for file in path.parent.iterdir():
            file.chmod(0o444 if file.name == name else 0o666)
        before = {file: file.stat().st_ino for file in path.parent.iterdir()}
        is_root = os.geteuid() == 0  # Who may write to any file.
        os.seteuid(65534 if is_root else os.geteuid())
        try:
            with pytest.raises(PermissionError, match=f"{name}'"):
                program.save(path, external_data=True)
        finally:
            os.seteuid(0 if is_root else os.geteuid())
        assert before == {file: file.stat().st_ino for file in path.parent.iterdir()}
