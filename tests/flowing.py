"""Export a function with control flow, and hold it against PyTorch on every path."""

import warnings

import torch
from exporting import Function, assert_matches, plain_runner

import opferry

SIZES, SHIFTS = (5, 1, 2, 3, 8, 12), (0.0, -2.0, 2.0)


def rows(count, shift=0.0, seed=0):
    return torch.randn(count, 3, generator=torch.Generator().manual_seed(seed + count)) + shift


def as_module(model):
    return (model if isinstance(model, torch.nn.Module) else Function(model)).eval()


def dynamic_rows(model):
    return {"dynamic_shapes": (({0: "n"},),) if isinstance(model, Function) else ({0: "n"},)}


def exported(model, **options):
    model = as_module(model)
    return opferry.export(model, (rows(5),), **dynamic_rows(model) | options)


def diagnosed(model, **options):
    model = as_module(model)
    return opferry.diagnose(model, (rows(5),), **dynamic_rows(model) | options)


def node_types(program):
    return [node.op_type for node in program.model.graph.all_nodes()]


def assert_right(model, sizes=SIZES, shifts=SHIFTS, **options):
    """With no warning, and without the check, so that this is the only judge."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        program = exported(model, **{"check": False} | options)
    run = plain_runner(program)
    for size in sizes:
        for shift in shifts:
            x = rows(size, shift)
            with torch.no_grad():
                assert_matches(run(x), model(x.clone()), rtol=1e-4, atol=1e-4)
    return program
