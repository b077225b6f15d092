import pytest
import torch
import torch.nn.functional as F
from exporting import assert_exports, assert_matches, export, plain_runner

LONG = 1 << 19

# Each takes a tensor of (n, 4). With its tolerance against the same function in float64.
SUMS = {
    "mean": (lambda x: x.mean(0), 1e-6),
    "mean of all": (lambda x: x.mean(), 1e-6),
    "mean of rows": (lambda x: x.T.contiguous().mean(-1), 1e-6),
    "sum": (lambda x: x.sum(0, keepdim=True), 1e-6),
    "nanmean": (lambda x: x.nanmean(0), 1e-6),
    "cumsum": (lambda x: x.cumsum(0), 1e-6),
    "norm": (lambda x: x.norm(dim=0), 1e-6),
    "norm 1": (lambda x: x.norm(1, dim=0), 1e-6),
    "norm 3": (lambda x: x.norm(3, dim=0), 1e-5),
    "normalize": (lambda x: F.normalize(x, dim=0), 1e-6),
    "mse_loss": (lambda x: F.mse_loss(x[:, 0], -x[:, 1]), 1e-6),
    "nll_loss": (lambda x: F.nll_loss(x, x.argmax(1)), 1e-6),
    "cross_entropy": (lambda x: F.cross_entropy(x, x.argmax(1)), 1e-6),
    "logsumexp": (lambda x: x.logsumexp(0), 1e-6),
    "trapezoid": (lambda x: torch.trapezoid(x, dim=0), 1e-6),
    "global pooling": (lambda x: F.adaptive_avg_pool2d(x[None, None], 1), 1e-6),
}
NORMS = {
    "layer_norm": lambda x: F.layer_norm(x.T, x.shape[:1]),
    "group_norm": lambda x: F.group_norm(x.T[None], 2),
    "instance_norm": lambda x: F.instance_norm(x.T[None]),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "rms_norm": lambda x: F.rms_norm(x.T, x.shape[:1], eps=1e-6),
}


def readings(n):
    """Nearly constant, so that the rounding errors all lean the same way."""
    return 100.1 + (torch.rand(n, 4, generator=torch.Generator().manual_seed(0)) < 0.1)


def run_long(function, dynamic):
    x = readings(LONG)
    program = export(function, (readings(9),), [[0]]) if dynamic else export(function, (x,))
    (got,) = plain_runner(program)(x)
    assert got.dtype == torch.float32
    return [got.double()], function(x.double())


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", SUMS)
def test_long_sums(name, dynamic):
    function, rtol = SUMS[name]
    assert_matches(*run_long(function, dynamic), rtol=rtol, atol=0)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", NORMS)
def test_long_normalisations(name, dynamic):
    # A float32 mean near 100 is off by up to 4e-6, and the spread of the data is 0.3.
    assert_matches(*run_long(NORMS[name], dynamic), rtol=0, atol=5e-5)


@pytest.mark.parametrize("dynamic", [None, [[0, 2]]], ids=["static", "dynamic"])
@pytest.mark.parametrize("sides", [(4099,), (64, 67), (16, 16, 16)], ids=str)
def test_a_long_group_norm_weighs_its_factors_and_not_the_tensor(sides, dynamic):
    generator = torch.Generator().manual_seed(0)
    weight, bias = torch.randn(2, 6, generator=generator)
    x = torch.randn(3, 6, *sides, generator=generator) + 30
    program = export(lambda x: F.group_norm(x, 2, weight, bias), (x,), dynamic)
    run = plain_runner(program)
    for given in (x, x[:1, :, :5], x[:2, :, 1:]) if dynamic else (x,):
        expected = F.group_norm(given.double(), 2, weight.double(), bias.double())
        assert_matches(run(given), expected.float(), rtol=0, atol=5e-5)
    last = program.model.graph.outputs[0].producer()
    assert last.op_type == "If" if dynamic else last.inputs[1].producer() is not None


@pytest.mark.parametrize(
    ("shape", "weights"),
    [((1, 4, 5000), (4, 1)), ((2, 5, 2000), (5, 1)), ((2, 4, 2500), (2500,)), ((2, 10000), (1,))],
    ids=["samples joined", "channels across groups", "weights by position", "flat"],
)
def test_what_only_looks_like_a_group_norm(shape, weights):
    generator = torch.Generator().manual_seed(0)
    weight, bias = torch.randn(2, *weights, generator=generator)
    x = torch.randn(2, 2, 5000, generator=generator) * torch.arange(1.0, 5).reshape(2, 2, 1)

    def function(x):
        return F.instance_norm(x).reshape(shape) * weight + bias

    assert_matches(plain_runner(export(function, (x,)))(x), function(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_means(dtype):
    def function(x):
        return x.to(dtype).mean(0).float()

    x = readings(LONG)
    assert_matches(plain_runner(export(function, (x,)))(x), function(x), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_mean_of_nothing_is_nan(dtype):
    assert_exports(
        lambda x: (x.mean(0), x.mean(), x.mean(1)),
        lambda n, g: (torch.randn(n, 3, generator=g, dtype=dtype),),
        sizes=(0, 1),
    )


def test_float64_instance_norm_and_group_norm():
    assert_exports(
        lambda x: (F.instance_norm(x, None, None, *x[0, :, 0].T), F.group_norm(x, 1)),
        lambda n, g: (torch.randn(n, 3, 4, 2, generator=g, dtype=torch.float64),),
    )


def test_common_networks_stay_in_float32():
    nn = torch.nn
    image = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1))
    text = nn.TransformerEncoderLayer(1024, 4, 16, batch_first=True)
    for network, shape, axes in ((image, (2, 3, 16, 16), [0]), (text, (2, 7, 1024), [0, 1])):
        graph = export(network, (torch.ones(shape),), [axes]).model.graph
        assert not [n for n in graph if any(v.dtype.name == "DOUBLE" for v in n.outputs if v.dtype)]
