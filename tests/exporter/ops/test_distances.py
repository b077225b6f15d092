import itertools
import math

import pytest
import scipy.spatial.distance
import torch
from exporting import assert_exports, assert_matches, export, plain_runner
from opinfo import assert_opinfo

slow = pytest.mark.slow
ORDERS = (0, 0.5, 1, 2, 3, math.inf)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", [pytest.param("cdist", marks=slow), "nn.functional.pdist"])
def test_opinfo(name, dtype):
    assert_opinfo(name, dtype)


def test_every_order_on_dynamic_sizes():
    def model(a, b):
        exact = "donot_use_mm_for_euclid_dist"
        return [(torch.cdist(a, b, p, exact), torch.pdist(b[0], p)) for p in ORDERS]

    def make_inputs(n, generator):
        a = torch.randn(2, 1, n, n // 2 + 1, generator=generator).round(decimals=1)
        return a, torch.randn(3, 2 * n, n // 2 + 1, generator=generator).round(decimals=1)

    assert_exports(model, make_inputs, sizes=(0, 1, 2, 70), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype, rtol", [(torch.float32, 2e-7), (torch.float64, 1e-11)], ids=str)
def test_near_points_far_from_the_origin(dtype, rtol):
    torch.manual_seed(0)
    run = plain_runner(export(torch.cdist, torch.randn(2, 5, 40, dtype=dtype), [[0], [0]]))
    for offset, gap in itertools.product((0, 1e2, 1e5), (0, 1e-6, 1e-2)):
        a = torch.randn(200, 40, dtype=dtype) + offset
        b = a + gap * torch.randn_like(a)
        expected = torch.from_numpy(scipy.spatial.distance.cdist(a, b)).to(dtype)
        assert_matches(run(a, b), expected, rtol=rtol, atol=0)


def test_nan_and_infinity_spoil_only_their_own_pairs():
    def model(x):
        return [(torch.cdist(x, x, p), torch.pdist(x, p)) for p in ORDERS]

    x = torch.tensor([[0, 1], [torch.inf, 1], [2, torch.nan], [3, 5], [-torch.inf, 0]])
    assert_matches(plain_runner(export(model, [x]))(x), model(x))


def test_no_table_of_all_differences():
    """It would take 65 GB in float32."""
    x = torch.randn(2000, 4096, generator=torch.Generator().manual_seed(0))
    (got,) = plain_runner(export(lambda x: torch.cdist(x, x), [x[:3]], [[0]]))(x)
    assert_matches([got[:2]], torch.from_numpy(scipy.spatial.distance.cdist(x[:2], x)).float())
