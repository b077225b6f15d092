"""Get past the checks that kornia makes on the values of its inputs.

``if <tensor>: raise`` stops a capture, and a graph cannot raise. kornia leaves most such checks out
by itself while it is exported; the rest are taken to pass. Any other test of a value still fails.
"""

import ast
import functools
import linecache
import sys
from types import FrameType
from typing import Any

from torch import Tensor

from opferry.exporter.registry import capture_patch


def _passing(test: ast.expr, wanted: bool) -> bool | None:
    """The truth of the tensor that makes ``test`` come out as wanted, if it is one call."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _passing(test.operand, not wanted)
    return wanted if isinstance(test, ast.Call) else None


@functools.cache
def _checks(path: str) -> dict[int | None, bool | None]:
    """For each line of a file that is a check, the answer that passes it."""
    answers: dict[int | None, bool | None] = {}
    for node in ast.walk(ast.parse("".join(linecache.getlines(path)))):
        match node:
            case ast.If(test=test, body=[ast.Raise()]):
                answer = _passing(test, False)
            case ast.Call(func=ast.Name(id="KORNIA_CHECK"), args=[test, *_]):
                answer = _passing(test, True)
            case _:
                continue
        answers.update(dict.fromkeys(range(test.lineno, (test.end_lineno or 0) + 1), answer))
    return answers


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


@capture_patch(Tensor.__bool__)
def truth(tensor: Tensor) -> Any:
    frame = sys._getframe()
    while frame.f_back and _package(frame) in ("opferry", "torch"):
        frame = frame.f_back
    if _package(frame) != "kornia":
        return NotImplemented
    answer = _checks(frame.f_code.co_filename).get(frame.f_lineno)
    return NotImplemented if answer is None else answer
