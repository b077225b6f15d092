"""Answer tracing's questions about sizes and values, and note what each answer assumes."""

import collections
import dis
from collections.abc import Callable
from types import FrameType
from typing import Any

import sympy

from opferry.compat import shapes
from opferry.compat.operators import pytree
from opferry.exporter.capture.control_flow.syntax import sources, swapping
from opferry.exporter.capture.control_flow.tracing.constants import values_on_example
from opferry.exporter.capture.control_flow.tracing.plan import (
    Assumption,
    Function,
    Refusal,
    Restart,
)
from opferry.exporter.capture.control_flow.tracing.recording import Recording
from opferry.exporter.capture.control_flow.tracing.survey import goes_past
from opferry.exporter.diagnostics import advice
from opferry.exporter.diagnostics.origin import is_installed
from opferry.exporter.program.solving import holds, value_at

_CONVERSIONS = {"", "__bool__", "__int__", "__float__", "__index__", "__contains__", "is_nonzero"}
# The size of a tensor decides how many results, or how many axes, these have.
_COUNTING = {"squeeze", "split", "unbind", "tolist", "__iter__", "__len__"}
_MOST_GUESSES = 200


def _is_condition(question: Any) -> bool:
    return isinstance(question, sympy.logic.boolalg.Boolean) and not question.is_Symbol


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _tests_truth(frame: FrameType) -> bool:
    name = _instruction(frame)
    return "JUMP" in name or name in ("UNARY_NOT", "TO_BOOL")


def _is_followed(frame: FrameType) -> bool:
    return swapping.is_rewritten(frame.f_code) and not _tests_truth(frame)


class Oracle:
    def __init__(self, recording: Recording) -> None:
        self.recording, self.plan = recording, recording.plan
        self._guesses: collections.Counter[Any] = collections.Counter()
        self._doubtful: set[Any] = set()  # Symbols of which tracing believes more than is so.

    def trusts_example(self) -> bool:
        return self.recording.region is self.recording.root

    def is_as_outside(self, env: Any, arguments: Any) -> bool:
        """Whether an operator gets the same answers about these here as outside every block."""
        if self.trusts_example():
            return True
        sizes = shapes.example_sizes(env).keys()
        if any(fact.free_symbols & sizes for fact in self.recording.region.all_facts()):
            return False
        return shapes.symbols_in(pytree.tree_leaves(arguments)) <= sizes

    def known(self, env: Any, question: Any) -> Any:
        return self.recording.region.known(env, question)

    def expect(self, env: Any, condition: Any, ask: Callable[[], bool]) -> bool:
        recording = self.recording
        known = self.known(env, condition)
        if known is not None:
            return bool(known)
        for symbol in condition.free_symbols if isinstance(condition, sympy.Eq) else ():
            site, may_be_one = recording.merged.get(symbol, (None, False))
            if site and may_be_one and recording.tracer:  # It may be broadcast, and not be equal.
                self.plan.try_with(site, "keep apart")
        if condition.free_symbols <= shapes.example_sizes(env).keys():
            self._note(env, condition, "need")
        if self.trusts_example() or recording.is_local(condition):
            return ask()
        recording.region.learn(condition)
        return True

    def value(self, env: Any, question: Any, ask: Callable[[], Any], symbolic: Any) -> Any:
        known = self.known(env, question)
        if known is not None and not question.free_symbols & self._doubtful:
            return known
        is_of_sizes = question.free_symbols <= shapes.example_sizes(env).keys()
        frames = self._askers(is_of_sizes)
        if known is not None:
            is_readers = frames and not is_installed(frames[0].f_code.co_filename)
            if is_readers and not sources.purpose_of(sources.site_of(frames[0])):
                self.need(frames)
            return known
        if is_of_sizes:
            return self._of_sizes(env, question, ask, frames)
        if frames and _is_condition(question) and _instruction(frames[0]) == "BINARY_OP":
            frames = []  # A power asks for the sign of its exponent.
        if frames:
            self.need(frames)
        if not frames and self.plan.is_active and _is_condition(question):
            return self._usual(env, question, symbolic)
        if not _is_condition(question) and (pinned := self._pinned(env, question)) is not None:
            return pinned
        if frames and self.recording.is_scouting:
            return self._guess(question, frames[0])
        try:
            if frames and self.plan.is_active and not _is_followed(frames[0]):
                site = sources.site_of(frames[0])
                reason = (
                    f"Data-dependent control flow at {site} needs a tensor's value. The export "
                    "follows that by reading the function's source, which it could not."
                )
                raise Refusal(reason, advice.NO_SOURCE, site)
            return ask()
        except (Exception, Refusal) as error:
            if frames and goes_past(self.recording, error):
                return self._guess(question, frames[0])
            raise

    def _askers(self, is_of_sizes: bool) -> list[FrameType]:
        """The model's frames if it is the model that asks, and not an operator."""
        operator = self.recording.operator.rpartition(".")[2]
        is_direct = operator in _CONVERSIONS or operator in _COUNTING
        if not self.recording.is_capturing or (is_of_sizes and not is_direct):
            return []
        frames = list(sources.model_frames())
        in_pytorch = frames and frames[0].f_code.co_filename.startswith(sources.TORCH)
        return frames if is_direct or (in_pytorch and _tests_truth(frames[0])) else []

    def need(self, frames: list[FrameType]) -> None:
        """Have the functions rewritten. After the first, go on to find more in one capture."""
        if self.plan.retreats > 1:
            return
        was_active, self.plan.is_active = self.plan.is_active, True
        codes = [frame.f_code for frame in frames]
        is_new = swapping.rewrite(self.plan, codes)
        if not swapping.is_rewritten(codes[0]):
            self.plan.branching.add(Function.innermost(codes))
        if not was_active:
            raise Restart
        self.recording.is_scouting |= is_new

    def _pinned(self, env: Any, question: Any) -> Any:
        """A number that only the sizes decide can be the example's, if the file enforces that."""
        recording = self.recording
        values = recording.tracer and values_on_example(recording, question)
        if not values or question.free_symbols != values.keys():
            return None
        recording.pinned.update(values)
        recording.is_narrowed = True
        answer = value_at(question, values)
        recording.cautions.append(
            f"The file supports only input sizes for which the call at {sources.here()} gets the "
            f"number {float(answer):g}, as it does for the example, and raises an error on others."
        )
        if not recording.operator:
            recording.enforce_pending()
        return answer

    def _guess(self, question: Any, frame: FrameType) -> Any:
        site = sources.site_of(frame)
        self._guesses[site] += 1
        if self._guesses.total() > _MOST_GUESSES:
            raise Restart
        if _is_condition(question):
            return sympy.sympify(self._guesses[site] % 2 == 0)  # So that every loop ends.
        return sympy.Integer(2) if question.is_integer else sympy.Float(1)

    def _of_sizes(self, env: Any, question: Any, ask: Callable[[], Any], frames: list[Any]) -> Any:
        recording, is_condition = self.recording, _is_condition(question)
        kind = self._kind(frames, is_condition)
        is_inside = is_condition and not self.trusts_example()
        sizes = recording.region.witness(env, question) if is_inside else shapes.example_sizes(env)
        answer = value_at(question, sizes)
        if not is_condition:
            condition = sympy.Eq(question, answer)
        else:
            condition = question if answer is sympy.true else sympy.Not(question)
        if is_inside and kind == "decision":  # No size that the check tries is sure to get here.
            kind = "forced"
        self._note(env, condition, kind, frames, is_inside)
        is_kept_out = self.plan.is_active and is_condition and kind != "check"
        if is_inside or (
            is_kept_out and (kind == "decision" or not isinstance(condition, sympy.Eq))
        ):
            return answer
        if kind != "check" and not self.plan.is_active:
            self._doubtful |= question.free_symbols
        return ask()

    def _kind(self, frames: list[FrameType], is_condition: bool) -> Any:
        if not frames:
            return "detail"
        code, purpose = frames[0].f_code, sources.purpose_of(sources.site_of(frames[0]))
        is_counting = self.recording.operator.rpartition(".")[2] in _COUNTING
        if (is_condition and purpose == "remark") or (is_counting and purpose == "unpacking"):
            return "detail"
        if is_condition and purpose == "check" and self.trusts_example():
            return "check"
        is_plain = is_condition and not is_counting and self.trusts_example()
        if not is_plain or not is_installed(code.co_filename):
            self.need(frames)
        return "decision"

    def _note(
        self, env: Any, condition: Any, kind: Any, frames: Any = (), is_inside: bool = True
    ) -> None:
        recording, sizes = self.recording, shapes.example_sizes(env).keys()
        regions = list(recording.region.outwards())[:-1] if is_inside else []
        path = tuple(fact for each in regions for fact in each.facts if fact.free_symbols <= sizes)
        source = str(sources.site_of(frames[0])) if frames else recording.source()
        codes = tuple(frame.f_code for frame in frames)
        recording.assume(Assumption(condition, kind, source, codes, path))

    def _usual(self, env: Any, question: Any, symbolic: Any) -> Any:
        """An operator asks about a size that depends on data: answer as for a large one.

        Most such questions only single out 0 and 1, for the sake of strides. Any other answer
        is enforced.
        """
        region = self.recording.region
        sizes = region.witness(env, question)
        is_true = holds(question, sizes)
        condition = question if is_true else sympy.Not(question)
        large = [symbol >= 2 for symbol in question.free_symbols]
        is_harmless = isinstance(condition, sympy.Ne) or shapes.certain_value(env, condition, large)
        if not is_harmless:
            self.recording.pending.append((symbolic(), is_true))
            if not self.recording.operator and self.recording.is_capturing:
                self.recording.enforce_pending()
        return sympy.sympify(is_true)
