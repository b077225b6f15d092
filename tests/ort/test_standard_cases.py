"""ONNX's own test case for each operator, in the evaluator, and in a session in float64."""

import functools
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

import opferry

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:ONNX Runtime has no kernel")]

FLOAT, DOUBLE = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
RANDOM = {"Bernoulli", "Dropout", "RandomUniformLike"}
NEWEST_OPSET, NEWEST_IR = 26, 12  # Of those that ONNX Runtime loads.


@functools.cache
def cases():
    """The cases of one standard node on small dense tensors."""
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        every = collect_testcases(None)
    chosen = []
    for case in every:
        (node, *more), (inputs, outputs) = case.model.graph.node, case.data_sets[0]
        if more or node.domain or node.op_type in RANDOM or not inputs:
            continue
        dense = all(isinstance(x, np.ndarray | np.generic) for x in (*inputs, *outputs))
        if dense and inputs[0].dtype == np.float32 and sum(x.size for x in inputs) < 30_000:
            chosen.append(case)
    return chosen


def in_float64(original):
    """The model with float64 wherever the standard allows it, or None."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    model.ir_version = min(model.ir_version, NEWEST_IR)
    (node,), version = model.graph.node, model.opset_import[0].version
    schema = onnx.defs.get_schema(node.op_type, version)
    wide = {
        name
        for names, formals in ((node.input, schema.inputs), (node.output, schema.outputs))
        for index, name in enumerate(names)
        if "tensor(double)" in formals[min(index, len(formals) - 1)].types
    }
    for info in (*model.graph.input, *model.graph.output):
        if info.name in wide and info.type.tensor_type.elem_type == FLOAT:
            info.type.tensor_type.elem_type = DOUBLE
    try:
        onnx.checker.check_model(model, full_check=True)
    except onnx.shape_inference.InferenceError:
        return None  # An attribute fixes the type, as in Cast.
    return model if version <= NEWEST_OPSET and node.input[0] in wide else None


def failure(runner, model, case):
    inputs, expected = case.data_sets[0]
    feeds = {
        info.name: np.asarray(x, float if info.type.tensor_type.elem_type == DOUBLE else None)
        for info, x in zip(model.graph.input, inputs, strict=True)
    }
    try:
        for got, want in zip(runner(model).run(None, feeds), expected, strict=True):
            np.testing.assert_allclose(np.float64(got), np.float64(want), rtol=1e-3, atol=1e-4)
    except Exception as error:
        return f"{case.name}: {error}"


def assert_none(failures):
    text = "\n".join(filter(None, failures))
    assert not text, text


def test_the_evaluator_gives_the_standards_results():
    # Scan of opset 8 and Scatter, which opset 11 retired, are the documented gaps.
    gaps = ("test_scan_sum", "test_scatter_with_axis", "test_scatter_without_axis")
    chosen = [case for case in cases() if case.name not in gaps]
    assert len(chosen) > 700
    assert_none(failure(opferry.Evaluator, case.model, case) for case in chosen)


def test_a_session_runs_every_operator_in_float64():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    runner = functools.partial(opferry.InferenceSession, sess_options=options)
    pairs = [(model, case) for case in cases() if (model := in_float64(case.model))]
    assert len(pairs) > 700
    assert_none(failure(runner, *pair) for pair in pairs)
