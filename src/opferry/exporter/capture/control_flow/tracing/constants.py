"""Values that do not depend on the data. A branch on one is folded."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opferry.compat import proxies, shapes
from opferry.compat.operators import OpOverload, qualified_name
from opferry.compat.tracing import FakeTensor, untraced
from opferry.exporter.capture.control_flow.tracing.aliasing import owner_of
from opferry.exporter.capture.control_flow.tracing.recording import Recording
from opferry.exporter.program import markers


def _is_repeatable(target: object) -> bool:
    if target is markers.join or not isinstance(target, OpOverload):
        return True
    name = qualified_name(target)
    is_random = torch.Tag.nondeterministic_seeded in target.tags or "empty" in name
    return name.startswith("aten::") and not is_random


def _computed(recording: Recording, node: Node, with_sizes: bool) -> Any:
    """From the weights, and from the example's sizes if those may be used; or else ``None``."""
    inputs = recording.tracer.graph.find_nodes(op="placeholder")
    weights = {each: place for place, each in enumerate(inputs[: len(recording.weights)])}
    values: dict[Node, Any] = {}
    needed, pending = {node}, [node]
    while pending:
        each = pending.pop()
        traced = each.meta.get("val")
        if with_sizes and isinstance(traced, shapes.SYMBOLIC) and recording.is_of_sizes(traced):
            values[each] = shapes.example_value(traced)
            continue
        is_fixed = each in weights and weights[each] not in recording.plan.changing
        is_input = each.op == "placeholder" and not is_fixed
        is_written = recording.written and owner_of(each) in recording.written
        if is_input or is_written or not _is_repeatable(each.target):
            return None
        pending += set(each.all_input_nodes) - needed
        needed.update(each.all_input_nodes)
    with untraced(), torch.no_grad():
        for each in sorted(needed - values.keys()):
            args, kwargs = torch.fx.map_arg((each.args, each.kwargs), values.__getitem__)
            if each in weights:
                recording.folded[each] = weights[each]
                values[each] = recording.weights[weights[each]]
            elif each.op == "get_attr":
                values[each] = proxies.real_tensor(recording.tracer, each)
            elif each.target is markers.join:
                values[each] = args[2] if args[1] else args[3]
            else:
                values[each] = each.target(*args, **kwargs)  # type: ignore[operator]
    return values[node]


def constant_value(recording: Recording, tensor: Tensor) -> Tensor | None:
    node = recording.node_of(tensor)
    if node is None:
        return None if isinstance(tensor, FakeTensor) else tensor
    return _computed(recording, node, with_sizes=False)


def values_on_example(
    recording: Recording, formula: shapes.Formula, with_sizes: bool = True
) -> dict[Any, Any] | None:
    """Of each symbol that a model computes from sizes by way of tensors, as a detector's scale."""
    values = {}
    computed = formula.free_symbols - shapes.example_sizes(recording.env).keys()
    for symbol in sorted(computed, key=str):
        node = proxies.node_of_symbol(recording.tracer, symbol)
        values[symbol] = node and _computed(recording, node, with_sizes)
    return None if None in values.values() else values
