"""Record a node again at other types, as where ONNX Runtime has no kernel for its own."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from opferry.graph.builder import Traced, emit, op, trace
from opferry.graph.editing import replace, respell
from opferry.ort.missing_kernels import lacks_kernel
from opferry.ort.types import formals, infer_types, schema_of, type_name

# For each type parameter in an operator's schema, such as "T", its type at one node.
Types = dict[str, ir.DataType]
_T = ir.DataType
_WIDER = {
    **dict.fromkeys((_T.BFLOAT16, _T.FLOAT16), (_T.FLOAT,)),
    **dict.fromkeys((_T.BOOL, _T.INT8, _T.UINT8, _T.INT16, _T.UINT16), (_T.INT32, _T.INT64)),
    **dict.fromkeys((_T.INT32, _T.UINT32), (_T.INT64,)),
}
# These only pick or move their inputs, so any float that holds an integer will do for it.
_PICKING = {"MaxPool", "SpaceToDepth"}
# These give the same bits whether or not the top one is read as a sign.
_SIGNLESS = {"Where", "Trilu", "NonZero", "CumSum", "Einsum", "Neg"}


def types_of(node: ir.Node, model: ir.Model) -> Types:
    pairs = (pair for pair in formals(node, schema_of(node, model)) if pair[1].isHomogeneous)
    return {formal.typeStr: x.type.dtype for x, formal in pairs if type(x.type) is ir.TensorType}


def retyped(node: ir.Node, model: ir.Model, types: Types) -> list[Traced]:
    """Record the node at ``types``, between casts from and to its own."""
    schema, own = schema_of(node, model), types_of(node, model)

    def wanted(value: ir.Value, parameters: list[Any], index: int) -> Any:
        name = parameters[min(index, len(parameters) - 1)].typeStr
        return types.get(name, value.dtype) if value.dtype == own.get(name) else value.dtype

    inputs = list(node.inputs)
    for index, value in enumerate(inputs):
        if value is not None and (dtype := wanted(value, schema.inputs, index)) != value.dtype:
            inputs[index] = cast = op.Cast(value, to=dtype)
            cast.shape = value.shape
    dtypes = [wanted(value, schema.outputs, index) for index, value in enumerate(node.outputs)]
    attributes: dict[str, Any] = dict(node.attributes)
    for name in attributes.keys() & {"dtype", "output_datatype", "to"}:
        attributes[name] = int(dtypes[0])
    if node.op_type == "ConstantOfShape" and (fill := node.attributes.get_tensor("value")):
        attributes["value"] = ir.tensor(fill.numpy().astype(dtypes[0].numpy()))
    results = emit(node.op_type, inputs, attributes, dtypes)
    for result, old in zip(results, node.outputs, strict=True):
        result.shape = old.shape
    return [new.to(old.dtype) for new, old in zip(results, node.outputs, strict=True)]


def widen_missing_types(model: ir.Model) -> None:
    """Compute a node in a wider type where ONNX or ONNX Runtime lacks its own, if nothing is lost.

    Half floats go through float32, as they do in PyTorch. Booleans and small integers go through a
    larger integer, and wrap around on the way back as they would have done. Nothing is ever
    narrowed: a float64 ``Conv`` stays as it is.
    """
    infer_types(model, is_served=lambda node: False)
    for node in list(model.graph.all_nodes()):
        if node.domain == "" and not _runs(node, model):
            _repair(node, model)


def _runs(node: ir.Node, model: ir.Model) -> bool:
    schema = schema_of(node, model)
    if schema is None or node.op_type == "Constant":
        return True
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    types = types_of(node, model)
    is_valid = all(type_name(types[name]) in allowed[name] for name in types.keys() & allowed)
    return is_valid and not lacks_kernel(node, model)


def _repair(node: ir.Node, model: ir.Model) -> None:
    first = node.inputs[0] if node.inputs else None
    identity = _IDENTITIES.get(node.op_type)
    if identity and first is not None and first.dtype and _is_whole(first.dtype):
        for new in respell(node, identity):
            if not _runs(new, model):
                _repair(new, model)
    elif node.op_type == "NonZero":
        replace(node, lambda: op.NonZero(trace(first).to(_T.BOOL)))
    else:
        for types in _candidates(node, model):
            widened = functools.partial(retyped, node, model, types)
            if replace(node, widened, only_if=lambda new: _runs(new, model)):
                break


def _candidates(node: ir.Node, model: ir.Model) -> Iterator[Types]:
    """Each way to widen the node's types, the narrowest first."""
    own = types_of(node, model)
    choices = [[dtype, *_wider(dtype, node.op_type)] for dtype in own.values()]
    for choice in itertools.islice(itertools.product(*choices), 1, None):
        yield dict(zip(own, choice, strict=True))


def _wider(dtype: ir.DataType, op_type: str) -> Sequence[ir.DataType]:
    if op_type in _PICKING and _is_whole(dtype) and dtype.bitwidth <= 32:
        return [_T.FLOAT if dtype.bitwidth <= 16 else _T.DOUBLE]
    if dtype == _T.UINT64 and op_type in _SIGNLESS:
        return [_T.INT64]
    return [] if dtype == _T.BOOL and op_type == "BitwiseNot" else _WIDER.get(dtype, [])


def _is_whole(dtype: ir.DataType) -> bool:
    return dtype == _T.BOOL or dtype.is_integer()


def _gemm(node: ir.Node, a: Traced, b: Traced, c: Traced | None = None) -> Traced:
    attributes = node.attributes
    a = op.Transpose(a) if attributes.get_int("transA") else a
    b = op.Transpose(b) if attributes.get_int("transB") else b
    product = a @ b * attributes.get_float("alpha", 1.0)
    return product if c is None else product + c * attributes.get_float("beta", 1.0)


# What these operators come to on integers and booleans.
_IDENTITIES: dict[str, Callable[..., Any]] = {
    "Relu": lambda node, x: op.Where(x > 0, x, 0),
    "Gemm": _gemm,
    **dict.fromkeys(("Floor", "Ceil", "Round"), lambda node, x: x),
    **dict.fromkeys(("IsNaN", "IsInf"), lambda node, x: ~op.Equal(x, x)),
}
