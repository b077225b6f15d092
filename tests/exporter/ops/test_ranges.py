import pytest
import torch
from exporting import assert_exports

each_float = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def zeros(dtype):
    return lambda n, generator: (torch.zeros(n, dtype=dtype),)


@each_float
def test_fractional_ranges_keep_their_length_and_do_not_drift(dtype):
    def model(x):
        n = x.shape[0]
        bounds = (0.1, -7.9, -4.0), (0, 1000, 0.1), (0, n, 0.3), (n / 4,), (0.5, n), (3, 2 * n + 3)
        return [torch.arange(*each, dtype=dtype) + x[0] for each in bounds]

    assert_exports(model, zeros(dtype), rtol=3e-7, atol=0)


@each_float
def test_a_dynamic_number_of_steps(dtype):
    def model(x):
        n = x.shape[0]
        return (
            torch.linspace(-1, 1, n, dtype=dtype),
            torch.linspace(0.7, 0.1, steps=2 * n, dtype=dtype, device=x.device),
            torch.linspace(0, n - 1, n).long(),
            torch.linspace(x[0] - 0.25, x[0] + 3, n, dtype=dtype),
            torch.logspace(-1, 2, n, dtype=dtype),
            torch.logspace(0, 3, n, base=2, dtype=dtype),
        )

    tolerance = 20 * torch.finfo(dtype).eps
    assert_exports(model, zeros(dtype), rtol=tolerance, atol=tolerance)


@pytest.mark.slow
@each_float
@pytest.mark.parametrize("name", ["hann", "hamming", "blackman", "bartlett", "kaiser"])
def test_windows(name, dtype):
    window = getattr(torch, f"{name}_window")

    def model(x):
        lengths = x.shape[0], 0, 1, 400
        results = [window(n, periodic, dtype=dtype) for n in lengths for periodic in (True, False)]
        if name in ("hamming", "kaiser"):
            settings = {"alpha": 0.6, "beta": 0.4} if name == "hamming" else {"beta": 5.0}
            results.append(window(x.shape[0], periodic=False, dtype=dtype, **settings))
        return *results, window(7).to(dtype).round(decimals=3)

    assert_exports(model, zeros(dtype), rtol=0, atol=2e-6 if dtype == torch.float32 else 1e-12)
