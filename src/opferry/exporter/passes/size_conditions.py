"""Make a file refuse the input sizes that it is not proved to be right for."""

from collections.abc import Iterator

import onnx_ir as ir
import sympy
import torch
from torch.export import ExportedProgram

from opferry.comparing.report import Caution, Finding, Report
from opferry.compat import shapes
from opferry.compat.guards import axis_symbol
from opferry.compat.operators import call_nodes
from opferry.compat.shapes import Formula, ShapeEnv
from opferry.exporter.diagnostics import advice
from opferry.exporter.passes.conditions import can_enforce, enforce
from opferry.exporter.program.assumptions import Assumption, assumptions_of, env_of
from opferry.exporter.program.solving import grows, value_at

_MOST_SIZES = 64


def _never_broadcasts(condition: Formula) -> bool:
    """Prove that two growing sizes are equal wherever one is 1, by counting up past that."""
    if not isinstance(condition, sympy.Eq) or len(condition.free_symbols) != 1:
        return False
    for size in range(1, _MOST_SIZES) if all(map(grows, condition.args)) else ():
        a, b = (
            value_at(side, dict.fromkeys(condition.free_symbols, size)) for side in condition.args
        )
        if a != b and 1 in (a, b):
            return False
        if a > 1 and b > 1:
            return True
    return False


def _unproved(program: ExportedProgram, env: ShapeEnv) -> Iterator[Assumption]:
    """The assumptions without which the file might give another answer than PyTorch."""
    assumptions = assumptions_of(program)
    numbers = [node.meta.get("val") for node in call_nodes(program)]
    in_graph = shapes.symbols_in([each for each in numbers if not torch.is_tensor(each)])
    used = {s for each in assumptions.read_sizes | in_graph for s in env.replace(each).free_symbols}
    for each in assumptions.on_sizes.values():
        if each.kind == "broadcast":
            # ONNX broadcasts as PyTorch does, so only a size that is used as a number goes wrong.
            symbols = {s for x in each.condition.free_symbols for s in env.replace(x).free_symbols}
            if symbols & used and not _never_broadcasts(each.condition):
                yield each
        elif each.kind != "need":
            yield each
    yield from (Assumption(each, "check", "") for each in assumptions.on_axes)


def _axes(model: ir.Model) -> dict[Formula, tuple[int, int]]:
    """For each symbol, an input and an axis that has it as its length."""
    axes: dict[Formula, tuple[int, int]] = {}
    for place, value in enumerate(model.graph.inputs):
        traced = value.meta["node"].meta.get("val") if "node" in value.meta else None
        for axis, size in enumerate(getattr(traced, "shape", ())):
            for symbol in (shapes.first_expression(size), axis_symbol(place, axis)):
                axes.setdefault(symbol, (place, axis))
    return axes


def enforce_assumptions(program: ExportedProgram, model: ir.Model, report: Report) -> None:
    """Add a condition for each assumption, and warn of those that rule out sizes PyTorch takes."""
    if (env := env_of(program)) is None:
        return
    axes, inputs = _axes(model), list(model.graph.inputs)
    sizes = {s: inputs[place].shape[axis] for s, (place, axis) in axes.items()}  # type: ignore[index]
    fixed = {s: sympy.Integer(size) for s, size in sizes.items() if isinstance(size, int)}
    # Tracing also gives symbols to a few constants.
    given = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    free = axes.keys() | shapes.symbols_in(list(given))
    fixed |= {s: size for s, size in shapes.example_sizes(env).items() if s not in free}
    names = {s: f"{inputs[place].name}.shape[{axis}]" for s, (place, axis) in axes.items()}
    conditions, narrowing = {}, []
    for each in _unproved(program, env):
        if (formula := each.formula.xreplace(fixed)) is sympy.true:
            continue
        # An axis goes by the reader's name for it, unless that name is what ties it to another.
        chosen = {s: str(sizes[s]) for s in formula.free_symbols & sizes.keys()}
        is_named = len(set(chosen.values())) == len(chosen) and not any(
            map(_is_generated, chosen.values())
        )
        text = shapes.as_python(formula, chosen if is_named else names)
        text += f" ({each.source})" * bool(each.source)
        if not can_enforce(formula) or not formula.free_symbols <= axes.keys():
            message = f"The model is exported for sizes where {text}, which no file can enforce."
            report.findings.append(
                Finding("capture", "", each.source, message, advice.SIZE_IN_PYTHON)
            )
            continue
        conditions[f"opferry: the model needs {text}"] = formula
        narrowing += [text] * (each.kind == "decision")
    if conditions:
        enforce(model, conditions, axes)
    if narrowing:
        where = " and ".join(dict.fromkeys(narrowing))
        reasons = "".join(f" {each}" for each in assumptions_of(program).setbacks[-1:])
        note = f"The file supports only input sizes where {where}, and raises an error on others."
        report.notes.append(Caution(note + reasons))


def _is_generated(name: str) -> bool:
    return not name.isidentifier() or (name[0] == "s" and name[1:].isdigit())
