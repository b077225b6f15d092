"""The exports that run on every runtime. ``n`` is the length of each dynamic axis."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import opferry

# The example comes first. Then a long length that block sizes divide, and a prime one.
SHORT, LONG, LONG_ROWS = (20, 7, 33), (20, 1024, 1009), (20, 8192, 4099)


class Case(NamedTuple):
    function: Callable
    make_inputs: Callable
    sizes: tuple = SHORT  # With one size, the export is static.


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def pyramid(x):
    half, quarter = F.avg_pool2d(x, 2), F.avg_pool2d(x, 4)
    half = half + F.interpolate(quarter, size=half.shape[2:])
    return x + F.interpolate(half, size=x.shape[2:])


def normal(*shapes):
    return lambda n: tuple(torch.randn([n if s == "n" else s for s in shape]) for shape in shapes)


def distinct(n, nan=False):
    """The values of a column stay apart in float16, which holds none of them exactly."""
    x = (torch.rand(n, 6).argsort(0) * 6 + torch.rand(6).argsort() - 3.0 * n) / 7.1 + 0.013
    if nan:
        x[n // 2, 1] = x[0, 4] = torch.nan
    return (x,)


def grouped(n):
    return *distinct(n), torch.randint(0, 4, (n,))


def tokens(n):
    return torch.randn(2, n, 8), (torch.arange(n) < torch.tensor([[n], [n // 2]])).long()


def mean_pooling(x, mask):
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def with_assignment(x, index):
    y = x.clone()
    y[index] = x[:1]
    return y


class Excited(nn.Module):
    """A block of MobileNet."""

    def __init__(self):
        super().__init__()
        self.features, self.gate, self.head = (
            nn.Conv2d(3, 8, 3),
            nn.Conv2d(8, 8, 1),
            nn.Linear(8, 4),
        )

    def forward(self, x):
        x = F.hardswish(self.features(x))
        return self.head((x * F.hardsigmoid(self.gate(x.mean((2, 3), True)))).mean((2, 3)))


torch.manual_seed(0)
ROWS, COLUMNS, IMAGE = normal((3, "n")), normal((2, "n", 5)), normal((1, 4, "n", "n"))
CASES = {
    "A block of MobileNet": Case(Excited(), normal((1, 3, "n", "n")), (20, 66, 69)),
    "A transformer layer": Case(nn.TransformerEncoderLayer(8, 2, 16), normal((9, 2, 8)), (9,)),
    "Mean pooling under a mask": Case(mean_pooling, tokens, LONG),
    "mean": Case(lambda x: x.mean(1), COLUMNS, LONG),
    "mean, static and long": Case(lambda x: x.mean(1), COLUMNS, (1009,)),
    "Two means": Case(lambda x: (x.mean(1) + x.abs().mean(1)).softmax(1), COLUMNS, LONG),
    "sum of everything": Case(lambda x: x.abs().sum()[None], ROWS, LONG_ROWS),
    "cumsum": Case(lambda x: (x.abs() / 8).cumsum(1), COLUMNS, LONG),
    "var and std": Case(lambda x: (x.var(1), x.std(2)), COLUMNS, LONG),
    "normalize": Case(lambda x: F.normalize(x, dim=1), COLUMNS, LONG),
    "Norms of order 3 and infinity": Case(lambda x: (x.norm(3, 1), x.norm(torch.inf, 1)), COLUMNS),
    "group_norm": Case(nn.GroupNorm(2, 4), IMAGE, (20, 64, 67)),
    "instance_norm, static and long": Case(nn.InstanceNorm2d(4, affine=True), IMAGE, (72,)),
    "layer_norm, static and long": Case(nn.LayerNorm(8192), ROWS, (8192,)),
    "logsumexp": Case(lambda x: x.logsumexp(1), COLUMNS, LONG),
    "cross_entropy": Case(lambda x, i: F.cross_entropy(x.sin(), i)[None], grouped),
    "argmax": Case(lambda x: x.argmax(0), distinct),
    "max with indices": Case(lambda x: tuple(x.max(0)), distinct),
    "amax and argmax with NaN": Case(
        lambda x: (x.amax(0), x.argmax(0)), lambda n: distinct(n, True)
    ),
    "sigmoid, then topk": Case(lambda x: (x / 20).sigmoid().topk(3, 0)[0], distinct),
    "median": Case(lambda x: x.median(0)[0], distinct),
    "A stable sort": Case(lambda x: tuple(x.sort(dim=0, stable=True)), distinct),
    "any": Case(lambda x: (x > 2).any(0).float(), distinct),
    "adaptive_avg_pool2d": Case(lambda x: F.adaptive_avg_pool2d(x, 3), IMAGE, (20,)),
    "interpolate": Case(lambda x: F.interpolate(x, scale_factor=2.0).flatten(2), IMAGE),
    "A feature pyramid": Case(pyramid, IMAGE),
    "A scale from a size": Case(lambda x: x * x.shape[1] ** -0.5, ROWS),
    "erfc": Case(torch.erfc, ROWS),
    "index_add": Case(lambda x, i: x.new_zeros(4, 6).index_add(0, i, x), grouped),
    "index_add, static": Case(lambda x, i: x.new_zeros(4, 6).index_add(0, i, x), grouped, (20,)),
    "Assignment at indices": Case(with_assignment, grouped, (20,)),
    "scatter_reduce": Case(
        lambda x, i: x[:4].scatter_reduce(0, i[:, None].expand(-1, 6), x, "amax"), grouped, (20,)
    ),
    "scatter_max": Case(lambda x, i: opferry.scatter_max(x, i, 0, dim_size=4), grouped),
    "stft of 400 points": Case(
        lambda x: torch.stft(x, 400, 160, window=torch.hann_window(400), return_complex=True).abs(),
        normal((1, "n")),
        (1600,),
    ),
    "cdist": Case(torch.cdist, normal(("n", 3), (5, 3))),
    "Singular values": Case(torch.linalg.svdvals, normal(("n", 4, 3))),
    "pinv": Case(lambda x: torch.linalg.pinv(x + 4 * torch.eye(4, 3)), normal((4, 3)), (1,)),
    "inv": Case(lambda x: torch.linalg.inv(x + 5 * torch.eye(3)), normal(("n", 3, 3))),
    "lgamma": Case(lambda x: (x.abs() + 0.5).lgamma(), ROWS),
}
