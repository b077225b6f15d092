"""The linear algebra operators on PyTorch's own samples, and on dynamic sizes."""

import pytest
import torch
from exporting import (
    Function,
    assert_matches,
    export,
    flat_tensors,
    mostly_slow,
    native_runner,
    plain_runner,
)
from opinfo import TOLERANCE, assert_samples_export, samples

import opferry

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated in favor of:UserWarning")
linalg = torch.linalg


def eigh_invariant(results, sample):
    """The signs of the vectors are free."""
    values, vectors = results
    return [values, vectors.mT @ vectors, (vectors * values[..., None, :]) @ vectors.mT]


def svd_invariant(results, sample):
    """The signs of the vectors are free, and so is the basis that completes them."""
    u, s, v = results
    v, k = v if sample.op.name == "svd" else v.mT, s.shape[-1]
    return [s, u.mT @ u, v.mT @ v, (u[..., :k] * s[..., None, :]) @ v[..., :k].mT]


# PyTorch's float32 results carry the condition number of these random samples, and ours do not.
CONDITIONED = {"rtol": 2e-3, "atol": 2e-4}
FACTORS = {"rtol": 1e-4, "atol": 1e-4}  # Entries reach 9, and a product sums several.

# Operator -> what is unique about its results, and its tolerance in float32.
OPERATORS = {
    "cholesky": (None, None),
    "cholesky_inverse": (None, CONDITIONED),
    "cholesky_solve": (None, CONDITIONED),
    "cov": (None, FACTORS),
    "geqrf": (None, None),
    "logdet": (None, None),
    "lu": (None, None),
    "lu_solve": (None, None),
    "lu_unpack": (None, None),
    "matrix_exp": (None, CONDITIONED),
    "norm.nuc": (None, None),
    "ormqr": (None, FACTORS),
    "pinverse": (None, None),
    "qr": (None, None),
    "svd": (svd_invariant, FACTORS),
    "triangular_solve": (None, None),
    "linalg.cholesky": (None, None),
    "linalg.cholesky_ex": (None, None),
    "linalg.cond": (None, None),
    "linalg.det": (None, None),
    "linalg.eigh": (eigh_invariant, FACTORS),
    "linalg.eigvalsh": (None, None),
    "linalg.householder_product": (None, None),
    "linalg.inv": (None, None),
    "linalg.inv_ex": (None, None),
    "linalg.lstsq": (None, None),
    "linalg.lu": (None, None),
    "linalg.lu_factor": (None, None),
    "linalg.lu_factor_ex": (None, None),
    "linalg.lu_solve": (None, None),
    "linalg.matrix_power": (None, None),
    "linalg.matrix_rank": (None, None),
    "linalg.matrix_rank.hermitian": (None, None),
    "linalg.pinv": (None, None),
    "linalg.pinv.hermitian": (None, None),
    "linalg.pinv.singular": (None, None),
    "linalg.qr": (None, None),
    "linalg.slogdet": (None, None),
    "linalg.solve": (None, None),
    "linalg.solve_ex": (None, None),
    "linalg.solve_triangular": (None, None),
    "linalg.svd": (svd_invariant, FACTORS),
    "linalg.svdvals": (None, None),
    "linalg.tensorinv": (None, None),
    "linalg.tensorsolve": (None, None),
}
if torch.__version__ >= "2.14":  # It has only the linalg forms of these.
    del OPERATORS["cholesky"], OPERATORS["qr"]
NORMS = ["linalg.matrix_norm", "linalg.norm", "linalg.vector_norm", "norm", "norm.fro", "norm.inf"]
# Few samples of these could share a model, since their options differ.
UNSHARED = ["cov", "linalg.lstsq", "linalg.matrix_power"]


def size_of(sample):
    return min(x.numel() for x in sample.inputs), sum(x.numel() for x in sample.inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_smallest_and_largest_float64_sample_at_fixed_sizes(name):
    ordered = sorted(samples(name, torch.float64), key=size_of)
    assert_samples_export([ordered[0], ordered[-1]], OPERATORS[name][0], **TOLERANCE[torch.float64])


def signature(sample):
    """What two samples must share for one model with dynamic sizes to serve both."""
    options = repr([... if torch.is_tensor(leaf) else leaf for leaf in sample.leaves])
    kinds = tuple((x.dim(), x.dtype) for x in sample.inputs)
    ranks = tuple(x.dim() for x in flat_tensors(sample(*sample.inputs)))
    is_tall = "lstsq" in sample.op.name and sample.inputs[0].shape[-2] > sample.inputs[0].shape[-1]
    return str(sample.structure), options, kinds, ranks, is_tall


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in OPERATORS if name not in UNSHARED])
def test_every_sample(name):
    """An export for each of some 1,400 samples would take a quarter of an hour, so they share."""
    invariant, tolerance = OPERATORS[name]
    tolerance, runners = tolerance or TOLERANCE[torch.float32], {}
    for sample in sorted(samples(name), key=size_of, reverse=True):
        expected, key = flat_tensors(sample(*sample.inputs)), signature(sample)
        shapes = [x.shape for x in sample.inputs]
        run = next((run for fits, run in runners.get(key, []) if fits(shapes)), None)
        if run is None:
            fits, run = shared_runner(sample)
            runners.setdefault(key, []).append((fits, run))
        got = run(*sample.inputs)
        assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in expected]
        if invariant:
            got, expected = invariant(got, sample), invariant(expected, sample)
        assert_matches(got, expected, **tolerance)


def shared_runner(sample):
    """Which shapes the sample's model takes, and a function that runs it."""
    axes = tuple(dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO) for x in sample.inputs)
    program = opferry.export(
        Function(sample).eval(), tuple(sample.inputs), dynamic_shapes=(axes,), check=False
    )
    declared = [size for value in program.model.graph.inputs for size in value.shape]

    def fits(shapes):
        bound = {}
        pairs = zip(declared, (size for shape in shapes for size in shape), strict=True)
        return all(
            size == (own if isinstance(own, int) else bound.setdefault(own.value, size))
            for own, size in pairs
        )

    return fits, plain_runner(program)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NORMS, *UNSHARED])
def test_every_sample_at_fixed_sizes(name):
    every = samples(name)
    tolerance = FACTORS if name == "cov" else TOLERANCE[torch.float32]
    for start in range(0, len(every), 6):  # The optimiser slows down with many loops in a model.
        assert_samples_export(every[start : start + 6], **tolerance)
    if name in NORMS:
        assert_samples_export(samples(name, torch.float64)[::15], **TOLERANCE[torch.float64])


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def square(batch, m, n):
    return (random(batch, n, n),)


def oblong(batch, m, n):
    return (random(batch, m, n),)


def system(batch, m, n):
    return random(batch, n, n), random(batch, n, m)


def shared_matrix(batch, m, n):
    return random(n, n), random(batch, m, n)


def overdetermined(batch, m, n):
    return random(batch, m + n + 1, n), random(batch, m + n + 1, 2)


def observations(batch, m, n):
    return (random(n + 2, m + 3) + 1e4,)


def positive(batch, m, n):
    a = random(batch, n, n)
    return (a @ a.mT + torch.eye(n),)


def svd_products(a, full):
    u, s, vh = linalg.svd(a, full)
    k = s.shape[-1]
    return u.mT @ u, s, vh @ vh.mT, (u[..., :k] * s[..., None, :]) @ vh[..., :k, :]


def folded(a):
    return a.unflatten(-1, (1, -1))


DYNAMIC = {
    "inv_ex": (linalg.inv_ex, square),
    "solve": (linalg.solve, system),
    "solve from the right": (lambda a, b: linalg.solve_ex(a, b, left=False), shared_matrix),
    "solve for vectors": (lambda a: linalg.solve(a, a.sum(-2)), square),
    "solve_triangular": (lambda a, b: linalg.solve_triangular(a, b, upper=True), system),
    "triangular_solve": (lambda a, b: torch.triangular_solve(b, a, False, True, True), system),
    "lu": (linalg.lu, oblong),
    "lu_unpack": (lambda a: torch.lu_unpack(*torch.lu(a)), oblong),
    "lu_solve": (lambda a, b: linalg.lu_solve(*linalg.lu_factor(a), b, adjoint=True), system),
    "cholesky": (lambda a: torch.cholesky_inverse(linalg.cholesky(a, upper=True), True), positive),
    "cholesky_solve": (lambda a, b: torch.cholesky_solve(b, a), system),
    "qr": (lambda a: (linalg.qr(a), linalg.qr(a, "complete")), oblong),
    "householder_product": (lambda a: linalg.householder_product(*torch.geqrf(a)), square),
    "ormqr": (lambda a, b: torch.ormqr(*a.geqrf(), b), system),
    "det": (lambda a: (a.det(), a.logdet(), a.slogdet()), square),
    "eigh": (lambda a: [x.abs() for x in linalg.eigh(a, "U")], square),
    "full svd": (lambda a: svd_products(a, True), oblong),
    "reduced svd": (lambda a: [x.abs() for x in torch.svd(a)], oblong),
    "svd without vectors": (lambda a: torch.svd(a, compute_uv=False), oblong),
    "pinv": (linalg.pinv, oblong),
    "matrix_rank": (lambda a: [linalg.matrix_rank(a, 0.5), linalg.matrix_rank(a, atol=1)], oblong),
    "cond": (lambda a: [linalg.cond(a, p) for p in (-2, 1, "fro")], square),
    "matrix norms": (lambda a: [linalg.norm(a, p, (2, 1)) for p in (2, -1, "nuc")], oblong),
    "vector norms": (lambda a: [linalg.vector_norm(a, p, -1) for p in (0, 1, 2, 3.5)], oblong),
    "lstsq": (lambda a, b: linalg.lstsq(a, b, driver="gelss"), overdetermined),
    "cov": (lambda a: [a.cov(), a[0].cov(correction=0), a.corrcoef()], observations),
    "matrix_exp": (linalg.matrix_exp, square),
    "matrix_power": (lambda a: [linalg.matrix_power(a, n) for n in (-3, 0, 1, 5)], square),
    "tensorinv": (lambda a, b: linalg.tensorinv(folded(a), 1), shared_matrix),
    "tensorsolve": (lambda a, b: linalg.tensorsolve(folded(a), a.sum(0)), shared_matrix),
}


@pytest.mark.parametrize("native", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", mostly_slow(DYNAMIC, "inv_ex", "solve", "qr", "eigh", "reduced svd")
)
def test_dynamic_sizes(name, native):
    function, make_inputs = DYNAMIC[name]
    torch.manual_seed(0)
    example, other = make_inputs(5, 6, 4), make_inputs(7, 9, 8)
    dynamic = [
        [axis for axis in range(a.dim()) if a.shape[axis] != b.shape[axis]]
        for a, b in zip(example, other, strict=True)
    ]
    case = function, example, dynamic
    run = native_runner(*case) if native else plain_runner(export(*case))
    sizes = [(5, 6, 4), (1, 1, 1), (2, 3, 7), (3, 9, 9), (0, 3, 3), (2, 0, 3), (2, 3, 0)]
    # PyTorch has no smallest sum of nothing, and nothing to fold.
    for size in sizes[:5] if name in ("matrix norms", "tensorinv", "tensorsolve") else sizes:
        inputs = make_inputs(*size)
        assert_matches(run(*inputs), function(*inputs), **TOLERANCE[torch.float64])


@pytest.mark.parametrize("function", [linalg.inv, linalg.eigh, linalg.svd, linalg.matrix_exp])
def test_the_graph_does_not_grow_with_the_matrix(function):
    small, large = (export(function, [torch.eye(n)]).model_proto.ByteSize() for n in (5, 100))
    assert large < 1.02 * small


def test_a_fixed_batch_of_no_matrices():
    def function(a):
        norms = [torch.linalg.matrix_norm(a, order) for order in (1, -torch.inf, 2)]
        return torch.linalg.pinv(a), torch.linalg.matrix_rank(a, hermitian=True), norms

    a = torch.zeros(0, 3, 3)
    assert_matches(plain_runner(export(function, [a]))(a), function(a))
