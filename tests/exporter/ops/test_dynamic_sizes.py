"""Calls that freeze a size in PyTorch's own capture."""

import pytest
import torch
from exporting import assert_exports
from torch.nn import functional


def signal(n, generator):
    return (torch.randn(n, 3, n + 4, generator=generator),)


def image(n, generator):
    return (torch.randn(2, 3, n + 2, 2 * n + 5, generator=generator),)


def pools_over_time(x):
    return (
        torch.nn.MaxPool1d(3, 2, 1)(x),
        torch.max_pool1d(x[0], [2], dilation=2, ceil_mode=True),
        functional.max_pool1d(x, x.size(2)),
        functional.avg_pool1d(x, kernel_size=x.size(2) // 2, stride=2),
        functional.adaptive_avg_pool1d(x, x.size(2) // 2),
    )


def pools_over_an_image(x):
    return (
        functional.avg_pool2d(x, x.shape[2:]),
        functional.max_pool2d(x, x.size(2)),
        functional.adaptive_max_pool2d(x, (None, 2)),
    )


def sizes_in_tensors(x):
    return (
        torch.as_tensor(160 * x.shape[2] / 441).ceil().long(),
        x.new_tensor([[x.shape[0], 2]]),
        torch.tensor([x.shape[2] / 3, 1]),
        torch.as_tensor(x.shape),
    )


def indices(x):
    return (
        x.take_along_dim(x[:1].argsort(2)[..., :2], 2),
        torch.take_along_dim(x, x.argmax(0)),
        torch.triu_indices(x.shape[0], x.shape[2], 1),
        torch.tril_indices(x.shape[2], 3),
        (x > -2)._is_all_true(),
    )


def products_and_slopes(x):
    places = torch.arange(x.shape[2]) ** 1.5
    return (
        torch.kron(x, x[0]),
        torch.gradient(x, spacing=0.5, dim=(1, 2)),
        torch.gradient(x, spacing=[places], dim=2, edge_order=2),
    )


def frequencies(x):
    return torch.fft.fftfreq(x.shape[2], 0.1), torch.fft.rfftfreq(x.shape[2]), torch.fft.fftfreq(4)


def affine_grids(x):
    theta = x[:, :2, 0, :3]
    return [functional.affine_grid(theta, x.shape, corners) for corners in (False, True)]


@pytest.mark.parametrize(
    ("function", "make_inputs"),
    [
        *((f, signal) for f in (pools_over_time, sizes_in_tensors, indices)),
        *((f, signal) for f in (products_and_slopes, frequencies)),
        *((f, image) for f in (pools_over_an_image, affine_grids)),
    ],
)
def test_sizes_stay_dynamic(function, make_inputs):
    assert_exports(function, make_inputs, sizes=(1, 2, 12))
