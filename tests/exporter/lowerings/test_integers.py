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
