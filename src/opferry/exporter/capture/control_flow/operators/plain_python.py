"""Functions that take functions or iterators, in plain Python. Capture converts these instead."""

import functools
import itertools
import operator
from collections.abc import Sequence

import torch

from opferry.exporter.capture.control_flow.values import Cursor, Function, Steps, Value


def _cond(pred: Value, true_fn: Function, false_fn: Function, operands: Value = ()) -> Value:
    return true_fn(*operands) if pred else false_fn(*operands)


def _while_loop(cond_fn: Function, body_fn: Function, carried_inputs: Sequence[Value]) -> Value:
    while cond_fn(*carried_inputs):
        carried_inputs = tuple(body_fn(*carried_inputs))
    return carried_inputs


def _next(cursor: Cursor, *default: Value) -> Value:
    place = cursor.state["place"]
    if default and place >= len(cursor.items):
        return default[0]
    if place >= len(cursor.items):
        raise StopIteration
    cursor.state["place"] = place + 1
    return cursor.items[place]


def _reduce(function: Function, items: Value, *initial: Value) -> Value:
    result, rest = (initial[0], items) if initial else (items[0], items[1:])
    for item in rest:
        result = function(result, item)
    return result


def _accumulate(items: Value, func: Function = operator.add, initial: Value = None) -> Value:
    results = [] if initial is None else [initial]
    for item in items:
        results.append(func(results[-1], item) if results else item)
    return results


def _groupby(items: Value, key: Function | None = None) -> Steps:
    items = list(items)
    keys = [key(item) for item in items] if key else items
    starts = [place for place in range(len(keys)) if place == 0 or keys[place] != keys[place - 1]]
    ends = [*starts[1:], len(keys)]
    return Steps(len(starts), lambda k: (keys[starts[k]], items[starts[k] : ends[k]]))


IN_PLACE_OF: dict[Function, Value] = {torch.cond: _cond, torch.while_loop: _while_loop}
#: For a call that is given a ``Cursor``, or a sequence whose length varies.
ON_SEQUENCES: dict[int, Value] = {
    id(next): _next,
    id(map): lambda function, *all_items: [function(*x) for x in zip(*all_items, strict=False)],
    id(filter): lambda test, items: [item for item in items if (test or bool)(item)],
    id(functools.reduce): _reduce,
    id(itertools.accumulate): _accumulate,
    id(itertools.chain): lambda *all_items: [item for items in all_items for item in items],
    id(itertools.groupby): _groupby,
    id(itertools.islice): lambda items, *bounds: list(items)[slice(*bounds)],
    id(itertools.pairwise): lambda items: zip(list(items), list(items)[1:], strict=False),
}
