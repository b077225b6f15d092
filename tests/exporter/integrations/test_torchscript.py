import io

import pytest
import torch
from exporting import Function, assert_exports, assert_matches, plain_runner
from findings import only
from torch import Tensor, nn

import opferry

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


def signal(n, generator):
    return (torch.randn(n, 2, n + 4, generator=generator),)


def gated(x: Tensor, gain: float = 2.0) -> Tensor:
    return x.view(x.size(0), -1).sigmoid() * gain / x.shape[-1]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.GELU()])
        self.layers[1].running_mean.normal_()
        self.gain = 3.0

    def forward(self, x: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        parts = []
        for layer in self.layers:
            x = layer(x)
            parts.append(x.mean(1))
        if bias is not None:
            x = x + bias
        return gated(x, self.gain), torch.stack(parts, 1)


def loaded(module):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(module), file)
    file.seek(0)
    return torch.jit.load(file)


def traced(module):
    return torch.jit.trace(module, torch.ones(3, 2, 6))


@pytest.mark.parametrize("convert", [torch.jit.script, traced])
def test_a_function(convert):
    assert_exports(convert(gated), signal, sizes=(1, 8))


@pytest.mark.parametrize("convert", [torch.jit.script, traced, loaded])
def test_a_submodule_keeps_its_sizes_and_the_names_of_its_weights(convert):
    script = convert(Block().eval())
    program = assert_exports(script, signal, sizes=(1, 8))
    assert "function.layers.0.weight" in program.model.graph.initializers


def test_the_model_is_left_as_it_was():
    script = torch.jit.script(Block().eval())
    model = Function(script)
    opferry.export(model, torch.ones(2, 2, 5))
    assert model.function is script and type(script.layers[0].weight) is nn.Parameter


@pytest.mark.parametrize("make", [lambda: loaded(Block().eval()), lambda: torch.jit.script(gated)])
def test_the_whole_model(make):
    model, other = make(), torch.randn(3, 2, 9)
    program = opferry.export(model, torch.randn(2, 2, 5), dynamic_shapes={"x": {0: "n", 2: "t"}})
    assert_matches(plain_runner(program)(other), model(other))


def test_what_cannot_be_followed_is_named_and_its_advice_works():
    class Sorter(nn.Module):
        def forward(self, x):
            order = [1, 0]
            order.sort()
            return x[order]

    finding = only(opferry.diagnose(Function(torch.jit.script(Sorter())), torch.rand(2, 2)))
    assert "aten::sort" in finding.message and "before torch.jit.script" in finding.advice
    assert opferry.diagnose(Function(Sorter()), torch.rand(2, 2)).ok


def test_branches_and_loops_of_a_loaded_module():
    class Accumulator(nn.Module):
        def forward(self, x):
            total = torch.zeros_like(x[0])
            for row in range(x.size(0)):
                total = total * 0.5 + x[row]
            if x.size(0) > 3 and bool(total.sum() > 0):
                return total.cos()
            return total

    assert_exports(loaded(Accumulator()), signal, sizes=(1, 2, 4, 6, 7, 8, 9))
