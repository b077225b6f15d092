"""The rules that docs/contributing.rst shows do what it says."""

import math
import runpy
from pathlib import Path

import pytest
import torch
from exporting import Function, assert_exports, assert_matches, export, plain_runner

import opferry
from opferry.exporter import registry


@pytest.fixture
def add_examples():
    """A function that registers the examples, for this test only."""
    registry.load_rules()
    tables = registry.CAPTURE_PATCHES, registry.DECOMPOSITIONS, registry.TRANSLATIONS
    before = [set(table) for table in tables]
    yield lambda: runpy.run_path(str(Path(__file__).with_name("example_rules.py")))
    for table, keys in zip(tables, before, strict=True):
        for key in table.keys() - keys:
            del table[key]


def vector(n, generator):
    x = torch.rand(n, generator=generator, dtype=torch.float64) * 2 - 1
    return (x.index_fill(0, torch.tensor(0), 0),)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (torch.vander(x), torch.vander(x, 3, increasing=True)),
        lambda x: [torch.special.spherical_bessel_j0(y) for y in (x, x + math.inf)],
        lambda x: [torch.special.hermite_polynomial_he(x, n) for n in (0, 1, 6)],
    ],
    ids=["capture patch", "decomposition", "translation"],
)
def test_the_rule_makes_its_call_export(add_examples, function):
    sizes = (({0: torch.export.Dim.DYNAMIC},),)
    assert not opferry.diagnose(Function(function), vector(5, None), dynamic_shapes=sizes).ok
    add_examples()
    assert_exports(function, vector)


def test_the_pass_replaces_squares_alone(add_examples):
    def function(x):
        return x**2, x**3

    (x,) = vector(5, torch.Generator().manual_seed(0))
    program = export(function, [x])
    add_examples()["multiply_squares"](program.model)
    assert sorted(node.op_type for node in program.model.graph) == ["Mul", "Pow"]
    assert_matches(plain_runner(program)(x), function(x))
