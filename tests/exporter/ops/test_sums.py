import pytest
import torch
from exporting import assert_exports
from opinfo import assert_opinfo


def test_an_int64_sum_is_exact_and_wraps_around():
    def model(x):
        return x.sum(), x.sum(0), x.sum(-1, keepdim=True), x[0, 0].sum(0), x[:0].sum(0)

    assert_exports(model, lambda n, g: (torch.randint(-(2**63), 2**63 - 1, (n, 9), generator=g),))


def test_any_of_nothing_is_false():
    def function(x):
        flags = x > 0
        return flags.any(), flags.any(-2), x.any((0, 1), True), flags.byte().any(1), flags.all()

    assert_exports(function, lambda n, g: (torch.randn(n, 3, generator=g),), sizes=(0, 1, 9))


@pytest.mark.slow
def test_opinfo_of_any():
    assert_opinfo("any")
