"""A condition that a file enforces outlasts other people's optimisers, and costs little."""

import numpy as np
import onnx
import onnxruntime
import onnxscript.optimizer
import onnxslim
import pytest
import sympy
import torch
from exporting import export, mostly_slow
from onnxruntime.quantization import quant_pre_process
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

from opferry.exporter.passes.conditions import enforce

OPTIMISERS = {
    "none": lambda proto: proto,
    "onnxscript": onnxscript.optimizer.optimize,
    "onnxslim": onnxslim.slim,
}
A, B = sympy.symbols("a b", integer=True)


def runner(proto):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    names = [each.name for each in session.get_inputs()]
    return lambda *xs: session.run(None, dict(zip(names, (x.numpy() for x in xs), strict=True)))


def needing_equal_lengths(function, **options):
    program = export(function, [torch.ones(4, 3), torch.ones(4, 3)], [[0], [0]], **options)
    enforce(program.model, {"equal lengths": sympy.Eq(A, B)}, {A: (0, 0), B: (1, 0)})
    onnx.checker.check_model(program.model_proto, full_check=True)
    return program


MODELS = {
    "one output": lambda x, y: x + y,
    "many outputs": lambda x, y: (x * 2, y.sum(0), x > 0, x[:, 0].long(), y),
    "a constant output": lambda x, y: torch.arange(3.0),
    "an input as output": lambda x, y: x,
    "an empty output": lambda x, y: (x[:0], y.exp()),
    "a scalar output": lambda x, y: (x[0, 0] > 0, y.exp()),
}


@pytest.mark.parametrize("name", mostly_slow(MODELS, "one output", "a constant output"))
def test_a_size_condition_outlasts_optimisers(name):
    function, x, y = MODELS[name], torch.randn(6, 3), torch.randn(6, 3)
    program = needing_equal_lengths(function, output_names=["first"])
    expected = function(x, y) if isinstance(function(x, y), tuple) else [function(x, y)]
    for optimise in OPTIMISERS.values():
        proto = optimise(program.model_proto)
        run = runner(proto)
        assert proto.graph.output[0].name == "first"
        for got, wanted in zip(run(x, y), expected, strict=True):
            torch.testing.assert_close(torch.from_numpy(got), wanted)
        for other in (y[:1], y[:2]):  # The first would broadcast, and the second fail in the Add.
            with pytest.raises(Exception, match="equal lengths|the model needs"):
                run(x, other)


@pytest.mark.parametrize("opset", mostly_slow([9, 12, 17, 23], 12))
def test_a_size_condition_fits_any_opset(opset):
    run = runner(needing_equal_lengths(torch.add, opset_version=opset).model_proto)
    assert run(torch.ones(2, 3), torch.ones(2, 3))[0].shape == (2, 3)
    with pytest.raises(Exception, match="equal lengths"):
        run(torch.ones(2, 3), torch.ones(1, 3))


def test_only_the_smallest_output_is_copied_and_its_shape_stays_known():
    program = needing_equal_lengths(lambda x, y: (x.exp(), y[:, 0].sin(), y.cos()))
    graph = program.model.graph
    assert [value.producer().op_type for value in graph.outputs] == ["Exp", "Gather", "Cos"]
    assert graph.outputs[0].producer().inputs[0] is graph.inputs[0]
    inferred = SymbolicShapeInference.infer_shapes(program.model_proto).graph
    (length,) = inferred.output[1].type.tensor_type.shape.dim
    assert length.dim_param == inferred.input[1].type.tensor_type.shape.dim[0].dim_param


def test_a_condition_on_values_outlasts_optimisers_with_static_shapes():
    def function(x):
        assert x.sum() > 0, "a positive sum"
        return x * 2, torch.ones(2)

    program = export(function, [torch.ones(2, 3)])
    for optimise in OPTIMISERS.values():
        run = runner(optimise(program.model_proto))
        np.testing.assert_array_equal(run(torch.ones(2, 3))[0], 2)
        with pytest.raises(Exception, match="out of data bounds"):
            run(-torch.ones(2, 3))


def test_a_branch_on_an_equal_size_outlasts_onnxslim():
    program = export(lambda x: x + 1 if x.shape[0] == 3 else x - 1, [torch.ones(4)], [[0]])
    run = runner(onnxslim.slim(program.model_proto))
    assert [run(torch.ones(size))[0][0] for size in (2, 3, 4)] == [0, 2, 0]


def test_a_loop_can_be_prepared_for_quantisation(tmp_path, monkeypatch):
    def function(x):
        state = torch.zeros(3)
        for row in x:
            state = (state + row).tanh()
        return state

    monkeypatch.chdir(tmp_path)
    export(function, [torch.ones(5, 3)], [[0]], f="model.onnx")
    quant_pre_process("model.onnx", "prepared.onnx")
    x = torch.randn(7, 3)
    np.testing.assert_allclose(runner(onnx.load("prepared.onnx"))(x)[0], function(x), atol=1e-6)
