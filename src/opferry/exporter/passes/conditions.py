"""Make a file fail where a condition does not hold, with nodes that no optimiser removes."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from opferry.exporter.passes.old_opsets import lower_nodes
from opferry.exporter.program.onnx_program import TOKEN
from opferry.graph.builder import (
    DOUBLE,
    INT64,
    Traced,
    after,
    constant,
    failing_unless,
    floor_divided,
    op,
    recording,
    trace,
)
from opferry.graph.editing import give_free_name, node_pass, replace, typical_size


def wait_for(token: ir.Value, checks: list[ir.Node], graph: ir.Graph) -> list[ir.Node]:
    """Append the checks to the graph, and tie its smallest output to their token.

    A runtime computes all outputs in a run, so one copy of one output is the whole cost, and the
    patterns that other tools look for stay whole. Returns the nodes that were added.
    """
    results = (value for value in graph.outputs if value.name != TOKEN)
    old = min(results, key=lambda value: (value.is_graph_input(), typical_size(value)))
    with recording() as tie:
        new = after(token, old)
    # Of the inputs of a node, ONNX Runtime computes the later one first. So the checks come before
    # the model, and a failed one gives its message before another node can fail.
    nodes = [*tie[:2], *checks, *tie[2:]]
    taken = {value.name for node in graph.all_nodes() for value in node.outputs}
    for place, node in enumerate(nodes):
        node.outputs[0].name = f"opferry.after_{old.name}_{place}"
        give_free_name(node.outputs[0], taken)
    graph.extend(nodes)
    graph.outputs[graph.outputs.index(old)] = new
    if not old.is_graph_input():
        old.name, new.name = new.name, old.name
    return nodes


def enforce_requirements(model: ir.Model) -> None:
    """An output waits for the token that the model's own checks hand on."""
    outputs = model.graph.outputs
    if outputs and outputs[-1].name == TOKEN:
        wait_for(outputs.pop(), [], model.graph)


def _differ(a: Traced, b: Traced) -> Traced:
    return (a < b) | (a > b)


@node_pass("Equal")
def compare_sizes_by_order(node: ir.Node) -> None:
    """Write ``==`` on two integers with ``<`` and ``>``.

    onnxslim replaces an ``Equal`` of sizes with a constant, by whether their names are the same.
    """
    if all(x and x.dtype == INT64 and typical_size(x) == 1 for x in node.inputs):
        replace(node, lambda: ~_differ(*trace(node.inputs)))


def _of_floats(function: Callable[..., Traced], result: Any = DOUBLE) -> Callable[..., Traced]:
    return lambda *values: function(*(value.to(DOUBLE) for value in values)).to(result)


def _folded(function: Callable[..., Traced]) -> Callable[..., Traced]:
    return lambda *values: functools.reduce(function, values)


# By the name of the class in sympy or PyTorch. They use only what every opset has.
_FORMULAS: dict[str, Callable[..., Traced]] = {
    "Add": _folded(operator.add),
    "Mul": _folded(operator.mul),
    "Max": _folded(lambda a, b: op.Where(a < b, b, a)),
    "Min": _folded(lambda a, b: op.Where(a < b, a, b)),
    "And": _folded(operator.and_),
    "Or": _folded(operator.or_),
    "Not": operator.invert,
    "Equality": lambda a, b: ~_differ(a, b),
    "Unequality": _differ,
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
    "LessThan": lambda a, b: ~(a > b),
    "GreaterThan": lambda a, b: ~(a < b),
    "Abs": abs,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), floor_divided),
    **dict.fromkeys(("Mod", "PythonMod"), op.Mod),
    **dict.fromkeys(("Pow", "PowByNatural"), _of_floats(op.Pow, INT64)),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), _of_floats(operator.truediv)),
    "FloatPow": _of_floats(op.Pow),
    "OpaqueUnaryFn_sqrt": _of_floats(op.Sqrt),
    "ToFloat": _of_floats(op.Identity),
    "TruncToInt": _of_floats(op.Identity, INT64),
    "FloorToInt": _of_floats(op.Floor, INT64),
    "CeilToInt": _of_floats(op.Ceil, INT64),
    "RoundToInt": _of_floats(op.Round, INT64),
}


def can_enforce(condition: Any) -> bool:
    is_known = condition.is_Atom or type(condition).__name__ in _FORMULAS
    return is_known and all(map(can_enforce, condition.args))


def enforce(model: ir.Model, conditions: dict[str, Any], axes: dict[Any, tuple[int, int]]) -> None:
    """Make a run fail unless the conditions, by their messages, hold. ``axes`` finds a symbol."""
    inputs = list(model.graph.inputs)

    @functools.cache
    def computed(formula: Any) -> Traced:
        if formula.is_Symbol:
            place, axis = axes[formula]
            return op.Shape(inputs[place], start=axis, end=axis + 1)
        if formula.is_Atom:
            return constant(int(formula) if formula.is_Integer else float(formula))
        values = [computed(each) for each in formula.args]
        if any(value.dtype == DOUBLE for value in values):
            values = [value.to(DOUBLE) for value in values]
        return _FORMULAS[type(formula).__name__](*values)

    with recording() as nodes:
        token = constant([0])
        for message, condition in conditions.items():
            token = failing_unless(computed(condition), token, message)
    lower_nodes(wait_for(token, nodes, model.graph), model.opset_imports[""])
