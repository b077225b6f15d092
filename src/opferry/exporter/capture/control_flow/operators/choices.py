"""Read a ``Choice``: the statement is traced again for each option, with its calls remembered."""

import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from opferry.exporter.capture.control_flow.syntax import sources, swapping
from opferry.exporter.capture.control_flow.tracing import branches
from opferry.exporter.capture.control_flow.tracing.merging import kind_of
from opferry.exporter.capture.control_flow.tracing.plan import Refusal, Restart
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT
from opferry.exporter.capture.control_flow.tracing.values import Choice, Lost, varies_in_length
from opferry.exporter.diagnostics import advice


class Split(BaseException):
    """Asks the statement that is running to branch on a condition, and to run again."""


@dataclass
class _Memo:
    results: list[Any]
    place: int = 0


_MEMO: contextvars.ContextVar[_Memo | None] = contextvars.ContextVar("memo", default=None)


def _narrowed(value: Any) -> Any:
    """The one option that is left here, or else the choice."""
    if type(value) is not Choice:
        return value
    answers = [(CURRENT.get().known(option[0]), option) for option in value.options]
    left = [option for known, option in answers if known]
    left = left or [option for known, option in answers if known is None] or value.options[-1:]
    return left[0][1] if len(left) == 1 else Choice(left, value.site)


def one(value: Any) -> Any:
    """Every variable is read through this."""
    value = _narrowed(value)
    if type(value) is Choice:
        raise Split(value.options[0][0], value.site)
    if type(value) is Lost:
        CURRENT.get().plan.try_with(value.site, "peel")
        reason = (
            f"The branch or loop at {value.site} sets a variable to a Python object that a graph "
            f"cannot carry, and {sources.here()} reads it."
        )
        raise Refusal(reason, advice.STATE_IN_BRANCH, value.site)
    return value


def evaluate(thunk: Callable[[], Any], results: Any = ()) -> Any:
    """Run a statement or an expression. The result may be a choice."""
    memo = _Memo(list(results))
    token = _MEMO.set(memo)
    try:
        return thunk()
    except Split as split:
        condition, site = split.args
    finally:
        _MEMO.reset(token)
    so_far = tuple(memo.results)

    def side() -> Any:
        return evaluate(thunk, so_far)

    return branches.branch(condition, side, side, site, is_split=True)


def once(thunk: Callable[[], Any]) -> Any:
    """The result of a part of a statement, which does not run again if the statement does."""
    memo = _MEMO.get() or _Memo([])
    place, memo.place = memo.place, memo.place + 1
    if place >= len(memo.results) or isinstance(memo.results[place], Iterator):
        token = _MEMO.set(None)
        try:
            memo.results[place : place + 1] = [thunk()]
        except Split as split:
            site = split.args[1]
            reason = (
                f"The branch at {site} gives values of different kinds, and {sources.here()} uses "
                "them in a generator, where the export cannot follow both."
            )
            CURRENT.get().give_up(site, reason, advice.STATE_IN_BRANCH)
        finally:
            _MEMO.reset(token)
    return one(memo.results[place])


def leave(value: Any) -> Any:
    """What a rewritten function returns. Only rewritten code can take a choice or a run."""
    value = one(value) if type(value) is Lost else _narrowed(value)
    if type(value) is not Choice and not varies_in_length(value):
        return value
    recording, (own, *callers) = CURRENT.get(), sources.model_frames()
    if swapping.rewrite(recording.plan, [frame.f_code for frame in callers]):
        raise Restart
    if type(value) is not Choice or (callers and _is_called_by_us(own, callers[0])):
        return value
    choice, treated = value, recording.plan.treated
    recording.plan.treated = treated - {(choice.site, "keep apart")}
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


def _is_called_by_us(frame: Any, caller: Any) -> bool:
    while frame is not caller:
        if frame.f_code is once.__code__:
            return True
        frame = frame.f_back
    return False
