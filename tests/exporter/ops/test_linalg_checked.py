"""Linear algebra and ties under the default check, and operators that raise in PyTorch."""

import pytest
import torch
from exporting import Function, assert_matches, export, plain_runner
from findings import only
from onnxscript import opset18 as op

import opferry

linalg = torch.linalg


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def positive(n):
    return normal(n, n) @ normal(n, n).T + torch.eye(n)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n", [4, 7])
def test_a_dynamic_matrix_size_raises_no_alarm(n):
    """The check tries a larger size by repeating rows, which makes the matrix singular."""

    def function(a):
        return linalg.cholesky_ex(a), linalg.inv_ex(a), a.slogdet()

    export(function, [positive(n)], [[0, 1]], check=True)


def test_a_singular_neighbour_does_not_excuse_a_wrong_inverse():
    table = {torch.ops.aten.linalg_inv.default: lambda a: op.Identity(a)}
    batch = torch.stack([normal(4, 2) @ normal(2, 4), positive(4) * torch.logspace(0, 12, 4)])
    report = opferry.diagnose(Function(linalg.inv), (batch,), custom_translation_table=table)
    assert only(report).operator == "torch.linalg.inv"


@pytest.mark.filterwarnings("error")
def test_ties_raise_no_alarm():
    def function(x):
        return x.median(1), x.kthvalue(7), x.mode(), x.nanmedian(0), x.argsort(), x.cummax(1)

    export(function, [normal(6, 41).round()], [[0, 1]], check=True)


def test_the_check_can_replay_geqrf():
    assert opferry.diagnose(Function(torch.geqrf), (normal(6, 2) @ normal(2, 6),)).ok


def test_a_singular_matrix_has_lu_factors():
    a = torch.tensor([[1.0, 2, 3], [2, 4, 6], [1, 1, 1]])
    run = plain_runner(export(lambda a: torch.lu_unpack(*linalg.lu_factor(a)), [positive(3)]))
    p, lower, upper = run(a)
    assert_matches([p @ lower @ upper], a)


@pytest.mark.filterwarnings("ignore:.*LeafSpec")
def test_error_checks_in_a_program_that_was_decomposed_before():
    def function(a):
        return linalg.inv(a), linalg.cholesky(a)

    captured = torch.export.export(Function(function), (positive(3),)).run_decompositions()
    program = opferry.export(captured, (positive(3),))
    assert_matches(plain_runner(program)(positive(3)), function(positive(3)))


def test_a_complex_matrix_is_named_and_its_fallback_still_raises():
    a = positive(3) + 0j
    assert only(opferry.diagnose(Function(linalg.lu_factor), (a,))).operator.endswith("lu_factor")
    with pytest.warns(UserWarning, match="fall back"):
        program = export(linalg.lu_factor, [a], fallback=True, check=True)
    with pytest.raises(Exception, match="zero"):
        program(0 * a)


def test_lstsq_on_a_stretched_example_whose_repeated_columns_lose_its_rank():
    def model(a, b):
        return torch.linalg.lstsq(a, b).solution

    generator = torch.Generator().manual_seed(0)
    shapes = (6, 3), (6, 1), (12, 5), (12, 1)
    tensors = [torch.randn(shape, generator=generator) for shape in shapes]
    program = export(model, tensors[:2], [[0, 1], [0]], check=True)
    assert_matches(program(*tensors[2:]), model(*tensors[2:]), rtol=1e-4, atol=1e-5)
