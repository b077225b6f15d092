"""Random numbers that a graph cannot draw: Python's and NumPy's, and PyTorch's after a seed."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from opferry.compat import shapes
from opferry.compat.operators import draws_at_random
from opferry.exporter.capture.control_flow.plan import Refusal
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT, Recording
from opferry.exporter.capture.control_flow.values import DTYPES, Lost, Value
from opferry.exporter.diagnostics import advice
from opferry.exporter.diagnostics.origin import Site
from opferry.exporter.registry import Function
from opferry.exporter.state.snapshot import Snapshot

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_MAKERS = (random.Random, np.random.RandomState, np.random.default_rng)
_TORCH_SEEDS = (torch.manual_seed, torch.set_rng_state, torch.seed)
_SEEDING = ("seed", "setstate", "set_state")
_BELOW_ONE = ("random", "rand", "random_sample", "uniform")


def concerns_chance(function: object) -> bool:
    """Whether the call draws from a generator, seeds one or makes one."""
    owner = type(getattr(function, "__self__", None))
    is_method = issubclass(owner, (*_GENERATORS, torch.Generator))
    return is_method or any(function is each for each in (*_MAKERS, *_TORCH_SEEDS, np.random.seed))


def call(function: Callable[..., Any], args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value:
    """What a generator gives after a seed is a constant. No result may use any other draw."""
    recording, site = CURRENT.get(), sources.here()
    generator = np.random.rand.__self__ if function is np.random.seed else None  # type: ignore[attr-defined]
    generator = generator or getattr(function, "__self__", None)
    if function in _TORCH_SEEDS or isinstance(generator, torch.Generator):
        if function in _TORCH_SEEDS or function.__name__ in (*_SEEDING, "manual_seed"):
            _forbid_later_draws(recording, site)
        is_global = function in _TORCH_SEEDS or generator is torch.default_generator
        if is_global and function.__name__ not in ("get_state", "initial_seed"):
            return torch.default_generator
        return function(*args, **kwargs)
    if function in _MAKERS or function.__name__ in _SEEDING:
        for snapshot in recording.snapshots if function not in _MAKERS else ():
            snapshot.add([("a generator", generator)] * (function is np.random.seed))
        result = function(*args, **kwargs)
        seeded = result if function in _MAKERS else generator
        recording.seeded.pop(id(seeded), None)
        if any(each is not None for each in (*args, *kwargs.values())):
            recording.seeded[id(seeded)] = seeded
        return result
    if id(generator) in recording.seeded or function.__name__ in ("getstate", "get_state"):
        return function(*args, **kwargs)
    return _unknown(function, args, kwargs)


def _unknown(function: Function, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value:
    recording, site = CURRENT.get(), sources.here()
    reason = (
        f"Line {site} draws from Python's or NumPy's generator, and the result depends on the "
        "draw. A file would hold one draw for good."
    )
    before = Snapshot([function])
    if function.__name__ == "shuffle":
        raise Refusal(reason, advice.PYTHON_DRAW, site)
    drawn = function(*map(shapes.example_value, args), **kwargs)
    before.restore()
    if not kwargs and _has_one_outcome(function, args):
        return drawn
    if type(drawn) not in (int, float) or function.__name__ == "choice":
        return Lost(site, reason, advice.PYTHON_DRAW)
    unknown = torch.empty((), dtype=DTYPES[type(drawn)])
    recording.forbidden[recording.node_of(unknown)] = Refusal(reason, advice.PYTHON_DRAW, site)  # type: ignore[index]
    number = unknown.item()
    if function.__name__ in _BELOW_ONE and list(args) in ([], [0, 1]) and not kwargs:
        shapes.narrow_range(number, 0.0, np.nextafter(1.0, 0.0))  # type: ignore[arg-type]
    return number


def _has_one_outcome(function: Callable[..., Any], args: Sequence[Value]) -> bool:
    """As for a random shift whose range is set to nothing."""
    is_plain = 0 < len(args) < 3 and all(type(each) is int for each in args)
    if not is_plain or function.__name__ not in ("randrange", "randint", "integers"):
        return False
    has_end = function.__name__ == "randint" and isinstance(function.__self__, random.Random)  # type: ignore[attr-defined]
    return len(range(*args)) + has_end == 1


def _forbid_later_draws(recording: Recording, site: Site) -> None:
    reason = (
        f"Line {site} seeds PyTorch's generator, so that the model draws the same numbers in each "
        "call. ONNX Runtime would draw others."
    )
    last = recording.last_node()

    def audit() -> None:
        for node in recording.tracer.graph.nodes:
            if node > last and draws_at_random(node):
                recording.forbidden[node] = Refusal(reason, advice.RESEEDING, site)

    recording.audits.append(audit)
