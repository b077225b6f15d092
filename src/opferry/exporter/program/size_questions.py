"""Answer the questions that operators ask about sizes, and note what each answer assumes."""

import contextlib
from collections.abc import Callable, Iterator

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import traceback as fx_traceback

from opferry.compat import askers, proxies, shapes
from opferry.compat.operators import pytree
from opferry.compat.shapes import Formula, ShapeEnv
from opferry.exporter.diagnostics import origin
from opferry.exporter.program import markers
from opferry.exporter.program.assumptions import Assumptions, Kind, assumptions_of
from opferry.exporter.program.solving import holds, value_at


def is_condition(question: Formula) -> bool:
    """Whether the expression is true or false, and no number."""
    return isinstance(question, sympy.logic.boolalg.Boolean) and not question.is_Symbol


class OperatorAnswers:
    """An answer is proved, or decides only the layout in memory, or is enforced."""

    def __init__(self, assumptions: Assumptions) -> None:
        self.assumptions = assumptions

    def trusts_example(self) -> bool:
        return self.assumptions.region is self.assumptions.root

    def is_as_outside(self, env: ShapeEnv, arguments: object) -> bool:
        """Whether an operator gets the same answers about these here as outside every block."""
        if self.trusts_example():
            return True
        sizes = shapes.example_sizes(env).keys()
        if any(fact.free_symbols & sizes for fact in self.assumptions.region.all_facts()):
            return False
        return shapes.symbols_in(pytree.tree_leaves(arguments)) <= sizes

    def known(self, env: ShapeEnv, question: Formula) -> Formula | None:
        return self.assumptions.region.known(env, question)

    def expect(self, env: ShapeEnv, condition: Formula, ask: Callable[[], bool]) -> bool:
        if (known := self.known(env, condition)) is not None:
            return bool(known)
        if condition.free_symbols <= shapes.example_sizes(env).keys():
            self.assumptions.assume(env, condition, self.kind_of_need(condition), self.source())
        if self.trusts_example() or self.is_local(condition):
            return ask()
        self.assumptions.region.learn(condition)
        return True

    def kind_of_need(self, condition: Formula) -> Kind:
        """Whether PyTorch itself needs the condition, or only tracing does."""
        return "broadcast" if askers.is_broadcasting() else "need"

    def is_local(self, formula: Formula) -> bool:
        """Whether no other region knows any symbol of the formula."""
        return False

    def source(self) -> str:
        """The reader's line. After capture, it is on the node that is being traced again."""
        called = origin.tagged(fx_traceback.get_current_meta())
        return called.source if called else ""

    def value(
        self,
        env: ShapeEnv,
        question: Formula,
        ask: Callable[[], Formula],
        symbolic: Callable[[], torch.SymBool],
    ) -> Formula:
        if (known := self.known(env, question)) is not None:
            return known
        is_of_sizes = question.free_symbols <= shapes.example_sizes(env).keys()
        if not is_condition(question):
            return self.decide(env, question, ask, "decision") if is_of_sizes else ask()
        is_harmless = askers.decides_layout_only()
        askers.LOG(question, is_harmless, self)
        if is_of_sizes:
            return self.decide(env, question, ask, None if is_harmless else "decision")
        # A size that depends on data is taken for a large one.
        is_true = holds(question, self.assumptions.region.witness(env, question))
        if not is_harmless:
            self.assumptions.unenforced.append((symbolic(), is_true))
        return sympy.sympify(is_true)

    def decide(
        self, env: ShapeEnv, question: Formula, ask: Callable[[], Formula], kind: Kind | None
    ) -> Formula:
        """Answer as for the example, and assume that answer unless there is no ``kind``."""
        assumptions, region = self.assumptions, self.assumptions.region
        is_inside = is_condition(question) and not self.trusts_example()
        sizes = region.witness(env, question) if is_inside else shapes.example_sizes(env)
        answer = value_at(question, sizes)
        if not is_condition(question):
            assumptions.assume(env, sympy.Eq(question, answer), "decision", self.source())
            return ask()
        if kind is not None and assumptions.by_declaration(env, question) is None:
            condition = question if answer is sympy.true else sympy.Not(question)
            assumptions.assume(env, condition, kind, self.source())
            if kind != "decision" and not is_inside:
                return ask()
            region.learn(condition)
        return answer


@contextlib.contextmanager
def answering(answers: OperatorAnswers) -> Iterator[None]:
    """Let tracing put its questions to ``answers``."""
    with (
        shapes.answered_by(answers),
        proxies.caching_only_if(answers.is_as_outside),
        shapes.symbols_kept_in_place(),
    ):
        yield


@contextlib.contextmanager
def retracing(program: ExportedProgram) -> Iterator[None]:
    """For passes that trace the graph again: each region has its facts, as in capture."""
    assumptions = assumptions_of(program)

    def enter(index: int) -> None:
        if assumptions.region is not assumptions.regions[index]:
            assumptions.region = assumptions.regions[index]
            proxies.forget_memos()

    assumptions.region = assumptions.root
    markers.LISTENERS.append(enter)
    try:
        with answering(OperatorAnswers(assumptions)):
            yield
    finally:
        markers.LISTENERS.pop()
        assumptions.region = assumptions.root
