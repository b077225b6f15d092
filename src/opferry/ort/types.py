"""Give every value of a model a type, as ONNX Runtime demands around a custom node."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxruntime.capi import _pybind_state as ort_internals

#: The types whose elements are real numbers or booleans of whole bytes.
PLAIN_TYPES = [t for t in ir.DataType if t.is_integer() or t.is_floating_point()]
PLAIN_TYPES = [ir.DataType.BOOL, *(dtype for dtype in PLAIN_TYPES if dtype.bitwidth >= 8)]


# ONNX's data propagation takes an empty slice of a shape for all of it, which ORT trusts.
infer_shapes = passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)


@functools.cache
def schemas() -> dict[tuple[str, str], list[Any]]:
    """The schemas of the operators that ONNX Runtime knows, the newest version first."""
    found: dict[tuple[str, str], list[Any]] = {}
    for schema in sorted(ort_internals.get_all_operator_schema(), key=lambda s: -s.since_version):
        found.setdefault((schema.domain, schema.name), []).append(schema)
    return found


def schema_of(node: ir.Node, model: ir.Model) -> Any:
    version = model.opset_imports.get(node.domain, 0)
    versions = schemas().get((node.domain, node.op_type), ())
    return next((schema for schema in versions if schema.since_version <= version), None)


def formals(node: ir.Node, schema: Any) -> Iterator[tuple[ir.Value, Any]]:
    """Pair the node's inputs and outputs with their formal parameters in the schema."""
    for values, parameters in ((node.inputs, schema.inputs), (node.outputs, schema.outputs)):
        for index, value in enumerate(values if parameters else ()):
            if value is not None and value.name:
                yield value, parameters[min(index, len(parameters) - 1)]


def type_name(dtype: ir.DataType) -> str:
    return f"tensor({dtype.name.lower()})"


def inline_functions(model: ir.Model, keep: Callable[[ir.Function], bool]) -> None:
    """Inline local functions, so that each node has one set of types and attributes."""
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    if not model.functions:
        return
    for function in model.functions.values():
        # A valid function means the same under the model's opsets, but the inliner wants equality.
        for domain, version in list(function.opset_imports.items()):
            del function.opset_imports[domain]
            domain = "" if domain == "ai.onnx" else domain
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
        # The inliner would rename the caller's value if a function returned it as it is.
        for index, output in enumerate(function.outputs):
            if output.producer() is None or output in function.outputs[:index]:
                function.append(identity := ir.node("Identity", [output]))
                function.outputs[index] = identity.outputs[0]
    passes.InlinePass(lambda f: not keep(f) and (f.domain, f.name) not in schemas())(model)
    passes.RemoveUnusedFunctionsPass()(model)
    passes.NameFixPass()(model)


def infer_types(model: ir.Model, is_served: Callable[[ir.Node], bool]) -> set[ir.Value]:
    """Fill in types and shapes. Return the values whose type had to be guessed.

    Nothing says what a custom node returns unless the model declares it. Such an output takes the
    type that the standard nodes around it force, and failing that the type of the first input.
    """
    nodes = list(model.graph.all_nodes())
    for node in nodes:
        model.opset_imports.setdefault(node.domain, 1)
    guessed: set[ir.Value] = set()
    while any(_untyped(node) for node in nodes):
        infer_shapes(model)
        progress = False
        for node in nodes:
            for value in _untyped(node):
                if is_served(node):
                    if (dtype := _guess(value, node, model)) is not None:
                        value.dtype, progress = dtype, True
                        guessed.add(value)
                # ONNX infers nothing for ORT's own operators, but a schema may leave no choice.
                elif node.domain == "com.microsoft" and len(only := _allowed(value, model)) == 1:
                    value.dtype, progress = only[0], True
        if not progress:
            break
    return guessed


def _untyped(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.outputs if value.name and value.type is None]


def _guess(value: ir.Value, node: ir.Node, model: ir.Model) -> ir.DataType | None:
    allowed = _allowed(value, model)
    first = next((x for x in node.inputs if x is not None), None)
    like = _allowed(first, model) if first is not None else []
    usual = [ir.DataType.FLOAT, ir.DataType.INT64]
    if len(allowed) != 1 and len(like) > 1 and first is not None and first.producer() is not None:
        # The input's own type is still open. The next round of inference may settle it.
        return None
    return next((d for d in (*like[:1], *usual, *allowed) if d in allowed), None)


def _allowed(start: ir.Value, model: ir.Model) -> list[ir.DataType]:
    """The types left for a value by the schemas that tie it to other values."""
    allowed: list[ir.DataType] = [dtype for dtype in ir.DataType if dtype != ir.DataType.UNDEFINED]
    group = [start]
    for value in group:
        if isinstance(value.type, ir.TensorType):
            return [value.type.dtype]
        for node in (value.producer(), *value.consumers()):
            if node is None or (schema := schema_of(node, model)) is None:
                continue
            pairs = list(formals(node, schema))
            for formal in (f for v, f in pairs if v is value and f.isHomogeneous):
                choices = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
                names = choices.get(formal.typeStr, [formal.typeStr])
                allowed = [dtype for dtype in allowed if type_name(dtype) in names]
                group += {v for v, f in pairs if f.typeStr == formal.typeStr and v not in group}
    return allowed


def named_values(node: ir.Node) -> list[ir.Value]:
    """Its inputs and outputs that are not left out."""
    return [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
