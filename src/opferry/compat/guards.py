"""The conditions on input sizes that an ``ExportedProgram`` checks before it runs."""

import ast
import copy
import functools
import inspect
import itertools
import operator
import re
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram, _unlift
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions

from opferry.compat.shapes import Formula, ShapeEnv

_MEANINGS: dict[object, Any] = {
    **{
        ast.Add: operator.add,
        ast.Sub: operator.sub,
        ast.Mult: operator.mul,
        ast.USub: operator.neg,
    },
    **{ast.FloorDiv: functions.FloorDiv, ast.Mod: functions.PythonMod, ast.Pow: sympy.Pow},
    **{
        ast.Eq: sympy.Eq,
        ast.NotEq: sympy.Ne,
        ast.Lt: sympy.Lt,
        ast.LtE: sympy.Le,
        ast.Gt: sympy.Gt,
    },
    **{ast.GtE: sympy.Ge, ast.And: sympy.And, ast.Or: sympy.Or, ast.Not: sympy.Not},
    **{
        ast.Div: functions.FloatTrueDiv,
        "min": functions.Min,
        "max": functions.Max,
        "abs": sympy.Abs,
    },
    **{"floor": functions.FloorToInt, "ceil": functions.CeilToInt, "trunc": functions.TruncToInt},
    **dict.fromkeys(("float", "sym_float"), functions.ToFloat),
}


def axis_symbol(place: int, axis: int) -> Formula:
    """The length of an axis of the input at this place among those of the ONNX model."""
    return sympy.Symbol(f"axis_{place}_{axis}", integer=True)


def _formula(node: ast.expr) -> Formula:
    """A guard comes from a file, so it is read, and never run."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return sympy.Number(number)
        case ast.Name(id=name):
            return axis_symbol(*map(int, name.split("_")[1:]))
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return _MEANINGS[type(sign)](_formula(left), _formula(right))
        case ast.BoolOp(sign, operands):
            return _MEANINGS[type(sign)](*map(_formula, operands))
        case ast.UnaryOp(sign, operand):
            return _MEANINGS[type(sign)](_formula(operand))
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), operands) if name in _MEANINGS:
            return _MEANINGS[name](*map(_formula, operands))
    raise ValueError(f"The program has a guard that no file can enforce: {ast.unparse(node)}.")


def on_axes(program: ExportedProgram) -> list[Formula]:
    """All its conditions on dynamic axes, in terms of ``axis_symbol``."""
    names = program.graph_signature.user_inputs
    specs = [s for s in program.graph_signature.input_specs if s.kind.name == "USER_INPUT"]
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    inputs = [nodes[spec.arg.name] for spec in specs]
    if not program.range_constraints or not program.example_inputs:
        return []
    signature = inspect.signature(program.module(check_guards=False).forward)
    paths = _unlift._get_input_paths(program.example_inputs, signature)
    codes = program._guards_code + _unlift._get_input_guards_for_graph(
        inputs, program.range_constraints, paths
    )
    carried = [(p, n.meta["val"]) for p, n in zip(paths, inputs, strict=True) if n.name in names]
    sizes = {
        f"L{pytree.keystr(path)}.size()[{axis}]": size
        if isinstance(size, int)
        else axis_symbol(place, axis)
        for place, (path, value) in enumerate(carried)
        for axis, size in enumerate(getattr(value, "shape", ()))
    }
    spell = lambda code, pair: code.replace(pair[0], str(pair[1]))  # noqa: E731
    codes = [functools.reduce(spell, sizes.items(), code) for code in codes]
    # The others are about strides, or about inputs that are constants in the file.
    wanted = (code for code in codes if "axis_" in code and not re.search(r"\bL\[", code))
    return [_formula(ast.parse(code, mode="eval").body) for code in wanted]


def noted_by(env: ShapeEnv) -> list[Formula]:
    """The conditions on input sizes that tracing has relied on."""
    noted: list[Any] = [*itertools.chain(*env.deferred_runtime_asserts.values()), *env.guards]
    return [each.expr for each in noted if each.expr.free_symbols <= env.backed_var_to_val.keys()]


def with_copied_graph(program: ExportedProgram) -> ExportedProgram:
    """A program with the same weights, whose graph may be changed."""
    new, module = copy.copy(program), program.graph_module
    new._graph_module = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    new._graph_module.meta.update(module.meta)
    return new
