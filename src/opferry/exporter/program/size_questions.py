"""Answer the questions that operators ask about sizes, and note what each answer assumes."""

import contextlib
from collections.abc import Callable, Iterator

import sympy
import torch
from torch.export import ExportedProgram

from opferry.compat import askers, proxies, shapes
from opferry.compat.operators import pytree
from opferry.compat.patching import holding
from opferry.compat.shapes import Formula, ShapeEnv
from opferry.exporter.diagnostics import origin
from opferry.exporter.diagnostics.origin import Site
from opferry.exporter.diagnostics.source_code import only_checks
from opferry.exporter.program import markers
from opferry.exporter.program.assumptions import Assumptions, Kind, assumptions_of
from opferry.exporter.program.solving import grows, holds, value_at

#: Put a question to PyTorch's own algebra, and give that question as a traced value.
Ask = Callable[[], Formula]
Symbolic = Callable[[], torch.SymBool]
_LARGE = 1 << 20


def is_condition(question: Formula) -> bool:
    """Whether the expression is true or false, and no number."""
    return isinstance(question, sympy.logic.boolalg.Boolean) and not question.is_Symbol


def _is_general_path(question: Formula, answer: bool) -> bool:
    """Whether the question singles out sizes of 0 or 1, and the answer is that for larger ones.

    PyTorch writes its operators so that this path serves every size, and all its tracing of dynamic
    sizes rests on that. The exceptions are ``squeeze`` and broadcasting, which are handled apart.
    """
    for relation in question.atoms(sympy.Rel):
        size, bound = relation.args[::-1] if relation.lhs.is_number else relation.args
        if bound not in (0, 1) or not grows(size):
            return False
    return holds(question, dict.fromkeys(question.free_symbols, _LARGE)) == answer


class OperatorAnswers:
    """An answer is proved, or decides only the layout in memory, or is enforced."""

    def __init__(self, assumptions: Assumptions) -> None:
        self.assumptions = assumptions

    def trusts_example(self) -> bool:
        return self.assumptions.region is self.assumptions.root

    def may_have_example_sizes(self, env: ShapeEnv) -> bool:
        sizes = shapes.example_sizes(env).keys()
        return not any(fact.free_symbols & sizes for fact in self.assumptions.region.all_facts())

    def on_other_sizes(self, env: ShapeEnv, question: Formula) -> Formula | None:
        return self.assumptions.region.sample(env, question)

    def is_as_outside(self, env: ShapeEnv, arguments: object) -> bool:
        """Whether an operator gets the same answers about these here as outside every block."""
        if self.trusts_example():
            return True
        symbols = shapes.symbols_in(pytree.tree_leaves(arguments))
        return symbols <= shapes.example_sizes(env).keys() and self.may_have_example_sizes(env)

    def known(self, env: ShapeEnv, question: Formula) -> Formula | None:
        return self.assumptions.region.known(env, question)

    def expect(self, env: ShapeEnv, condition: Formula, ask: Callable[[], bool]) -> bool:
        is_of_sizes = condition.free_symbols <= shapes.example_sizes(env).keys()
        is_slow = not is_of_sizes and shapes.is_long(condition)
        is_doubtful = is_slow and self.on_other_sizes(env, condition) is sympy.false
        if not is_doubtful and (known := self.known(env, condition)) is not None:
            return bool(known)
        if is_of_sizes:
            self.assumptions.assume(env, condition, self.kind_of_need(condition), self.source())
        if self.trusts_example() or self.is_local(condition):
            return ask()
        self.assumptions.region.learn(condition)
        return True

    def kind_of_need(self, condition: Formula) -> Kind:
        """Whether PyTorch itself needs the condition, or only tracing does."""
        return "broadcast" if condition.is_Equality and askers.is_broadcasting() else "need"

    def is_local(self, formula: Formula) -> bool:
        """Whether no other region knows any symbol of the formula."""
        return False

    def operator(self) -> str:
        """The call that the model is in, if the stack does not show it."""
        return ""

    def source(self) -> str:
        """The reader's line. After capture, it is on the node that is being traced again."""
        return (origin.being_traced() or origin.Origin()).source

    def value(self, env: ShapeEnv, question: Formula, ask: Ask, symbolic: Symbolic) -> Formula:
        is_of_sizes = question.free_symbols <= shapes.example_sizes(env).keys()
        is_of_layout = is_condition(question) and askers.decides_layout_only(self.operator())
        if is_of_layout and is_of_sizes and self.may_have_example_sizes(env):
            return value_at(question, shapes.example_sizes(env))
        if (known := self.known(env, question)) is not None:
            return known
        if not is_condition(question):
            return self.decide(env, question, ask, "decision") if is_of_sizes else ask()
        # A size that depends on data is taken for a large one.
        is_true = holds(question, self.assumptions.region.witness(env, question))
        frame = askers.asker()
        is_needed = is_true and askers.is_broadcasting()
        is_needed = is_needed or only_checks(Site(frame.f_code.co_filename, frame.f_lineno))
        if is_needed and is_of_sizes:
            return self.decide(env, question, ask, self.kind_of_need(question))
        if is_needed or is_of_layout or _is_general_path(question, is_true):
            return sympy.sympify(is_true)
        if is_of_sizes:
            return self.decide(env, question, ask, "decision")
        self.assumptions.unenforced.append((symbolic(), is_true))
        return sympy.sympify(is_true)

    def decide(self, env: ShapeEnv, question: Formula, ask: Ask, kind: Kind) -> Formula:
        """Answer as for the example, and assume that answer."""
        assumptions, region = self.assumptions, self.assumptions.region
        is_inside = is_condition(question) and not self.trusts_example()
        sizes = region.witness(env, question) if is_inside else shapes.example_sizes(env)
        answer = value_at(question, sizes)
        if not is_condition(question):
            assumptions.assume(env, sympy.Eq(question, answer), "decision", self.source())
            return ask()
        if assumptions.by_declaration(env, question) is None:
            condition = question if answer is sympy.true else sympy.Not(question)
            assumptions.assume(env, condition, kind, self.source())
            if kind != "decision" and not is_inside:
                return ask()
            region.learn(condition)
        return answer


@contextlib.contextmanager
def answering(answers: OperatorAnswers) -> Iterator[None]:
    """Let tracing put its questions to ``answers``."""
    caching = proxies.caching_only_if(answers.is_as_outside)
    with shapes.answered_by(answers), caching, shapes.symbols_kept_in_place():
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
    try:
        with holding(markers.LISTENER, enter), answering(OperatorAnswers(assumptions)):
            yield
    finally:
        assumptions.region = assumptions.root
