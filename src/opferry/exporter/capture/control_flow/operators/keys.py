"""Traced numbers as keys and in text, as in ``cache[size]`` or ``self.experts[f"expert_{i}"]``."""

import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn

import torch

from opferry.compat import shapes
from opferry.compat.tracing import FakeTensor
from opferry.exporter.capture.control_flow.operators.choices import decided, one
from opferry.exporter.capture.control_flow.operators.python_numbers import CLOSE, OPEN
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.syntax.converting import provided
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT
from opferry.exporter.capture.control_flow.values import Condition, Lost, Value, all_of, number_type
from opferry.exporter.diagnostics import advice

_SPELLED = re.compile(f"({OPEN}.*?{CLOSE})")
_TENSOR = f"{OPEN}a tensor{CLOSE}"


@dataclass(eq=False, repr=False)
class TracedKey(Lost):
    """Stands in a dict or set for a key that has no hash. It is found, but cannot be read."""

    key: Value = None

    def __repr__(self) -> str:
        return sources.as_model(repr, self.key)


def is_traced_text(value: object) -> bool:
    """Whether the value is text that spells a traced number or tensor."""
    return type(value) is str and (OPEN in value or "FakeTensor(" in value)


def is_traced_key(value: object) -> bool:
    """Whether its hash would depend on the input."""
    if isinstance(value, tuple):
        return any(map(is_traced_key, value))
    return isinstance(value, shapes.SYMBOLIC) or is_traced_text(value)


def refuse_text() -> NoReturn:
    """Refuse a use of text whose characters are only known when the model runs."""
    what = "uses text that is made from a number which depends on the input"
    sources.refuse_line(what, advice.VALUE_IN_PYTHON)


def formatted(value: Value) -> str:
    """``format(value)``, which shows a tensor without axes as its number."""
    if isinstance(one(value), FakeTensor):
        is_whole = not value.dim() and value.dtype in (torch.int32, torch.int64)
        return sources.as_model(format, value.item()) if is_whole else _TENSOR
    return sources.as_model(format, value)


@provided
def joined(*parts: Value) -> str:
    """An f-string."""
    return "".join(map(formatted, parts))


def equal_texts(a: str, b: str) -> Condition:
    """``a == b``, of which at least one spells a traced number."""
    text, other = (a, b) if is_traced_text(a) else (b, a)
    parts = _SPELLED.split(text)
    spelled = CURRENT.get().spelled
    numbers = [spelled.get(part) for part in parts[1::2]]
    are_whole = [type(spelled.get(x)) is torch.SymInt and ":" not in x for x in parts[1::2]]
    if "FakeTensor(" in text + other:
        refuse_text()
    if is_traced_text(other):
        others = _SPELLED.split(other)
        if parts[::2] != others[::2]:
            is_apart = not (parts[0].startswith(others[0]) or others[0].startswith(parts[0]))
            return False if is_apart else refuse_text()
        values = [spelled.get(part) for part in others[1::2]]
    else:
        gaps = ("(0|-?[1-9][0-9]*)" if is_whole else "(.+)" for is_whole in are_whole)
        pattern = "".join(re.escape(part) + next(gaps, "") for part in parts[::2])
        if not (match := re.fullmatch(pattern, other)):
            return False
        values = list(map(int, match.groups())) if all(are_whole) else []
    is_unambiguous = all(are_whole) and all(parts[2:-1:2])
    if text != other and not (is_unambiguous and None not in map(number_type, values)):
        refuse_text()
    return text == other or all_of(map(equal_keys, numbers, values))


def equal_keys(a: Value, b: Value) -> Condition:
    """Whether a dict takes the two for one key."""
    a, b = (x.key if isinstance(x, TracedKey) else x for x in (a, b))
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all_of(map(equal_keys, a, b))
    if isinstance(a, str) and isinstance(b, str) and (is_traced_text(a) or is_traced_text(b)):
        return equal_texts(a, b)
    if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
        return a is b
    return a is b or sources.as_model(operator.eq, a, b)


def needs_search(key: Value, keys: Iterable[Value]) -> bool:
    """Whether the key has to be compared with each of the keys, as hashes would mislead."""
    recording = CURRENT.get(None)
    may_hold_one = recording is not None and recording.has_traced_keys
    is_among = may_hold_one and any(type(x) is TracedKey or is_traced_text(x) for x in keys)
    return is_among or (recording is not None and is_traced_key(key))


def resolved(key: Value, keys: Iterable[Value], is_final: bool = False) -> Value:
    """The one of the keys that equals this key, or else the key in a form that has a hash.

    The statement is traced for each key that it may be. If ``is_final``, the example decides.
    """
    if not needs_search(key, keys):
        return key
    for each in list(keys):
        if (bool if is_final else decided)(equal_keys(key, each)):
            return each
    if isinstance(key, str) or not is_traced_key(key):
        return key
    CURRENT.get().has_traced_keys = True
    reason = "The model reads back a key that is made from a number which depends on the input."
    return TracedKey(sources.here(), reason, advice.VALUE_IN_PYTHON, key)


@provided
def dict_of(pairs: Iterable[tuple[Value, Value]]) -> dict[Value, Value]:
    """A dict comprehension."""
    found: dict[Value, Value] = {}
    for key, value in pairs:
        found[resolved(key, found, is_final=True)] = value
    return found


@provided
def set_of(items: Iterable[Value]) -> set[Value]:
    """``set(items)``."""
    return set(dict_of((item, None) for item in items))
