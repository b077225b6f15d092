import numpy as np
import pytest
import torch
from exporting import assert_exports, export, plain_runner
from opinfo import assert_opinfo

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

NAMES = ["var", "std", "var_mean", "std_mean"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", [*NAMES, *(f"{name}.unbiased" for name in NAMES)])
def test_opinfo(name, dtype):
    assert_opinfo(name, dtype)


@pytest.mark.parametrize("name", NAMES)
def test_dynamic_sizes(name):
    function = getattr(torch, name)

    def calls(x):
        return (
            function(x),
            function(x, 0, correction=0),
            function(x, (0, -1), correction=2.5, keepdim=True),
        )

    assert_exports(
        calls, lambda n, g: (torch.randn(n, 3, n + 1, generator=g),), sizes=(0, 1, 2, 70)
    )


@pytest.mark.parametrize("threads", [1, 2])
def test_a_long_series_far_from_zero(threads):
    x = 1e4 + torch.randn(200_000, 4, generator=torch.Generator().manual_seed(0))
    run = plain_runner(export(lambda x: torch.var_mean(x, 0), [x[:5]], [[0]]), threads)
    variance, mean = run(x)
    np.testing.assert_allclose(variance, x.numpy().astype(np.float64).var(0, ddof=1), rtol=1e-6)
    np.testing.assert_allclose(mean, x.numpy().astype(np.float64).mean(0), rtol=1e-6)
