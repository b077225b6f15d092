"""Sizes whose formula is wrong if an input's axis is empty. The file then fails where one is read.

Tracing takes the inputs' sizes for positive: ``x[1:]`` has ``n - 1`` rows, and ``x[:1]`` has one.
"""

import contextlib

import torch
from torch.fx import Node

from opferry.compat import proxies, shapes
from opferry.compat.operators import short_name
from opferry.compat.tracing import FakeTensor, untraced
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.syntax.converting import provided
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT, Recording
from opferry.exporter.capture.control_flow.values import Value, condition_in
from opferry.exporter.program.assumptions import EXPORTED_FOR

#: The calls whose result is a size, or is divided by one.
COUNTING = {"len", "size", "numel", "nelement", "mean", "nanmean", "var", "std"}
_CLAMPING = {"slice", "diff", "diagonal", "diag"}
#: The symbols of some sizes, which are all zero at once.
Zeros = frozenset[shapes.Formula]


def _is_wrong_for(node: Node, sizes: dict[shapes.Formula, int]) -> bool:
    def concrete(value: Value) -> Value:
        if isinstance(value, torch.Tensor):
            return torch.empty([concrete(n) for n in value.shape], device="meta")
        return int(shapes.expression(value).subs(sizes))

    with contextlib.suppress(ArithmeticError, RuntimeError, TypeError), untraced():
        call = torch.fx.map_arg((node.args, node.kwargs), lambda each: concrete(each.meta["val"]))
        result = node.target(*call[0], **call[1])  # type: ignore[operator]
        return list(result.shape) != [concrete(n) for n in node.meta["val"].shape]
    return False  # PyTorch rejects such sizes too.


def _wrong_zeros(node: Node, example: dict[shapes.Formula, int]) -> set[Zeros]:
    if short_name(node.target) not in _CLAMPING:
        return set()
    symbols = shapes.symbols_in([each.meta["val"] for each in node.all_input_nodes])
    symbols &= example.keys()
    for candidates in ({frozenset([each]) for each in symbols}, {frozenset(symbols)}):
        wrong = {z for z in candidates if z and _is_wrong_for(node, example | dict.fromkeys(z, 0))}
        if wrong:
            return wrong
    return set()


def _update(recording: Recording) -> None:
    """Hand the zeros on to each node that has been traced since."""
    found, new = recording.wrong_if_zero, []
    for node in reversed(recording.tracer.graph.nodes):
        if node in found:
            break
        new.append(node)
    for node in reversed(new):
        inherited = set().union(*(found.get(each, ()) for each in node.all_input_nodes))
        own = _wrong_zeros(node, shapes.example_sizes(recording.env))
        found[node] = inherited | own if getattr(node.meta.get("val"), "ndim", 1) else set()


@provided
def measured(value: Value) -> Value:
    """The value, whose sizes the model is about to read."""
    recording = CURRENT.get(None)
    if recording and isinstance(value, FakeTensor) and (node := recording.node_of(value)):
        _update(recording)
        for zeros in sorted(recording.wrong_if_zero[node], key=str):
            if not any((zeros, each) in recording.not_zero for each in recording.region.outwards()):
                recording.not_zero.add((zeros, recording.region))
                sizes = (proxies.number_of_symbol(recording.tracer, each) for each in zeros)
                total = torch.scalar_tensor(sum(sizes), dtype=torch.int64)
                message = f"{sources.here()} {EXPORTED_FOR} no axis that it measures is empty"
                recording.require(condition_in(total > 0), message)
    return value
