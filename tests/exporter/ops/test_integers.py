import pytest
import torch
from exporting import assert_exports


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_division_and_shifts_are_exact_on_large_integers(dtype):
    def function(a, b):
        quotients = (torch.div(a, divisor, rounding_mode="trunc") for divisor in (b, -b, 7))
        return *quotients, a >> b, a << b, a >> 3, a << 2

    def make_inputs(n, generator):
        largest = torch.iinfo(dtype).max // 2
        a = torch.randint(-largest, largest, (n,), generator=generator, dtype=dtype)
        return a, torch.randint(1, 20, (n,), generator=generator, dtype=dtype)

    assert_exports(function, make_inputs)


def test_an_int64_sum_is_exact_and_wraps_around():
    def model(x):
        return x.sum(), x.sum(0), x.sum(-1, keepdim=True), x[0, 0].sum(0), x[:0].sum(0)

    assert_exports(model, lambda n, g: (torch.randint(-(2**63), 2**63 - 1, (n, 9), generator=g),))
