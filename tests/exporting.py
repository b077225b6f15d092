"""Export a function and hold it against eager PyTorch in plain ONNX Runtime."""

import onnx
import onnxruntime
import pytest
import torch
from torch.utils import _pytree as pytree

import opferry


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(function, inputs, dynamic=None, **options):
    """``dynamic`` lists the dynamic axes of each input. Unchecked, so that tests judge it."""
    if dynamic is not None:
        axes = tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in dynamic)
        options["dynamic_shapes"] = (axes,)
    options.setdefault("check", False)
    return opferry.export(Function(function).eval(), tuple(inputs), **options)


def as_real(tensor):
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def flat_tensors(results):
    leaves = (leaf for leaf in pytree.tree_leaves(results) if leaf is not None)
    return [as_real(torch.as_tensor(leaf).detach()) for leaf in leaves]


def plain_runner(program, threads=1):
    """Runs a program that passes the full checker, with no plugin and no Python kernel."""
    proto = program.model_proto
    onnx.checker.check_model(proto, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    program.initialize_inference_session(lambda model: onnxruntime.InferenceSession(model, options))
    return lambda *inputs: list(program(*(as_real(x.detach()).contiguous() for x in inputs)))


def native_runner(function, inputs, dynamic=None, uses=()):
    """Exports with ``native=True``. ``uses`` names the operators that leave it no loop or sort."""
    program = export(function, inputs, dynamic, native=True)
    onnx.checker.check_model(program.model_proto, full_check=True)
    if uses:
        nodes = list(program.model.graph.all_nodes())
        assert {node.op_type for node in nodes if node.domain == "opferry"} >= set(uses)
        assert not {node.op_type for node in nodes} & {"Loop", "TopK"}
    return lambda *given: list(program(*(x.contiguous() for x in given)))


def assert_matches(got, expected, rtol=None, atol=None):
    torch.testing.assert_close(
        list(got), flat_tensors(expected), rtol=rtol, atol=atol, equal_nan=True
    )


def assert_exports(function, make_inputs, sizes=(9, 1, 2, 70), example=5, threads=1, **tolerance):
    """Export at one size and compare at others. ``make_inputs(n, generator)`` gives a tuple.

    Every axis whose length follows ``n`` is declared dynamic.
    """
    generator = torch.Generator().manual_seed(0)
    inputs, other = make_inputs(example, generator), make_inputs(example + 6, generator)
    dynamic = [
        [axis for axis in range(a.dim()) if a.shape[axis] != b.shape[axis]]
        for a, b in zip(inputs, other, strict=True)
    ]
    program = export(function, inputs, dynamic)
    run = plain_runner(program, threads)
    for size in (example, *sizes):
        inputs = make_inputs(size, generator)
        assert_matches(run(*inputs), function(*inputs), **tolerance)
    return program


def mostly_slow(cases, *quick):
    """Parameters of which ``make test`` runs only those named."""
    assert set(quick) <= set(cases)
    return [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in cases]
