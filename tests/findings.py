"""Helpers for tests about findings."""

import inspect
import os

import torch
from onnxscript import opset18 as op


def line_of(where, text):
    """``file.py:LINE`` of the first line that holds ``text`` in a function or class."""
    lines, first = inspect.getsourcelines(where)
    offset = next(place for place, line in enumerate(lines) if text in line)
    return f"{os.path.basename(inspect.getsourcefile(where))}:{first + offset}"


def only(report):
    assert len(report.findings) == 1, report
    finding = report.findings[0]
    assert len(str(finding).splitlines()) <= 5
    return finding


def stock_export(model, args, **options):
    return torch.onnx.export(model.eval(), args, verbose=False, **options)


def scaled(op_type, factor):
    """A wrong translation: the right node, times a factor."""

    def translation(x):
        return op.Mul(getattr(op, op_type)(x), op.CastLike(factor, x))

    return translation
