"""Make a file fail where a condition does not hold, with nodes that no optimiser removes."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir

from opferry.exporter.program.onnx_program import TOKEN
from opferry.graph.builder import DOUBLE, INT64, Traced, constant, failing_unless, op, recording
from opferry.graph.editing import ModelPass


def _after(token: ir.Value, value: ir.Value) -> Traced:
    """The value, which cannot be had before the token: that is a zero."""
    result = op.Reshape(value, op.Shape(value) + token)
    result.type, result.shape = value.type, value.shape
    return result


def _fit(nodes: list[ir.Node], model: ir.Model) -> None:
    """To a model of any opset, whose names are settled."""
    for node in nodes:
        node.outputs[0].name = f"opferry.condition_{len(model.graph)}_{nodes.index(node)}"
        known = onnx.defs.get_schema(node.op_type, model.opset_imports[""]).attributes
        for name in node.attributes.keys() - known.keys():
            del node.attributes[name]


class EnforceRequirements(ModelPass):
    """The first output waits for the token that the model's own checks hand on."""

    def rewrite(self, model: ir.Model) -> None:
        outputs = model.graph.outputs
        if outputs and outputs[-1].name == TOKEN:
            token, first = outputs.pop(), outputs[0]
            with recording() as nodes:
                outputs[0] = _after(token, first)
            _fit(nodes, model)
            model.graph.extend(nodes)
            if not first.is_graph_input() and not first.is_initializer():
                outputs[0].name, first.name = first.name, outputs[0].name


def _floor_division(a: Traced, b: Traced) -> Traced:
    return (a - op.Mod(a, b)) / b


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
    "Equality": op.Equal,
    "Unequality": lambda a, b: ~op.Equal(a, b),
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
    "LessThan": lambda a, b: ~(a > b),
    "GreaterThan": lambda a, b: ~(a < b),
    "Abs": abs,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), _floor_division),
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
    """The inputs wait for the conditions, by their messages. ``axes`` finds each symbol."""
    inputs = list(model.graph.inputs)
    places = {axes[symbol][0] for each in conditions.values() for symbol in each.free_symbols}
    uses = {inputs[place]: list(inputs[place].uses()) for place in sorted(places)}

    @functools.cache
    def computed(formula: Any) -> Traced:
        if formula.is_Symbol:
            place, axis = axes[formula]
            return op.Gather(op.Shape(inputs[place]), axis)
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
        checked = {value: _after(token, value) for value in uses}
    _fit(nodes, model)
    model.graph.insert_before(model.graph[0], nodes)
    for value, users in uses.items():
        for node, place in users:
            node.replace_input_with(place, checked[value])
    if not any(uses.values()):  # Nothing reads those inputs, as when only their sizes mattered.
        token.name = TOKEN
        model.graph.outputs.append(token)
        EnforceRequirements()(model)
