"""Comprehensions, generator expressions and unpacking, of sequences whose length may vary."""

import functools
from collections.abc import Callable, Iterable, Iterator

from opferry.exporter.capture.control_flow.operators import keys
from opferry.exporter.capture.control_flow.operators.choices import evaluate, once, one
from opferry.exporter.capture.control_flow.operators.statements import for_each
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.syntax.converting import provided
from opferry.exporter.capture.control_flow.tracing import branches, lists
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT
from opferry.exporter.capture.control_flow.values import Value, has_run

#: Gives the results for one item: none if a condition leaves it out.
Make = Callable[[Value], list[Value]]


@provided
def unpack(value: Value, count: int | None) -> Value:
    """For ``a, b = value``, which raises unless there are that many. ``a, *b`` has no count."""
    if keys.is_traced_text(one(value)):
        keys.refuse_text()
    if not (steps := lists.steps_of(value)) or count is None:
        return steps or value
    if (known := CURRENT.get().known(steps.count == count)) is None:
        branches.demand(steps.count == count, sources.here())
    return [steps.item(place) for place in range(count if known is not False else 0)]


@provided
def spread(value: Value) -> Value:
    """For ``*value``. A list whose length varies stays one."""
    return value if has_run(value) else unpack(value, None)


@provided
def gather(items: Iterable[Value], make: Make) -> list[Value]:
    """A list comprehension."""
    steps = lists.steps_of(one(items))
    if steps is None or CURRENT.get().plan.has(sources.here(), "unroll"):
        items = unpack(items, None)
        return [x for each in items for x in once(functools.partial(_made, make, each))]
    results: list[Value] = []

    def run(each: Value) -> None:
        results.extend(one(_made(make, each)))

    def loop() -> list[Value]:
        for_each(steps, run, lambda step: step < steps.count, sources.here())
        return results

    return once(loop)


def _made(make: Make, each: Value) -> Value:
    return evaluate(lambda: make(each))


@provided
def generate(items: Iterable[Value], make: Make) -> Iterable[Value]:
    """A generator expression. It stays lazy unless the number of its items varies."""
    if lists.steps_of(one(items)):
        return gather(items, make)

    def results(iterator: Iterator[Value]) -> Iterator[Value]:
        for each in iterator:
            yield from one(_made(make, each))

    return results(iter(items))
