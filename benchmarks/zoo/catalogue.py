"""The list of models. Each module of ``architectures`` adds some."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import architectures
import torch


@dataclass
class Case:
    """A network and two calls of it. Every axis on which the calls differ is declared dynamic."""

    net: torch.nn.Module
    example: tuple[torch.Tensor, ...]
    second: tuple[torch.Tensor, ...]
    call: Callable = field(default=lambda net, *inputs: net(*inputs))
    stateful: bool = False

    def dynamic_axes(self):
        """For each input, its axes by name. Axes that have the same two sizes share a name."""
        names = {}
        return tuple(
            {
                axis: names.setdefault(sizes, f"size{len(names)}")
                for axis, sizes in enumerate(zip(first.shape, second.shape, strict=True))
                if sizes[0] != sizes[1]
            }
            for first, second in zip(self.example, self.second, strict=True)
        )

    def module(self):
        return Caller(self.net, self.call).eval()


class Caller(torch.nn.Module):
    """Passes tensors to a network as its own interface wants them."""

    def __init__(self, net, call):
        super().__init__()
        self.net, self.call = net, call

    def forward(self, *inputs):
        return self.call(self.net, *inputs)


class Entry(NamedTuple):
    package: str
    task: str
    quick: bool
    make: Callable[[], Case]

    def build(self):
        torch.manual_seed(0)
        case = self.make()
        # Many networks start with layers at zero, which would hide all that comes before them.
        with torch.no_grad():
            for parameter in case.net.parameters():
                fan_in = parameter[0].numel() if parameter.dim() > 1 else 25
                parameter += torch.randn_like(parameter) * 0.5 / fan_in**0.5
        return case


ENTRIES: dict[str, Entry] = {}


def entry(task, quick=False, package=None):
    """Lists a function that makes a ``Case``. CI runs those that are ``quick``.

    The function's docstring, "Name: What is run.", goes into the site's table of models.
    """

    def add(make):
        source = package or make.__module__.rpartition(".from_")[2]
        assert make.__name__ not in ENTRIES, make.__name__
        ENTRIES[make.__name__] = Entry(source, task, quick, make)
        return make

    return add


def load():
    for module in pkgutil.iter_modules(architectures.__path__, "architectures."):
        importlib.import_module(module.name)
    return ENTRIES


def images(*shapes):
    """One call for each shape, with a single tensor of values between 0 and 1."""
    return [(torch.rand(shape),) for shape in shapes]


def signals(*shapes):
    """One call for each shape, with a single tensor of normally distributed values."""
    return [(torch.randn(shape),) for shape in shapes]
