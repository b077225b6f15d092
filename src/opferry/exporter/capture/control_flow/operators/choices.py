"""Read a ``Choice``: the statement is traced again for each option, with its calls remembered."""

import contextvars
import functools
import io
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType

from opferry.exporter.capture.control_flow.plan import Refusal, Restart
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.syntax.converting import is_converted, provided
from opferry.exporter.capture.control_flow.tracing import branches
from opferry.exporter.capture.control_flow.tracing.merging import kind_of
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT, Recording
from opferry.exporter.capture.control_flow.values import Choice, Condition, Cursor, Lost, Value
from opferry.exporter.diagnostics import advice, origin

Thunk = Callable[[], Value]
provided(Restart), provided(Refusal)


@provided
class Split(BaseException):
    """Asks the statement that is running to branch on a condition, and to run again."""


@dataclass
class _Memo:
    results: list[Value]
    place: int = 0


_MEMO: contextvars.ContextVar[_Memo | None] = contextvars.ContextVar("memo", default=None)


def _narrowed(value: Value) -> Value:
    """The one option that is left here, or else the choice."""
    if type(value) is not Choice:
        return value
    answers = [(CURRENT.get().known(option[0]), option) for option in value.options]
    left = [option for known, option in answers if known]
    left = left or [option for known, option in answers if known is None] or value.options[-1:]
    return left[0][1] if len(left) == 1 else Choice(left, value.site)


@provided
def one(value: Value) -> Value:
    """The value itself, if the model may use it here. Every variable is read through this."""
    if (recording := CURRENT.get(None)) is None:
        return value
    value = _narrowed(value)
    kind = type(value)
    if kind is Choice:
        raise Split(value.options[0][0], value.site)
    if issubclass(kind, Lost):
        if not value.reason:
            recording.plan.try_with(value.site, "peel")
        reason = value.reason or (
            f"The branch or loop at {value.site} sets a variable to a Python object that a graph "
            f"cannot carry, and {sources.here()} reads it."
        )
        recording.give_up(value.site, reason, value.advice or advice.STATE_IN_BRANCH)
    if hasattr(kind, "__next__") and not issubclass(kind, io.IOBase | Cursor):
        _refuse_if_older(recording, value)
    for twin in recording.twins.get(id(value), ()):
        if twin.contents and twin.has_changed():
            how = f"are one {kind.__name__} on some paths only, and the model changes it"
            recording.keep_aliases(twin.site, how)
    return value


def _refuse_if_older(recording: Recording, iterator: Iterator[Value]) -> None:
    """Nothing puts an iterator back, so only the block that made it may use it."""
    what = f"an iterator of type {type(iterator).__name__}"
    if id(iterator) in recording.snapshots[0].seen:
        reason = f"The model has state: it advances {what} that outlives the call."
        raise Refusal(reason, advice.STATE_OUT_OF_REACH, sources.here())
    if (site := recording.region.site) and id(iterator) in recording.snapshots[-1].seen:
        if not recording.plan.carries_iterators:
            recording.plan.carries_iterators = True
            raise Restart
        reason = f"The branch or loop at {site} changes Python state that a graph cannot carry"
        recording.give_up(site, f"{reason}: {what}.", advice.STATE_IN_BRANCH)


def decided(condition: Condition) -> bool:
    """The truth of the condition. If it varies, the statement is traced for each answer."""
    if isinstance(condition := branches.settled(condition), bool):
        return condition
    if CURRENT.get().is_of_sizes(condition):
        CURRENT.get().plan.size_branches.add(sources.here())
    raise Split(condition, sources.here())


@provided
def evaluate(thunk: Thunk, results: Sequence[Value] = ()) -> Value:
    """Run a statement or an expression. The result may be a choice."""
    memo = _Memo(list(results))
    token = _MEMO.set(memo)
    try:
        return thunk()
    except Split as split:
        condition, site = split.args
    finally:
        _MEMO.reset(token)
    side = functools.partial(evaluate, thunk, tuple(memo.results))

    return branches.branch(condition, side, side, site, is_split=True)


def unsplit(thunk: Thunk) -> Value:
    """Run what cannot run a second time."""
    token = _MEMO.set(None)
    try:
        return thunk()
    except Split as split:
        site = split.args[1]
        reason = (
            f"The branch at {site} gives values of different kinds, and {sources.here()} uses "
            "them in a generator, where the export cannot follow both."
        )
        CURRENT.get().give_up(site, reason, advice.STATE_IN_BRANCH)
    finally:
        _MEMO.reset(token)


def once(thunk: Thunk) -> Value:
    """The result of a part of a statement, which does not run again if the statement does."""
    memo = _MEMO.get() or _Memo([])
    place, memo.place = memo.place, memo.place + 1
    if place >= len(memo.results) or hasattr(type(memo.results[place]), "__next__"):
        memo.results[place : place + 1] = [unsplit(thunk)]
    return one(memo.results[place])


@provided
def leave(value: Value) -> Value:
    """What a converted function returns. Only converted code can take a choice."""
    value = one(value) if isinstance(value, Lost) and not value.reason else _narrowed(value)
    if type(value) is not Choice and not isinstance(value, Lost):
        return value
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    own = next(frame for frame in frames if is_converted(frame.f_code))
    if _returns_to_converted_code(own):
        return value
    recording, choice = CURRENT.get(), value
    treated = recording.plan.treated
    recording.plan.treated = treated - {(choice.site, "keep apart"), (choice.site, "keep aliases")}
    try:
        value = evaluate(lambda: one(choice))
    finally:
        recording.plan.treated |= treated
    if type(value) is Choice:
        kinds = " or ".join(kind_of(option) for _, option in value.options[:2])
        reason = (
            f"Depending on the branch at {value.site}, {own.f_code.co_name} returns {kinds}, but "
            "an ONNX output has one type and one rank."
        )
        recording.give_up(value.site, reason, advice.SAME_OUTPUTS)
    return value


def _returns_to_converted_code(function: FrameType) -> bool:
    """PyTorch's wrappers around a module or a function hand a result on as it is."""
    frame = function.f_back
    while frame is not None and frame.f_code is not sources.call_converted.__code__:
        is_mark = frame.f_code in (sources.as_model.__code__, origin.call_model.__code__)
        if is_mark or origin.is_model(frame.f_code.co_filename):
            return False
        frame = frame.f_back
    return frame is not None
