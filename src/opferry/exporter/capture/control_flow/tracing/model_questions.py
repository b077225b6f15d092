"""Answer the questions about sizes and values that reach tracing during capture.

Converted code asks none, since it branches. So they come from an operator, or from code that
could not be converted. Each answer is enforced, or else the capture is refused.
"""

import collections
import functools
from collections.abc import Callable

import sympy

from opferry.compat import proxies, shapes
from opferry.compat.shapes import Formula, ShapeEnv
from opferry.exporter.capture.control_flow.plan import Refusal
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.tracing.constants import values_on_example
from opferry.exporter.capture.control_flow.tracing.recording import Recording
from opferry.exporter.capture.control_flow.tracing.survey import goes_past
from opferry.exporter.diagnostics import advice
from opferry.exporter.diagnostics.origin import TORCH, Site
from opferry.exporter.diagnostics.source_code import only_checks
from opferry.exporter.program.assumptions import Kind
from opferry.exporter.program.size_questions import Ask, OperatorAnswers, Symbolic, is_condition
from opferry.exporter.program.solving import value_at

# With these calls, it is the model that asks for a value or a length.
_CONVERSIONS = {"", "__bool__", "__int__", "__float__", "__index__", "__contains__", "is_nonzero"}
_CONVERSIONS |= {"squeeze", "split", "unbind", "tolist", "__iter__", "__len__"}
_MOST_GUESSES = 200


class ModelAnswers(OperatorAnswers):
    """Also answers the model's own code."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording.assumptions)
        self.recording = recording
        self._guesses: collections.Counter[Site] = collections.Counter()

    def is_local(self, formula: Formula) -> bool:
        return self.recording.is_local(formula)

    def source(self) -> str:
        return ""  # The stack has it.

    def operator(self) -> str:
        return self.recording.operator

    def kind_of_need(self, condition: Formula) -> Kind:
        return "check" if sources.may_be_caught() else super().kind_of_need(condition)

    def expect(self, env: ShapeEnv, condition: Formula, ask: Callable[[], bool]) -> bool:
        recording = self.recording
        if isinstance(condition, sympy.Eq) and self.known(env, condition) is None:
            for symbol in condition.free_symbols:
                site, may_be_one = recording.merged.get(symbol, (None, False))
                if site and may_be_one:  # It may be broadcast, and not be equal.
                    recording.plan.try_with(site, "keep apart")
        return super().expect(env, condition, ask)

    def value(self, env: ShapeEnv, question: Formula, ask: Ask, symbolic: Symbolic) -> Formula:
        recording, site = self.recording, sources.here()
        is_models = bool(site.path) and recording.operator.rpartition(".")[2] in _CONVERSIONS
        is_of_sizes = question.free_symbols <= shapes.example_sizes(env).keys()
        is_for_call = not is_models and not is_condition(question)
        if is_for_call and recording.plan.may_branch_at(site) and shapes.few_values(env, question):
            recording.plan.try_with(site, "enumerate")
        if not is_models and (is_of_sizes or is_condition(question)):
            return super().value(env, question, ask, symbolic)
        if (known := self.known(env, question)) is not None:
            return known
        if is_of_sizes and only_checks(site):
            is_pytorchs = site.path.startswith(TORCH) and not sources.may_be_caught()
            return self.decide(env, question, ask, "need" if is_pytorchs else "check")
        if is_of_sizes:
            return self.decide(env, question, ask, "decision")
        if (pinned := self._pinned(env, question, symbolic)) is not None:
            return pinned
        try:
            if is_models and is_condition(question):
                reason = (
                    f"Data-dependent control flow at {site} needs a tensor's value. The export "
                    "follows that in a function whose source it can read, and not in a generator."
                )
                raise Refusal(reason, advice.NO_SOURCE, site)
            return ask()
        except (Exception, Refusal) as error:
            if is_models and goes_past(recording, error):
                return self._guess(question, site, error)
            if is_models:
                recording.audits.append(functools.partial(_raise, error))
            raise

    def _pinned(self, env: ShapeEnv, question: Formula, symbolic: Symbolic) -> Formula | None:
        """A number that only the sizes decide can be the example's, if the file enforces that."""
        recording, assumptions, site = self.recording, self.assumptions, sources.here()
        values = recording.tracer and values_on_example(recording, question)
        if not values:
            return None
        answer = value_at(question, {**shapes.example_sizes(env), **values})
        if values.keys() == question.free_symbols and values_on_example(recording, question, False):
            return answer  # It is the same at all sizes.
        if is_condition(question):
            assumptions.unenforced.append((symbolic(), bool(answer)))
            what = f"the condition at {site} is {str(answer).lower()}"
        else:
            for symbol in question.free_symbols:
                number = proxies.number_of_symbol(recording.tracer, symbol)
                value = values.get(symbol, None) if symbol in values else number.node.hint
                assumptions.unenforced.append((number == value, True))
            what = f"the call at {site} gets the number {float(answer):g}"
        assumptions.cautions.append(
            f"The file supports only input sizes for which {what}, as for the example, and raises "
            "an error on others."
        )
        if not recording.operator:
            recording.enforce_answers()
        return answer

    def _guess(self, question: Formula, site: Site, error: BaseException) -> Formula:
        """Lets a survey go on."""
        self._guesses[site] += 1
        if self._guesses.total() > _MOST_GUESSES:
            raise error
        if is_condition(question):
            return sympy.sympify(self._guesses[site] % 2 == 0)  # So that every loop ends.
        return sympy.Integer(2) if question.is_integer else sympy.Float(1)


def _raise(error: BaseException) -> None:
    raise error
