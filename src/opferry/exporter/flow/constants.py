"""The values of tensors that depend on weights alone, so that a branch on one is folded."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opferry.compat import proxies
from opferry.compat.operators import OpOverload, qualified_name
from opferry.compat.tracing import FakeTensor, untraced
from opferry.exporter.flow.recording import Recording
from opferry.exporter.flow.writes import owner_of


def _is_repeatable(target: Any) -> bool:
    if not isinstance(target, OpOverload):
        return True
    name = qualified_name(target)
    is_random = torch.Tag.nondeterministic_seeded in target.tags or "empty" in name
    return name.startswith("aten::") and not is_random


def constant_value(recording: Recording, tensor: Tensor) -> Tensor | None:
    tracer = recording.tracer
    node = proxies.node_of(tracer, tensor)
    if node is None:
        return None if isinstance(tensor, FakeTensor) else tensor
    inputs = tracer.graph.find_nodes(op="placeholder")
    weights = {each: place for place, each in enumerate(inputs[: len(recording.weights)])}
    needed, pending = {node}, [node]
    while pending:
        each = pending.pop()
        is_input = each.op == "placeholder" and (
            each not in weights or weights[each] in recording.plan.changing
        )
        is_written = recording.written and owner_of(each) in recording.written
        if is_input or is_written or not _is_repeatable(each.target):
            return None
        pending += set(each.all_input_nodes) - needed
        needed.update(each.all_input_nodes)
    values: dict[Node, Any] = {}
    with untraced(), torch.no_grad():
        for each in sorted(needed):
            if each in weights:
                recording.folded[each] = weights[each]
                values[each] = recording.weights[weights[each]]
            elif each.op == "get_attr":
                values[each] = proxies.real_tensor(tracer, each)
            else:
                args, kwargs = torch.fx.map_arg((each.args, each.kwargs), values.__getitem__)
                values[each] = each.target(*args, **kwargs)  # type: ignore[operator]
    return values[node]
