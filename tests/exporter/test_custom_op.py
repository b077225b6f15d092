import numpy as np
import onnxscript
import pytest
import scipy.special
import torch
from exporting import Function, assert_exports
from findings import only
from flowing import assert_right, diagnosed
from onnxscript import opset18 as op

import opferry

X = torch.linspace(-2, 2, 12).reshape(4, 3)


def rows(n, generator):
    return (torch.randn(n, 3, generator=generator),)


@onnxscript.script()
def scripted_sin(x):
    return op.Sin(x)


@pytest.mark.parametrize("translation", [scripted_sin, lambda x: op.Sin(x)])
def test_a_numpy_call_becomes_one_node(translation):
    @opferry.custom_op("test_custom_op::sin", onnx=translation)
    def sine(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(np.sin(x.numpy()))

    assert [node.op_type for node in assert_exports(sine, rows).model.graph] == ["Sin"]
    np.testing.assert_array_equal(sine(X.clone().requires_grad_()).detach(), np.sin(X.numpy()))


def test_arrays_defaults_keywords_and_several_results():
    def shape(x, shift, scale, *, axis):
        return torch.empty_like(x), x.new_empty(x.shape[1 - axis], dtype=torch.int64)

    def translation(x, shift, scale, *, axis):
        x = x if shift is None else op.Add(x, shift)
        return op.Mul(op.Erf(x), scale), op.ArgMax(x, axis=axis, keepdims=0)

    @opferry.custom_op("test_custom_op::erf", shape=shape, onnx=translation)
    def erf(
        x: np.ndarray, shift: np.ndarray | None = None, scale: float = 2.0, *, axis: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Docs stay."""
        assert isinstance(x, np.ndarray)
        x += 0 if shift is None else shift
        return scipy.special.erf(x) * scale, x.argmax(axis)

    assert_exports(lambda x: (erf(x), erf(x, x, scale=0.5, axis=0)), rows)
    given = X.clone()
    assert isinstance(erf(given, given)[0], torch.Tensor) and torch.equal(given, X)
    assert isinstance(erf(X.numpy().copy())[0], np.ndarray)
    assert (erf.__name__, erf.__doc__) == ("erf", "Docs stay.")


def test_results_may_be_views_scalars_or_the_argument_itself():
    @opferry.custom_op("test_custom_op::views")
    def views(x: np.ndarray, y: torch.Tensor) -> tuple[np.ndarray, np.ndarray, torch.Tensor]:
        return x[::-1], x.sum(), y

    flipped, total, same = views(X, X)
    assert torch.equal(flipped, X.flip(0)) and total.shape == () and torch.equal(same, X)


def test_a_size_may_depend_on_the_data():
    def shape(x):
        return x.new_empty(torch.library.get_ctx().new_dynamic_size())

    def translation(x):
        return op.Compress(x, op.Reshape(op.Greater(x, 0.0), [-1]))

    @opferry.custom_op("test_custom_op::positive", shape=shape, onnx=translation)
    def positive(x: np.ndarray) -> np.ndarray:
        return x[x > 0]

    assert_exports(lambda x: positive(x) * 2, rows)
    assert opferry.diagnose(Function(positive), (X,)).ok


def test_gradients_are_those_of_the_function():
    @opferry.custom_op("test_custom_op::power")
    def power(x: torch.Tensor, others: list[torch.Tensor], axes: list[int], k: float = 3.0):
        return (x**k * others[0]).flip(axes)

    x, y = (X.double().requires_grad_() for _ in range(2))
    assert torch.autograd.gradcheck(lambda x, y: power(x, [y], [0]), (x, y))
    assert torch.autograd.gradcheck(lambda x: power(x, [y.detach()], [0, 1], 2.0), (x,))


@pytest.mark.parametrize(
    ("options", "stage", "said"),
    [
        ({"onnx": lambda x: op.Cos(x)}, "mismatch", "values differ"),
        ({}, "translate", "onnx="),
        (
            {"onnx": scripted_sin, "shape": lambda x: x.new_empty(x.shape[::-1])},
            "capture",
            "[3, 4]",
        ),
        ({"onnx": scripted_sin, "shape": lambda x: x.double()}, "capture", "float64"),
        ({"onnx": scripted_sin, "shape": lambda x: x.new_empty(4, 3)}, "capture", "sizes"),
        ({"onnx": scripted_sin, "shape": lambda: None}, "capture", "shape function fails"),
    ],
)
def test_a_wrong_shape_or_translation_is_caught(options, stage, said):
    @opferry.custom_op("test_custom_op::faulty", **options)
    def sine(x: np.ndarray) -> np.ndarray:
        return np.sin(x)

    with pytest.raises(opferry.ExportError) as caught:
        opferry.export(Function(sine), (X,), dynamic_shapes=(({0: "n"},),))
    finding = only(caught.value.report)
    assert (finding.stage, finding.operator) == (stage, "test_custom_op::faulty")
    assert said in str(finding)


def test_bad_definitions_get_a_clear_error():
    with pytest.raises(ValueError, match="mylib::my_op"):
        opferry.custom_op("no_namespace")
    with pytest.raises(TypeError, match="annotate parameter 'x'"):
        opferry.custom_op("test_custom_op::bare")(lambda x: x)


@torch.library.custom_op("test_custom_op::scale", mutates_args=("x",))
def scale_in_place(x: torch.Tensor, by: float = 2.0) -> None:
    x.mul_(by)


@torch.library.custom_op("test_custom_op::tally", mutates_args=("total",))
def tally(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    total.add_(x)
    return x * 3


tally.register_fake(lambda x, total: torch.empty_like(x))


def writes_to_arguments(x):
    total = x + 1
    scale_in_place(total[1:])
    return tally(x, total), total


def test_an_operator_that_writes_to_an_argument_takes_a_translation():
    table = {
        torch.ops.test_custom_op.scale.default: lambda x, by: op.Mul(x, by),
        torch.ops.test_custom_op.tally.default: lambda x, total: (op.Mul(x, 3.0), op.Add(total, x)),
    }
    assert_right(writes_to_arguments, custom_translation_table=table)
    table[torch.ops.test_custom_op.tally.default] = lambda x, total: op.Mul(x, 3.0)
    (finding,) = diagnosed(writes_to_arguments, custom_translation_table=table).findings
    assert "has to return 2 values" in finding.message
