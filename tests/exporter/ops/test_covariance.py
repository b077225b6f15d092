import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exporting import assert_exports, assert_matches, export, plain_runner
from opinfo import TOLERANCE, assert_opinfo, assert_samples_export, samples

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:cov")


@slow
@pytest.mark.parametrize("name", ["corrcoef", "equal", "allclose"])
def test_opinfo(name):
    assert_opinfo(name)


@slow
@pytest.mark.parametrize(
    "name, dtype",
    [
        ("cov", torch.float32),
        ("corrcoef", torch.int64),
        ("combinations", torch.float32),
        ("nn.functional.gaussian_nll_loss", torch.float32),
    ],
    ids=str,
)
def test_long_opinfo(name, dtype):
    assert_opinfo(name, dtype)


@slow
def test_opinfo_of_float64_covariance():
    chosen = samples("cov", torch.float64)
    for sample in chosen:
        # The samples' weights are float32, and PyTorch would sum them as such.
        sample.inputs = [x.double() if x.is_floating_point() else x for x in sample.inputs]
    assert_samples_export(chosen, **TOLERANCE[torch.float64])


def test_dynamic_sizes():
    def model(x, counts):
        return (
            torch.cov(x, fweights=counts, aweights=x[0].abs()),
            x.corrcoef(),
            torch.combinations(counts, 3),
            torch.combinations(x[0], with_replacement=True),
            F.gaussian_nll_loss(x, x.flip(0), x[:, 0].abs(), full=True),
        )

    def make_inputs(n, generator):
        x = torch.randn(3, n, generator=generator, dtype=torch.float64)
        return x, torch.randint(1, 4, (n,), generator=generator)

    assert_exports(model, make_inputs, sizes=(2, 3, 40))


def test_covariance_far_from_the_origin():
    x = torch.randn(3, 100_000, generator=torch.Generator().manual_seed(0)) + 1e4
    got = plain_runner(export(torch.cov, [x[:, :4]], [[1]]))(x)
    assert_matches(got, torch.from_numpy(np.cov(x.numpy())).float())


def test_what_pytorch_refuses_gives_nan():
    def model(x, weights):
        return torch.cov(x, aweights=weights), F.gaussian_nll_loss(x, x, weights)

    run = plain_runner(export(model, [torch.arange(3.0), torch.ones(3)]))
    assert all(result.isnan() for result in run(torch.arange(3.0), torch.tensor([2.0, -1, 2])))
