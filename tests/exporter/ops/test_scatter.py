import pytest
import torch
from exporting import assert_exports
from opinfo import assert_opinfo

REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")
OPERATORS = [
    "gather",
    "scatter",
    "scatter_add",
    *(f"scatter_reduce.{reduce}" for reduce in REDUCTIONS),
    "index_add",
    "index_put",
    *(f"index_reduce.{reduce}" for reduce in REDUCTIONS[1:]),
    "put",
]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
@pytest.mark.parametrize("name", OPERATORS)
def test_opinfo(name, dtype):
    assert_opinfo(name, dtype)


def every_reduction(x, index, src):
    return [
        x.scatter_reduce(0, index, src, reduce, include_self=include_self)
        for reduce in REDUCTIONS
        for include_self in (True, False)
        if x.dtype != torch.bool or reduce != "mean"
    ]


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.float16, torch.int64, torch.bool, slow(torch.float64), slow(torch.int32)],
    ids=str,
)
def test_reductions_of_awkward_values(dtype):
    choices = [-2, -1, 0, 1, 1, 2]
    if dtype.is_floating_point:
        choices += [torch.inf, -torch.inf, torch.nan]

    def make_inputs(n, generator):
        def draw(*shape):
            picks = torch.randint(len(choices), shape, generator=generator)
            return torch.tensor(choices)[picks].to(dtype)

        return draw(6, 40), torch.randint(6, (n, 40), generator=generator), draw(n, 40)

    assert_exports(every_reduction, make_inputs, sizes=(0, 1, 2, 14))


def test_int64_keeps_every_bit():
    def make_inputs(n, generator):
        values = 2**56 + torch.randint(-9, 9, (n + 3,), generator=generator)
        return -values[:3], torch.randint(3, (n,), generator=generator), values[3:]

    assert_exports(every_reduction, make_inputs)


def test_an_index_smaller_than_the_source_and_repeated():
    def model(x, index, src):
        return (
            x.scatter(1, index, src),
            x.scatter(1, index, src.shape[1]),
            x.scatter_add(-1, index, src),
            x.scatter_reduce(1, index, src, "mean", include_self=False),
            x.gather(1, index),
        )

    def make_inputs(n, generator):
        x, src = torch.randn(4, 3, generator=generator), torch.randn(6, n + 2, generator=generator)
        return x, torch.randint(3, (2, n), generator=generator), src

    assert_exports(model, make_inputs, sizes=(0, 1, 2, 70))


def test_index_reduce_on_dynamic_sizes():
    def model(x, index, source):
        return [
            x.index_reduce(1, index, source, reduce, include_self=False)
            for reduce in REDUCTIONS[1:]
        ]

    def make_inputs(n, generator):
        x, source = (torch.randn(2, size, 3, generator=generator) for size in (n + 1, n))
        return x, torch.randint(n + 1, (n,), generator=generator), source

    assert_exports(model, make_inputs, sizes=(0, 1, 2, 70))
