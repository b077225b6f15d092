"""Operators with subgraphs or optional values, which ``onnx.reference`` runs only in part.

Each takes its attributes, in which a graph is a ``Body``, and then its inputs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opferry.evaluator.kernels import Attributes, Expected


class Body(NamedTuple):
    """A subgraph, closed over the values around it."""

    run: Callable[[Sequence[Any]], list[Any]]
    arity: int
    outputs: Sequence[Expected]


def _if(attributes: Attributes, condition: np.ndarray) -> list[Any]:
    return attributes["then_branch" if condition.item() else "else_branch"].run([])


def _loop(attributes: Attributes, trips: Any = None, condition: Any = None, *state: Any) -> list:
    body, carried = attributes["body"], len(state)
    going = np.array(True) if condition is None else condition
    rows: list[list[Any]] = []
    # As in ONNX Runtime, the body's condition ends a loop that was given none.
    while going.item() and (trips is None or len(rows) < trips.item()):
        going, *results = body.run([np.array(len(rows), np.int64), going, *state])
        state = tuple(results[:carried])
        rows.append(results[carried:])
    scanned = body.outputs[1 + carried :]
    return [*state, *(_stack([row[k] for row in rows], e) for k, e in enumerate(scanned))]


def _scan(attributes: Attributes, *inputs: Any) -> list[Any]:
    body, count = attributes["body"], attributes["num_scan_inputs"]
    if len(inputs) != body.arity:
        raise NotImplementedError("Scan of opset 8, with a batch axis, is not supported")
    carried = len(inputs) - count

    def setting(name: str, k: int) -> int:
        return attributes[name][k] if name in attributes else 0

    def directed(items: Any, side: str, k: int) -> Any:
        return items[::-1] if setting(f"scan_{side}_directions", k) else items

    state, rows = inputs[:carried], []
    sequences = [
        directed(np.moveaxis(x, setting("scan_input_axes", k), 0), "input", k)
        for k, x in enumerate(inputs[carried:])
    ]
    if len({len(x) for x in sequences}) != 1:
        raise ValueError(f"the scanned inputs differ in length: {[len(x) for x in sequences]}")
    for step in range(len(sequences[0])):
        results = body.run([*state, *(x[step, ...] for x in sequences)])
        state = tuple(results[:carried])
        rows.append(results[carried:])
    outputs = list(state)
    for k, expected in enumerate(body.outputs[carried:]):
        stacked = _stack(directed([row[k] for row in rows], "output", k), expected)
        outputs.append(np.moveaxis(stacked, 0, setting("scan_output_axes", k)))
    return outputs


def _stack(items: Sequence[np.ndarray], expected: Expected) -> np.ndarray:
    if items:
        return np.stack(items)
    if expected.dtype is None:
        raise TypeError("there was no iteration, and the body declares no type for a scan output")
    return np.empty((0, *(size or 0 for size in expected.shape or ())), expected.dtype)


def _sequence_map(attributes: Attributes, *inputs: Any) -> list[Any]:
    body = attributes["body"]
    rows = [
        body.run([x[i] if isinstance(x, list) else x for x in inputs])
        for i in range(len(inputs[0]))
    ]
    return [[row[k] for row in rows] for k in range(len(body.outputs))]


OPERATORS: dict[str, Callable[..., list[Any]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
    "Optional": lambda attributes, value=None: [value],
}
