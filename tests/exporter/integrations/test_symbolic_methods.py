import numpy as np
import pytest
import torch
from exporting import Function, assert_exports, plain_runner
from torch.onnx import symbolic_helper

import opferry

ROWS = {"dynamic_shapes": (({0: "rows"},),)}


def rows(n, generator):
    return (torch.randn(n, 3, generator=generator),)


def op_types(program):
    return [node.op_type for node in program.model.graph]


def function_with(forward, symbolic):
    methods = {"forward": staticmethod(forward), "symbolic": staticmethod(symbolic)}
    return type("Legacy", (torch.autograd.Function,), methods).apply


def in_numpy(function):
    return lambda ctx, x, *rest: torch.from_numpy(function(x.detach().numpy(), *rest))


def test_the_nodes_are_the_symbolic_ones_though_forward_calls_numpy():
    leaky = function_with(
        in_numpy(lambda x, slope: np.where(x > 0, x, x * np.float32(slope))),
        lambda g, x, slope: g.op("LeakyRelu", x, alpha_f=slope),
    )
    program = assert_exports(lambda x: leaky(leaky(x, 0.5), 0.25), rows)
    assert op_types(program) == ["LeakyRelu", "LeakyRelu"]


def test_several_results_of_a_length_that_depends_on_the_data():
    def symbolic(g, x):
        values, _, _, counts = g.op("Unique", x, outputs=4)
        return values, counts

    unique = function_with(
        lambda ctx, x: tuple(map(torch.from_numpy, np.unique(x.numpy(), return_counts=True))),
        symbolic,
    )
    assert_exports(lambda x: [each * 2 for each in unique(x.round())], rows)


def test_an_older_opset_a_constant_of_another_type_and_a_dynamic_size():
    def symbolic(g, x, count):
        doubled = g.op("Mul", g.op("Unsqueeze", x, axes_i=[1]), torch.tensor(2))
        return g.op("Add", doubled, g.op("Cast", count, to_i=1))

    function = function_with(lambda ctx, x, count: x[:, None] * 2 + count, symbolic)
    assert_exports(lambda x: function(x, x.shape[0]), rows)


def test_a_function_with_setup_context_and_a_weight():
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda x, weight: x * weight)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        symbolic = staticmethod(lambda g, x, weight: g.op("Mul", weight, x))

    linear = torch.nn.Linear(3, 3)
    linear.forward = lambda input: Scale.apply(input, linear.bias)
    x = torch.randn(2, 3)
    torch.testing.assert_close(opferry.export(linear, x)(x)[0], x * linear.bias)


def test_a_symbolic_that_disagrees_with_forward_is_a_finding():
    wrong = function_with(lambda ctx, x: x.relu(), lambda g, x: g.op("Abs", x))
    (finding,) = opferry.diagnose(Function(lambda x: wrong(x + 1)), -torch.ones(2, 3) * 2).findings
    assert finding.stage == "mismatch" and finding.source.startswith("test_symbolic_methods.py")


@pytest.mark.parametrize("forward", [lambda ctx, x: x.cumsum(0), in_numpy(lambda x: x.cumsum(0))])
def test_a_node_of_another_runtime_is_written_with_a_warning(forward):
    plugin = function_with(forward, lambda g, x: g.op("mine::Running", x, mode_s="sum"))
    with pytest.warns(UserWarning, match="no kernel for mine::Running"):
        program = opferry.export(Function(lambda x: plugin(x).sin()), torch.ones(4, 3), **ROWS)
    node = program.model.graph[0]
    assert (node.domain, node.op_type, node.attributes["mode"].value) == ("mine", "Running", "sum")
    assert program.model.opset_imports["mine"] == 1 and op_types(program)[-1] == "Sin"


def test_a_symbolic_that_fails_leaves_forward_with_a_warning():
    broken = function_with(lambda ctx, x: x.relu(), lambda g, x: 1 / 0)
    with pytest.warns(UserWarning, match="symbolic method of Legacy fails.*ZeroDivisionError"):
        assert_exports(broken, rows)


@torch.library.custom_op("test_symbolic::leaky", mutates_args=())
def leaky(x: torch.Tensor, slope: float, bias: torch.Tensor | None = None) -> torch.Tensor:
    return torch.where(x > 0, x, slope * x)


leaky.register_fake(lambda x, slope, bias=None: torch.empty_like(x))


def test_a_registered_symbolic():
    @symbolic_helper.parse_args("v", "f", "v")
    def symbolic(g, x, slope, bias):
        assert symbolic_helper._is_none(bias)
        return g.op("LeakyRelu", x, alpha_f=slope)

    x = torch.tensor([[-8.0, 0, 3]])
    torch.onnx.register_custom_op_symbolic("test_symbolic::leaky", symbolic, 11)
    try:
        program = opferry.export(Function(lambda x: leaky(x, 0.125)), x)
    finally:
        torch.onnx.unregister_custom_op_symbolic("test_symbolic::leaky", 11)
    assert plain_runner(program)(x)[0].tolist() == [[-1, 0, 3]]
