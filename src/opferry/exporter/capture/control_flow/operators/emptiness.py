"""Tests for an empty axis. Tracing takes an input's sizes to be positive, and so never asks."""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import sympy
import torch

from opferry.compat import shapes
from opferry.compat.patching import patched
from opferry.exporter.capture.control_flow.operators.choices import once
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.tracing.plan import EmptyTest
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT, EXPORTED_FOR
from opferry.exporter.capture.control_flow.tracing.values import number_type
from opferry.exporter.diagnostics.origin import is_installed

Relation = Callable[[Any, Any], Any]
_IN_SYMPY: dict[Relation, Any] = {
    operator.eq: sympy.Eq,
    operator.ne: sympy.Ne,
    operator.lt: sympy.Lt,
    operator.le: sympy.Le,
    operator.gt: sympy.Gt,
    operator.ge: sympy.Ge,
}
_EXTREMES = {"max", "min", "amax", "amin"}


def hides_zero(relation: Relation, a: Any, b: Any) -> bool:
    """Whether the answer seems certain, but is another one if an axis is empty."""
    are_integers = number_type(a) is int and number_type(b) is int
    if not are_integers or torch.SymInt not in (type(a), type(b)) or not CURRENT.get(None):
        return False
    gap, env = shapes.expression(a) - shapes.expression(b), CURRENT.get().env
    usual = _IN_SYMPY[relation](gap, 0)
    if usual.free_symbols or gap.has(*shapes.DIVISIONS):
        return False
    sizes = gap.free_symbols & shapes.example_sizes(env).keys()
    at_zero = (_IN_SYMPY[relation](gap.xreplace({size: sympy.S.Zero}), 0) for size in sizes)
    return any(answer is not usual for answer in at_zero)


def at_run_time(relation: Relation, a: Any, b: Any) -> Any:
    """By way of a tensor, of whose value tracing believes nothing."""
    return once(lambda: relation(torch.scalar_tensor(a - b, dtype=torch.int64).item(), 0))


def least(a: Any, b: Any) -> Any:
    """Tracing would take ``min(n, 1)`` for 1."""
    if hides_zero(operator.ge, a, b) or hides_zero(operator.ge, b, a):
        return torch.scalar_tensor(a, dtype=torch.int64).clamp(max=b).item()
    return torch.sym_min(a, b)


def _is_followed(frame: FrameType, *sizes: Any) -> bool:
    """In an installed package it is mostly a short cut, so the check first tries if it matters."""
    recording, site = CURRENT.get(), sources.site_of(frame)
    if site.path.startswith(sources.TORCH):
        return False
    if not is_installed(site.path):
        return True
    test = recording.empty_tests.setdefault(site, EmptyTest(set(), set()))
    test.symbols.update(*(shapes.expression(size).free_symbols for size in sizes))
    test.stack.update(sources.model_codes())
    return site in recording.plan.empty_branches


def _matters(frame: FrameType, *sizes: Any) -> bool:
    """It always does beside a maximum, which an empty tensor does not have."""
    site = sources.site_of(frame)
    if site.path.startswith(sources.TORCH) or sources.purpose_of(site):
        return False
    return not _EXTREMES.isdisjoint(sources.names_in_function(site)) or _is_followed(frame, *sizes)


def compare(relation: Relation, a: Any, b: Any) -> Any:
    """For rewritten code."""
    usual = relation(a, b)
    if not hides_zero(relation, a, b) or not _matters(next(sources.model_frames()), a, b):
        return usual
    recording, site = CURRENT.get(), sources.here()
    answer = at_run_time(relation, a, b)
    if not recording.plan.retreats and not recording.plan.has(site, "assume"):
        recording.plan.size_branches.add(site)
        return answer
    message = f"opferry: {site} {EXPORTED_FOR} no axis is empty"
    recording.require(answer if usual else torch.sym_not(answer), message)
    recording.cautions.append(f"The file raises an error if the axis that {site} tests is empty.")
    return usual


@contextlib.contextmanager
def watching_tests(need: Callable[[list[FrameType]], None]) -> Iterator[None]:
    """Call ``need`` with the model's frames when code that is not rewritten makes such a test."""

    def watching(name: str, relation: Relation) -> Any:
        original = getattr(torch.SymInt, name)

        def method(size: Any, *other: Any) -> Any:
            frame = sys._getframe(1)
            is_asked = sources.is_model(frame.f_code.co_filename)
            sizes = size, *(other or [0])
            if is_asked and hides_zero(relation, *sizes) and _matters(frame, *sizes):
                need(list(sources.model_frames()))
            return original(size, *other)

        return patched(torch.SymInt, name, method)

    def watching_extreme(name: str) -> Any:
        """Unless code is rewritten, export goes on to replace ``max(n, 1)`` with ``n``."""
        original = getattr(torch.SymInt, name)

        def method(size: Any, other: Any) -> Any:
            recording = CURRENT.get(None)
            is_asked = recording and recording.operator in ("", "torch.sym_max", "torch.sym_min")
            if is_asked and hides_zero(operator.ge, size, other):
                frames = list(sources.model_frames())
                if frames and _is_followed(frames[0], size, other):
                    need(frames)
            return original(size, other)

        return patched(torch.SymInt, name, method)

    with contextlib.ExitStack() as stack:
        stack.enter_context(watching_extreme("__sym_max__"))
        stack.enter_context(watching_extreme("__sym_min__"))
        stack.enter_context(watching("__bool__", operator.ne))
        for relation in _IN_SYMPY:
            stack.enter_context(watching(f"__{relation.__name__}__", relation))
        yield
