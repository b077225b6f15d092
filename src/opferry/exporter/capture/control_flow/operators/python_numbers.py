"""Make a traced number act as Python's does, wherever the model's code uses it.

PyTorch hands these numbers to sympy, for which a size is never 0, a float is real and exact, and
an integer of the file never overflows.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

import sympy
import torch

from opferry.compat import patching, shapes
from opferry.compat.operators import assume
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.tracing import lists
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT
from opferry.exporter.capture.control_flow.values import (
    Condition,
    Number,
    condition_in,
    negation,
    number_type,
)
from opferry.exporter.diagnostics import advice, origin
from opferry.exporter.program.assumptions import EXPORTED_FOR

Operation = Callable[..., Any]
_RELATIONS: dict[Operation, Any] = {
    getattr(operator, name): getattr(sympy, name.title())
    for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_POWERS = (operator.pow, operator.lshift)
_GROWING = (operator.add, operator.sub, operator.mul, *_POWERS)
_LARGEST = 2.0**63 - 2.0**11  # Less what a float64 cannot tell apart there.
_SMALL = 1 << 20  # No sum with such a number overflows, and no product of it and a size.
#: Around a traced number in text. No key or name of a model has these.
OPEN, CLOSE = "\u2039", "\u203a"


def hides_zero(relation: Operation, a: Number, b: Number) -> bool:
    """Whether the answer seems certain, but is another one if an axis is empty."""
    if not any(isinstance(x, torch.SymInt | torch.SymFloat) for x in (a, b)):
        return False
    gap = shapes.expression(a) - shapes.expression(b)
    usual = _RELATIONS[relation](gap, 0)
    if usual.free_symbols or gap.has(*shapes.DIVISIONS):
        return False
    sizes = gap.free_symbols & shapes.example_sizes(CURRENT.get().env).keys()
    empty = (dict.fromkeys(each, sympy.S.Zero) for each in (*([size] for size in sizes), sizes))
    with contextlib.suppress(ArithmeticError, TypeError):  # Python raises there too.
        return any(_RELATIONS[relation](gap.xreplace(each), 0) is not usual for each in empty)
    return False


def at_run_time(relation: Operation, a: Number, b: Number) -> torch.SymBool:
    """Compare by way of a tensor, of whose value tracing believes nothing."""
    is_whole = number_type(a) is int and number_type(b) is int
    gap = torch.scalar_tensor(a - b, dtype=torch.int64 if is_whole else torch.float64)
    return relation(gap, 0).item()


def _of_empty_axis(relation: Operation, a: Number, b: Number) -> Condition:
    recording, site = CURRENT.get(), sources.here()
    usual, answer = relation(a, b), at_run_time(relation, a, b)
    is_usual = answer if usual else negation(answer)
    if recording.plan.may_branch_at(site):
        recording.plan.size_branches.add(site)
        if isinstance(b, int):
            recording.empty_sizes[shapes.expression(negation(is_usual))] = a
        return answer
    recording.require(is_usual, f"{site} {EXPORTED_FOR} no axis is empty")
    note = f"The file raises an error if the axis that {site} tests is empty."
    recording.assumptions.cautions.append(note)
    return usual


def extreme(is_max: bool, a: Number, b: Number) -> Number:
    """``max(a, b)`` or ``min(a, b)``. Tracing would take ``min(n, 1)`` for 1."""
    if _is_inexact(a) or _is_inexact(b):
        return on_tensors(lambda x, y: torch.where(y > x if is_max else y < x, y, x), a, b)
    if hides_zero(operator.ge, a, b) or hides_zero(operator.ge, b, a):
        dtype = torch.int64 if number_type(a) is number_type(b) is int else torch.float64
        pair = (torch.scalar_tensor(x, dtype=dtype) for x in (a, b))
        result = (torch.maximum if is_max else torch.minimum)(*pair).item()
        if dtype == torch.int64 and all(CURRENT.get().known(x >= 0) for x in (a, b)):
            assume(result >= 0)
        return result
    return (torch.sym_max if is_max else torch.sym_min)(a, b)


def _is_inexact(number: Number) -> bool:
    """Whether it is a float from the data, which may be NaN, and whose sums round."""
    symbols = shapes.expression(number).free_symbols if isinstance(number, torch.SymFloat) else ()
    return any(not symbol.is_integer for symbol in symbols)


def _doubles(*numbers: Number) -> list[torch.Tensor]:
    return [torch.scalar_tensor(x, dtype=torch.float64) for x in numbers]


def on_tensors(function: Operation, *numbers: Number) -> Number:
    """Compute on float64 tensors, which the graph leaves as they are written."""
    return function(*_doubles(*numbers)).item()


def partial_function(function: Operation, *numbers: Number) -> Number:
    """As ``on_tensors``, for a function that raises in Python where its result is not finite."""
    tensors = _doubles(*numbers)
    result = function(*tensors)
    is_usual = all(map(CURRENT.get().is_of_sizes, numbers)) and not sources.may_be_caught()
    if result.is_floating_point() and not is_usual:
        is_given_finite = functools.reduce(operator.and_, map(torch.isfinite, tensors))
        CURRENT.get().require_no_error(condition_in(result.isfinite() | ~is_given_finite))
    return result.item()


def require_int64(number: torch.Tensor) -> None:
    """Make the file fail where Python's integer, given as a float, would outgrow the file's."""
    message = f"the integer at {sources.here()} does not fit in 64 bits"
    CURRENT.get().require(condition_in(number.abs() < _LARGEST), message)


def _may_overflow(operation: Operation, a: Number, b: Number) -> bool:
    is_small = [isinstance(x, int) and abs(x) < _SMALL for x in (a, b)]
    if operation in _POWERS:
        return not is_small[1] or b > 3 or CURRENT.get().is_from_data(a)
    if operation is not operator.mul and any(is_small):
        return False
    is_huge = any(isinstance(x, int) and abs(x) >= _SMALL**2 for x in (a, b))
    return is_huge or any(map(CURRENT.get().is_from_data, (a, b)))


def _compute(operation: Operation, a: Number, b: Number) -> Number:
    """``operation(a, b)``, of which at least one is traced."""
    a, b = (as_integer(x) if isinstance(x, torch.SymBool) else x for x in (a, b))
    is_inexact = _is_inexact(a) or _is_inexact(b) or any(x != x for x in (a, b) if type(x) is float)
    if operation in _RELATIONS:
        if is_inexact:
            known = _by_range(operation, a, b)
            return on_tensors(operation, a, b) if known is None else known
        is_hidden = hides_zero(operation, a, b) and not sources.here().path.startswith(origin.TORCH)
        return _of_empty_axis(operation, a, b) if is_hidden else operation(a, b)
    if operation in _DIVISIONS and isinstance(b, shapes.SYMBOLIC):
        if hides_zero(operator.ne, b, 0) and sources.may_be_caught():
            CURRENT.get().require_no_error(at_run_time(operator.ne, b, 0))
        else:
            CURRENT.get().require_no_error(
                on_tensors(operator.ne, b, 0) if _is_inexact(b) else b != 0
            )
    recording, are_integers = CURRENT.get(), number_type(a) is int and number_type(b) is int
    if operation is operator.pow and (is_inexact or not are_integers and recording.is_from_data(a)):
        return partial_function(operation, a, b)
    if is_inexact:
        return on_tensors(operation, a, b)
    if are_integers and operation in _POWERS and not recording.is_of_sizes(b):
        recording.require(b >= 0, f"the exponent at {sources.here()} is negative")
    if are_integers and operation in _GROWING and _may_overflow(operation, a, b):
        shift = lambda x, y: x * 2**y  # noqa: E731
        require_int64((shift if operation is operator.lshift else operation)(*_doubles(a, b)))
    return operation(a, b)


def _by_range(relation: Operation, a: Number, b: Number) -> bool | None:
    """The answer, if bounds settle it. A float that has bounds is not NaN."""
    env = CURRENT.get().env
    symbols = shapes.symbols_in([a, b])
    is_bounded = all(shapes.range_of(env, symbol).upper.is_finite for symbol in symbols)
    return CURRENT.get().known(relation(a, b)) if is_bounded and symbols else None


def as_integer(condition: torch.SymBool) -> Number:
    """0 or 1."""
    if (known := CURRENT.get().known(condition)) is not None:
        return int(known)
    return torch.scalar_tensor(condition, dtype=torch.bool).long().item()  # type: ignore[arg-type]


def _spelled(number: Number, style: str = "") -> str:
    text = f"{OPEN}{shapes.expression(number)}{':' * bool(style)}{style}{CLOSE}"
    recording = CURRENT.get()
    recording.spelled[text], recording.has_traced_keys = number, True
    return text


def _unavailable(what: str, number: Number) -> NoReturn:
    what = f"needs {what} of a number that is only known when the model runs"
    sources.refuse_line(what, advice.VALUE_IN_PYTHON)


def _missing(number: Number, name: str) -> NoReturn:
    if hasattr(number_type(number), name) and not name.startswith("__"):
        _unavailable(f"`{name}`", number)
    raise AttributeError(name)


def _is_the_models(frame: FrameType | None) -> bool:
    """Whether the frame is the model's, or that of a library function which the model called."""
    while frame is not None:
        path = frame.f_code.co_filename
        if path != patching.__file__ and not origin.is_standard(path):
            return origin.is_model(path) or frame.f_code is sources.as_model.__code__
        frame = frame.f_back
    return False


def _for_the_model(kind: type, name: str, ours: Operation) -> Operation:
    absent = object.__getattribute__ if name == "__getattr__" else lambda *_: NotImplemented
    theirs = getattr(kind, name, absent)

    def method(number: Number, *args: Number) -> Any:
        is_ours = not CURRENT.get().operator and _is_the_models(sys._getframe(1))
        return (ours if is_ours else theirs)(number, *args)

    return method


def _operator(operation: Operation, is_reflected: bool) -> Operation:
    def apply(number: Number, other: Number) -> Number:
        is_repetition = operation is operator.mul and type(other) in (list, tuple)
        if is_repetition and len(other) == 1 and torch.is_tensor(other[0]):
            return type(other)([lists.repeated(other[0], number)])
        if not number_type(other):
            return NotImplemented
        return _compute(operation, *((other, number) if is_reflected else (number, other)))

    return apply


@contextlib.contextmanager
def acting_as_pythons() -> Iterator[None]:
    """In the block, the methods of traced numbers are ours whenever the model calls them."""
    arithmetic = (*_DIVISIONS, *_GROWING)
    methods: dict[str, Operation] = {
        **{f"__{each.__name__}__": _operator(each, False) for each in (*_RELATIONS, *arithmetic)},
        **{f"__r{each.__name__}__": _operator(each, True) for each in arithmetic},
        **dict.fromkeys(("__repr__", "__str__", "__format__"), _spelled),
        "__bool__": lambda x: bool(_compute(operator.ne, x, 0)),
        "__hash__": functools.partial(_unavailable, "the hash"),
        "__getattr__": _missing,
    }
    with contextlib.ExitStack() as stack:
        for kind in shapes.SYMBOLIC:
            for name, method in methods.items():
                if name != "__bool__" or kind is not torch.SymBool:
                    ours = _for_the_model(kind, name, method)
                    stack.enter_context(patching.patched(kind, name, ours))
        yield
