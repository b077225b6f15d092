"""Models that differentiate in ``forward``, against eager PyTorch at other sizes."""

import pytest
import torch
from exporting import Function, assert_matches, mostly_slow, plain_runner
from findings import line_of, only
from torch import func, nn
from torch.autograd import functional
from torch.nn import functional as layers

import opferry


class WithNet(nn.Module):
    def __init__(self, step, net=None):
        super().__init__()
        torch.manual_seed(0)
        self.step = step
        self.net = net or nn.Sequential(
            nn.Linear(3, 8), nn.LayerNorm(8), nn.SiLU(), nn.Linear(8, 2)
        )

    def forward(self, x):
        return self.step(self.net, x)


def assert_right(model, shape=lambda n: (n, 3), requires_grad=False, sizes=(9, 2)):
    def inputs(n):
        generator = torch.Generator().manual_seed(n)
        return torch.randn(shape(n), generator=generator, requires_grad=requires_grad)

    axes = {axis: f"n{axis}" for axis, n in enumerate(shape(5)) if n != shape(6)[axis]}
    program = opferry.export(model.eval(), (inputs(5),), dynamic_shapes=(axes,))
    assert all(parameter.grad is None for parameter in model.parameters())
    run = plain_runner(program)
    for n in sizes:
        assert_matches(run(inputs(n)), model(inputs(n)), rtol=1e-4, atol=1e-5)


def gradient(y, x, create_graph=False):
    return torch.autograd.grad(y.sum(), x, create_graph=create_graph)[0]


def residual(net, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_(True)
        u = net(x)
        slope = gradient(u, x, create_graph=True)
        return u, slope[:, 1] + u[:, 0] * slope[:, 0] - 0.01 * gradient(slope[:, 0], x)[:, 0]


def forces(net, x):
    x.requires_grad_()
    neighbour = torch.arange(x.shape[0]).roll(1)
    bonds = x[neighbour] - x
    net(bonds / bonds.norm(dim=1, keepdim=True)).square().sum().backward()
    return -x.grad


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(context, grad):
        return grad * context.saved_tensors[0].cos()


def own_backward(net, x):
    x = x.detach().requires_grad_()
    return gradient(net(StraightThrough.apply(x)), x)


WAYS = {
    "second order": residual,
    "backward": forces,
    "own backward": own_backward,
    "func.grad": lambda net, x: func.grad(lambda x: net(x).square().sum())(x),
    "vmap of jacrev": lambda net, x: torch.vmap(func.jacrev(net))(x),
    "vmap of jacfwd": lambda net, x: torch.vmap(func.jacfwd(net[0]))(x.sin()),
    "vmap of hessian": lambda net, x: torch.vmap(func.hessian(lambda x: net[0](x).tanh().sum()))(x),
    "jacrev": lambda net, x: func.jacrev(lambda x: net[0](x).sin())(x),
    "functional.jacobian": lambda net, x: functional.jacobian(lambda x: net[0](x).sin(), x),
    "functional.hessian": lambda net, x: functional.hessian(lambda x: net[0](x).sin().sum(), x),
    "functional.jvp": lambda net, x: functional.jvp(lambda x: net[0](x).sin(), x, x.cos()),
    "weights": lambda net, x: torch.autograd.grad(net(x).square().mean(), list(net.parameters())),
}


@pytest.mark.parametrize(
    "name",
    mostly_slow(WAYS, "second order", "backward", "own backward", "func.grad", "vmap of jacrev"),
)
def test_each_way_to_differentiate(name):
    net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
    assert_right(WithNet(WAYS[name], net if name == "second order" else None))


def test_an_input_that_requires_a_gradient_and_an_export_under_no_grad():
    model = WithNet(lambda net, x: gradient(net[0](x).tanh(), x))
    assert_right(model, requires_grad=True)
    x = torch.ones(2, 3, requires_grad=True)
    with torch.no_grad():
        assert opferry.verify(model, opferry.export(model, (x,), check=False)).ok


def saliency(net, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(net(x).sin().sum(), [x, *net.parameters()])


class Attention(nn.Module):
    def forward(self, x):
        return layers.scaled_dot_product_attention(x, x.cos(), x.sin())


LAYERS = {
    "convolutions": lambda: [
        nn.Conv2d(2, 4, 3, stride=2, padding=1, groups=2),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1, dilation=2),
    ],
    "pools": lambda: [
        nn.MaxPool2d(3, 2, 1),
        nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d(2),
    ],
    "resizing": lambda: [
        nn.ReflectionPad2d((1, 2, 1, 0)),
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
    ],
    "attention": lambda: [nn.GroupNorm(1, 2), nn.GELU(), Attention(), nn.Softplus()],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_the_backward_pass_of_layers(name):
    model = WithNet(saliency, nn.Sequential(*LAYERS[name]()))
    assert_right(model, lambda n: (2, 2, n + 4, 6), sizes=(8,))


def through_zeta(x):
    x = x.detach().requires_grad_()
    y = torch.special.zeta(x + 2, 1.0)
    return gradient(y.sin(), x)


torch.library.define("gradient_test::twice", "(Tensor x) -> Tensor")
torch.library.impl("gradient_test::twice", "default", lambda x: x.detach() * 2)
torch.library.register_fake("gradient_test::twice", torch.empty_like)


def through_an_extension(x):
    x = x.detach().requires_grad_()
    y = torch.ops.gradient_test.twice(x)
    return gradient(y * x, x)


@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")
@pytest.mark.parametrize("function", [through_zeta, through_an_extension])
def test_an_operator_without_a_derivative_is_found_at_its_line(function):
    finding = only(opferry.diagnose(Function(function), (torch.rand(3),)))
    assert finding.source == line_of(function, "y = ") and "no derivative" in finding.message


def test_a_backward_operator_without_a_translation_is_found_at_the_forward_line():
    def folded(x):
        x = x.detach().requires_grad_()
        y = layers.grid_sample(x[None, None], x[None, :, None, :2], align_corners=True)
        return gradient(y, x)

    report = opferry.diagnose(Function(folded), (torch.rand(2, 3),))
    assert only(report).source == line_of(folded, "y = ")


@pytest.mark.parametrize("p", mostly_slow([2, 1, 3, float("inf")], 2))
def test_forces_from_pairwise_distances(p):
    def pair_forces(net, x):
        x = x.detach().requires_grad_()
        return gradient(torch.cdist(x, x, p).sin().sum() + layers.pdist(x, p).cos().sum(), x)

    assert_right(WithNet(pair_forces))
