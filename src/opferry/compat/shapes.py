"""PyTorch's algebra of sizes: the ``ShapeEnv``, and the questions that tracing puts to it."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, Protocol, TypeAlias

import sympy
import torch
from torch._export import utils as export_utils
from torch._subclasses import fake_impls
from torch.export import exported_program
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.sym_node import wrap_node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.onnx._internal.fx.passes import type_promotion
from torch.utils._sympy import functions
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.solve import try_solve
from torch.utils._sympy.value_ranges import ValueRanges

from opferry.compat.patching import patched

__all__ = ["Mod", "ShapeEnv"]

#: An expression or a condition in sympy.
Formula: TypeAlias = sympy.Basic
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
DIVISIONS = (FloorDiv, Mod, PythonMod)
_MOST_PARTS, _MOST_VALUES = 12, 4


class Answers(Protocol):
    """Stands between tracing and the ``ShapeEnv``. ``ask`` puts the question to the latter."""

    def value(self, env: ShapeEnv, question: Formula, ask: Callable[[], Any], symbolic: Any) -> Any:
        """Tracing cannot go on without the value of the expression, which ``symbolic()`` gives."""

    def expect(self, env: ShapeEnv, condition: Formula, ask: Callable[[], bool]) -> bool:
        """An operator fails unless the condition holds."""

    def known(self, env: ShapeEnv, question: Formula) -> Any:
        """The value of the expression if it is certain, or else ``None``."""

    def may_have_example_sizes(self, env: ShapeEnv) -> bool:
        """Whether the example's sizes can reach the code that is being traced."""

    def on_other_sizes(self, env: ShapeEnv, question: Formula) -> Any:
        """The value of the expression at some sizes that can reach that code, or ``None``."""


@contextlib.contextmanager
def answered_by(answers: Answers) -> Iterator[None]:
    evaluate, defer = ShapeEnv.evaluate_sym_node, ShapeEnv.guard_or_defer_runtime_assert
    disproves, guard_or = symbolic_shapes._sym_node_hint_disproves, symbolic_shapes._guard_or
    clamp = fake_impls._compute_slice_index
    asking: list[Any] = []

    def ask(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        asking.append(function)
        try:
            return function(*args, **kwargs)
        finally:
            asking.pop()

    def value(
        env: ShapeEnv, node: Any, size_oblivious: bool = False, fallback_value: Any = None
    ) -> Any:
        original = functools.partial(ask, evaluate, env, node, size_oblivious, fallback_value)
        if not node.expr.free_symbols or fallback_value is not None or env._suppress_guards_tls():
            return original()
        return answers.value(env, node.expr, original, lambda: wrap_node(node))

    def expect(env: ShapeEnv, condition: Formula, *args: Any, **kwargs: Any) -> bool:
        original = functools.partial(ask, defer, env, condition, *args, **kwargs)
        if asking or not condition.free_symbols or env._suppress_guards_tls():
            return original()
        return answers.expect(env, condition, original)

    def known(condition: torch.SymBool) -> bool | None:
        try:
            answer = answers.known(condition.node.shape_env, condition.node.expr)
        except Exception:
            return None  # As the original does, when sympy cannot simplify.
        return None if answer is None else bool(answer)

    def is_disproved(node: Any, target: bool) -> bool:
        if node._hint is not None and answers.may_have_example_sizes(node.shape_env):
            return disproves(node, target)
        return answers.on_other_sizes(node.shape_env, node.expr) is sympy.sympify(not target)

    def clamped(size: Any, index: Any) -> Any:
        """With ``None``, the slice's size gets a new symbol, and formulas stop growing."""
        bound: Any = clamp(size, index)
        is_new = isinstance(bound, torch.SymInt) and bound is not size and bound is not index
        return None if is_new and bound.node._hint is None and is_long(bound.node.expr) else bound

    def unless_proved(condition: bool | torch.SymBool, default: bool) -> bool:
        # The example is a counter-example to the other answer, which spares sympy its work.
        if isinstance(condition, torch.SymBool) and is_disproved(condition.node, not default):
            return default
        return guard_or(condition, default)

    with (
        patched(symbolic_shapes, "_guard_or", unless_proved),
        patched(ShapeEnv, "evaluate_sym_node", value),
        patched(ShapeEnv, "guard_or_defer_runtime_assert", expect),
        patched(symbolic_shapes, "_static_eval_sym_bool", known),
        patched(symbolic_shapes, "_sym_node_hint_disproves", is_disproved),
        patched(fake_impls, "_compute_slice_index", clamped),
    ):
        yield


@contextlib.contextmanager
def symbols_kept_in_place() -> Iterator[None]:
    """Let no pass move a size out of its branch, or give it a new symbol."""
    interpreter: Any = type_promotion._TypePromotionInterpreter
    rename, rebind = ShapeEnv._rename_unbacked_to, symbolic_shapes.rebind_unbacked

    def rebind_unless_formula(env: ShapeEnv, node: torch.fx.Node, result: Any) -> None:
        """A second tracing may find a formula for a slice's size, where the first had a symbol."""
        is_slice = node.target is torch.ops.aten.slice.Tensor
        with contextlib.suppress(*[AssertionError] * is_slice):
            rebind(env, node, result)

    def rename_or_equate(env: ShapeEnv, new: Any, old: Any) -> None:
        """A second tracing may find one symbol for two readings of a tensor's value."""
        earlier = env.unbacked_renamings.get(new)
        if earlier is None:
            rename(env, new, old)
        elif env.replace(old) != env.replace(earlier):
            env._set_replacement(old, earlier, "the same value")

    def promote(self: Any, node: torch.fx.Node) -> Any:
        """The original goes on to trace each node again, which only a promoted one needs."""
        with self._set_current_node(node):
            if rule := type_promotion.get_type_promotion_rule(node, self.type_promotion_table):
                self._maybe_promote_node(node, rule)
        is_known = node.op == "call_function" and node.meta.get("val") is not None
        return node.meta["val"] if is_known else torch.fx.Interpreter.run_node(self, node)

    with (
        patched(export_utils, "insert_deferred_runtime_asserts", lambda *args, **kwargs: None),
        patched(exported_program, "insert_deferred_runtime_asserts", lambda *args, **kwargs: None),
        patched(interpreter, "run_node", promote),
        patched(ShapeEnv, "_rename_unbacked_to", rename_or_equate),
        patched(symbolic_shapes, "rebind_unbacked", rebind_unless_formula),
    ):
        yield


def _cancelled(quotient: Formula) -> Formula:
    expanded = sympy.expand_mul(quotient, deep=False)
    return expanded if expanded.is_integer else sympy.simplify(quotient)


def quick_floor_division() -> contextlib.AbstractContextManager[None]:
    """PyTorch calls ``sympy.simplify``, which is slow, only to cancel a common factor."""
    return patched(functions, "sympy", SimpleNamespace(**vars(sympy) | {"simplify": _cancelled}))


def is_long(formula: Formula, most_parts: int = _MOST_PARTS) -> bool:
    """Whether the formula has so many parts that sympy is slow on whatever is built from it."""
    return any(True for _ in itertools.islice(sympy.preorder_traversal(formula), most_parts, None))


def expression(value: Any) -> Any:
    """A Python number, or a symbolic one, in sympy."""
    return value.node.expr if isinstance(value, SYMBOLIC) else sympy.sympify(value)


def has_division(number: Any) -> bool:
    return expression(number).has(*DIVISIONS)


def symbols_in(values: Sequence[Any]) -> set[Any]:
    """Of numbers, and of the sizes of tensors."""
    numbers = (n for x in values for n in (x.shape if isinstance(x, torch.Tensor) else [x]))
    return {s for n in numbers if isinstance(n, SYMBOLIC) for s in n.node.expr.free_symbols}


def first_expression(size: Any) -> Any:
    """The size as it was made, before tracing found it equal to another."""
    return size.node._expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)


def example_sizes(env: ShapeEnv) -> dict[Any, Any]:
    """The value of each symbol that stands for a size of an input. Others depend on data."""
    return env.backed_var_to_val


def example_value(number: Any) -> Any:
    """Of a symbolic number, and anything else as it is. A symbol from the data counts as 3."""
    if not isinstance(number, SYMBOLIC):
        return number
    value = number.node.expr.xreplace(example_sizes(number.node.shape_env))
    return number.node.pytype(value.xreplace(dict.fromkeys(value.free_symbols, sympy.Integer(3))))


def certain_value(env: ShapeEnv, question: Formula, facts: Sequence[Formula] = ()) -> Any:
    """The value of the expression wherever the facts hold, or ``None`` if it varies."""
    if (quick := env._maybe_fast_eval_comparison(question)) is not None:
        return quick
    answer = env._maybe_evaluate_static(question)
    if answer is not None or not facts:
        return answer
    symbols = question.free_symbols
    facts = [env.replace(fact) for fact in facts]
    facts = [fact for fact in facts if fact.is_Relational and fact.free_symbols & symbols]
    if not facts:
        return None
    answer = env._maybe_evaluate_static(question, axioms=tuple(facts))
    if answer is not None:
        return answer
    for fact in facts:
        for symbol in sorted(fact.free_symbols & symbols, key=str, reverse=True):
            if isinstance(fact, sympy.Eq) and symbol in fact.args:
                other = fact.rhs if fact.lhs == symbol else fact.lhs
                if symbol not in other.free_symbols:
                    rest = [each.xreplace({symbol: other}) for each in facts if each is not fact]
                    return certain_value(env, question.xreplace({symbol: other}), rest)
    ranges = tuple((symbol, range_of(env, symbol, facts)) for symbol in sorted(symbols, key=str))
    fixed = {symbol: each.lower for symbol, each in ranges if each.is_singleton()}
    return env._maybe_evaluate_static(question.xreplace(fixed), var_to_range=ranges)


@functools.lru_cache(maxsize=20_000)
def symbols_of(formula: Formula) -> tuple[Any, ...]:
    """Its free symbols, in an order that is the same in every run."""
    return tuple(sorted(formula.free_symbols, key=str))


def axioms_about(env: ShapeEnv, question: Formula) -> list[tuple[Formula, Formula]]:
    """The conditions on its symbols alone whose truth tracing knows, each with that truth."""
    symbols = set(symbols_of(question))
    return [pair for pair in env.axioms.items() if symbols.issuperset(symbols_of(pair[0]))]


def range_of(env: ShapeEnv, symbol: Formula, facts: Sequence[Formula] = ()) -> Any:
    """The ``lower`` and ``upper`` bound of a symbol."""
    allowed = env.var_to_range[symbol]
    lower, upper = allowed.lower, allowed.upper
    for fact in facts if symbol.is_integer else ():
        solved = hasattr(fact, "rel_op") and symbol in fact.free_symbols and try_solve(fact, symbol)
        if not solved or not solved[1].is_integer:
            continue
        relation, bound = solved[0].rel_op, env.bound_sympy(solved[1])
        if relation in (">", ">=", "=="):
            lower = max(lower, bound.lower + int(relation == ">"))
        if relation in ("<", "<=", "=="):
            upper = min(upper, bound.upper - int(relation == "<"))
        if relation == "!=" and bound.is_singleton():
            lower, upper = lower + int(lower == bound.lower), upper - int(upper == bound.upper)
    return ValueRanges(lower, upper) if lower <= upper else allowed


def few_values(env: ShapeEnv, number: Formula) -> range:
    """All values of an integer such as ``n % 2``, or none if it may have many."""
    bounds = env.bound_sympy(number)
    is_narrow = bounds.is_int and all(each.is_Integer for each in (bounds.lower, bounds.upper))
    values = range(bounds.lower, bounds.upper + 1) if is_narrow else range(0)
    return range(0) if values[_MOST_VALUES:] else values


def interpret(question: Formula, values: dict[Any, Any]) -> Any:
    """Compute the expression with Python's operators on the values of its symbols."""
    return sympy_interp(PythonReferenceAnalysis, values, question)


def needed_symbols(error: BaseException) -> set[Any]:
    """The symbols whose value tracing lacked, if that is the error."""
    is_that = isinstance(error, symbolic_shapes.GuardOnDataDependentSymNode)
    return set(error.cond.free_symbols) if is_that else set()  # type: ignore[attr-defined]


def narrow_range(number: torch.SymFloat, lowest: float, highest: float) -> None:
    """Tell tracing the bounds of a float that depends on data."""
    bounds = ValueRanges(sympy.Float(lowest), sympy.Float(highest))
    number.node.shape_env.var_to_range[number.node.expr] = bounds


def as_python(formula: Formula, names: dict[Any, str]) -> str:
    text = PythonPrinter().doprint(formula)
    by_name = {str(symbol): name for symbol, name in names.items() if symbol.is_Symbol}
    return re.sub(r"\w+", lambda word: by_name.get(word[0], word[0]), text)
