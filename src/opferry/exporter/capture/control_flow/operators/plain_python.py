"""Functions that take functions, written in plain Python. Capture converts these in their place."""

from collections.abc import Callable, Sequence

import torch

from opferry.exporter.capture.control_flow.values import Value

Function = Callable[..., Value]


def _cond(
    pred: Value, true_fn: Function, false_fn: Function, operands: Sequence[Value] = ()
) -> Value:
    return true_fn(*operands) if pred else false_fn(*operands)


def _while_loop(cond_fn: Function, body_fn: Function, carried_inputs: Sequence[Value]) -> Value:
    while cond_fn(*carried_inputs):
        carried_inputs = tuple(body_fn(*carried_inputs))
    return carried_inputs


IN_PLACE_OF: dict[Function, Value] = {torch.cond: _cond, torch.while_loop: _while_loop}
