"""A session that waits for the garbage collector hangs a forked worker that collects it."""

import contextlib
import gc

import onnxruntime
import pytest
import torch
from exporting import Function
from onnxscript import opset18 as op

import opferry

X = torch.rand(2, 3, generator=torch.Generator().manual_seed(0)) / 9


def sessions():
    return sum(issubclass(type(each), onnxruntime.InferenceSession) for each in gc.get_objects())


@pytest.fixture(autouse=True)
def no_collection():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


class Indexed(torch.nn.Module):
    def forward(self, x):
        assert x.shape[0] < 5
        return x[x.long().abs().clamp(max=1)].sum(0) if x.sum() > 0 else x[x.long()].sum(0)


def test_an_export_whose_probes_fail_to_run_leaves_no_session():
    before = sessions()
    opferry.export(Indexed().eval(), X, dynamic_shapes=({0: "batch"},))
    assert sessions() == before


@pytest.mark.parametrize("wrong", [lambda x: op.Cos(x), lambda x: op.Gather(x, op.Size(x))])
def test_a_failed_check_leaves_no_session(wrong):
    before, table = sessions(), {torch.ops.aten.sin.default: wrong}
    with contextlib.suppress(opferry.ExportError):
        opferry.export(Function(torch.sin), X, custom_translation_table=table)
        pytest.fail("The wrong translation passed the check.")
    assert sessions() == before


def test_a_report_holds_no_session():
    program, before = opferry.export(Function(torch.sin), X), sessions()
    report = opferry.verify(Function(torch.cos), program, (X,))
    assert not report.ok and sessions() == before
