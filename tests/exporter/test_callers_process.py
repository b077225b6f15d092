"""An export leaves the model, its modules and the other threads as they were."""

import logging
import threading

import pytest
import torch
from exporting import Function
from soundness import RIGHT, imported, outcome, ramp
from torch import nn

import opferry

X = ramp(4, 3)


def test_a_memoised_helper_keeps_no_traced_tensor(tmp_path):
    layers = imported(tmp_path, "table = functools.cache(lambda n: torch.linspace(0, 1, n))")
    model = Function(lambda x: x * layers.table(x.shape[1]))
    assert outcome(model, X, ramp(4, 7)) == RIGHT
    assert type(model(X)) is torch.Tensor


def test_a_lazy_layer_exports_and_works_afterwards():
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()).eval()
    assert outcome(model, X, 2 * X) == RIGHT


def test_a_side_that_pytorch_never_took_changes_no_setting(tmp_path):
    settings = imported(tmp_path, "careful = False")

    def model(x):
        if x.max() > 100:
            settings.careful = True
        return x.clamp(0, 1) if settings.careful else x + 1

    assert not opferry.diagnose(Function(model).eval(), (X,)).ok
    assert settings.careful is False


def _patchable():
    owners = (nn.Module, torch.Tensor, torch.SymInt, torch.autograd, torch, Interrupted)
    return [dict(vars(owner)) for owner in owners], logging.root.manager.disable


class Interrupted(nn.Module):
    """Meets Ctrl-C in one of the calls that an export makes, in the middle of a branch."""

    def __init__(self, interrupt):
        super().__init__()
        self.linear, self.interrupt, self.last = nn.Linear(3, 3), interrupt, None

    def __len__(self):
        return 2

    def forward(self, x):
        self.last = y = self.linear(x)
        if y.abs().sum() > 0:
            y = y * len(self)
            self.interrupt.meet()
        return y


class _Interrupt:
    def __init__(self, when):
        self.when = when

    def meet(self):
        if self.when == ("capture" if torch.compiler.is_exporting() else "check"):
            raise KeyboardInterrupt


@pytest.mark.parametrize("when", ["capture", "check"])
def test_an_interrupted_export_leaves_no_trace(tmp_path, when):
    path, model = tmp_path / "model.onnx", Interrupted(_Interrupt(when)).eval()
    opferry.export(nn.ReLU().eval(), (X,), path)
    saved, before = path.read_bytes(), _patchable()
    with pytest.raises(KeyboardInterrupt):
        opferry.export(model, (X,), path)
    assert _patchable() == before and model.last is None
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == saved
    model.interrupt.when = "never"
    assert outcome(model, X, 2 * X) == RIGHT


def test_another_thread_trains_and_logs_during_an_export():
    net, log, records = nn.Linear(3, 1), logging.Logger("service"), []
    log.manager = logging.root.manager
    log.addFilter(records.append)

    def train():
        log.error("A step starts.")
        net.zero_grad()
        net(X).sum().backward()
        return net.weight.grad.tolist(), torch.onnx.is_in_onnx_export()

    stop, results = threading.Event(), []

    def loop():
        while not stop.wait(0.001):
            try:
                results.append(train())
            except BaseException as error:
                results.append(error)

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(12))).eval()
        assert outcome(model, X, ramp(6, 3)) == RIGHT
    finally:
        stop.set()
        thread.join()
    assert results and results == [([X.sum(0).tolist()], False)] * len(results)
    assert len(records) == len(results)


def test_a_made_up_input_on_which_the_model_never_ends_is_given_up():
    def count_until_rows_differ(x):
        steps = x.new_zeros(())
        while (x[1:] == x[:-1]).all(1).any():  # The check makes longer inputs by repeating rows.
            steps = steps + 1
        return x + steps

    with pytest.warns(UserWarning, match="No other size could be compared"):
        opferry.export(
            Function(count_until_rows_differ).eval(), (X,), dynamic_shapes=(({0: "n"},),)
        )
