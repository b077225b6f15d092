"""Bring a model from opset 18 down to an older one, which onnx's own converter seldom can.

A node that the older opset lacks, or reads differently, is spelled in terms of nodes that it has.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from opferry.exporter.passes.opsets import OpsetError, oldest_format
from opferry.graph import builder
from opferry.graph.builder import DOUBLE, INT32, Traced, constant, emit, op, widened
from opferry.graph.editing import fixed_array, respell, uses_later_outputs
from opferry.ort.types import infer_shapes

_OLDEST = 7  # ONNX Runtime loads nothing older.
_ATTRIBUTE_OF_INPUT = {"constant_value": "value", "K": "k"}
# The opset that brought each value of an attribute that is itself older.
_VALUES_SINCE = {("reduction", "max"): 18, ("reduction", "min"): 18}
Test = Callable[[ir.Node], Any]
#: By operator: the opset from which it is not needed, the nodes that it is for, and the spelling.
SPELLINGS: dict[str, list[tuple[int, Test, Callable[..., Any]]]] = defaultdict(list)


def lower_opset(model: ir.Model, opset: int, or_later: bool) -> None:
    """Rewrite each node for an older opset. With ``or_later``, settle for the oldest that fits."""
    if opset >= builder.OPSET or model.opset_imports[""] > builder.OPSET:
        return  # In the second case, convert_opset had to settle for a later one.
    infer_shapes(model)
    reason = None
    while or_later and opset < builder.OPSET:
        try:
            _lower(model.clone(), opset)
            break
        except OpsetError as error:
            opset, reason = opset + 1, error
    if reason:
        reason.settle_for(opset)
    if opset < builder.OPSET:
        _lower(model, opset)


def lower_nodes(nodes: Iterable[ir.Node], opset: int) -> None:
    """Rewrite nodes of the builder's opset for another, if that is older."""
    pending = list(nodes) if opset < builder.OPSET else []
    while pending:
        node = pending.pop()
        if not node.domain and (new := _respelled(node, opset)):
            pending += new
        elif not node.domain and (missing := _fit(node, opset)):
            raise OpsetError(opset, f"which has no {node.op_type}{missing}")


def _lower(model: ir.Model, opset: int) -> None:
    if opset < _OLDEST:
        raise OpsetError(opset, f"as ONNX Runtime needs {_OLDEST} or later.")
    lower_nodes(model.graph.all_nodes(), opset)
    model.opset_imports[""] = opset  # First, since the next pass writes this opset's attributes.
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    # A runtime of that age refuses a newer file format. Version 4 lets weights be no inputs.
    model.ir_version = max(4, oldest_format(opset))


def _respelled(node: ir.Node, opset: int) -> list[ir.Node]:
    for since, applies, spell in SPELLINGS.get(node.op_type, ()):
        if opset < since and applies(node):
            return respell(node, spell)
    return []


def _fit(node: ir.Node, opset: int) -> str:
    """Adapt inputs and attributes to the older schema. Return what that lacks, if anything."""
    if not onnx.defs.has(node.op_type, opset):
        return " operator."
    old, new = (onnx.defs.get_schema(node.op_type, each) for each in (opset, builder.OPSET))
    _leave_out_defaults(node, old, new)
    for formal, value in list(zip(new.inputs, node.inputs, strict=False))[old.max_input :]:
        name = _ATTRIBUTE_OF_INPUT.get(formal.name, formal.name)
        array = fixed_array(value)
        if array is not None and name in old.attributes:
            kind = ir.AttributeType(old.attributes[name].type.value)  # type: ignore[attr-defined]
            content: Any = array.ravel().tolist() if kind == ir.AttributeType.INTS else array.item()
            if array.size:
                node.attributes[name] = ir.Attr(name, kind, content)
        elif value is not None and not (name == "steps" and np.all(array == 1)):
            return f" with a variable {formal.name!r}."
    node.resize_inputs(min(len(node.inputs), old.max_input))
    for name, attribute in node.attributes.items():
        is_text = attribute.type == ir.AttributeType.STRING
        is_newer = is_text and opset < _VALUES_SINCE.get((name, attribute.value), 0)
        if name not in old.attributes or is_newer:
            return f" with {name}={attribute.value!r}."
    allowed = {each.type_param_str: each.allowed_type_strs for each in old.type_constraints}
    for formal, value in zip(old.inputs, node.inputs, strict=False):
        if value is not None and isinstance(value.type, ir.TensorType):
            dtype = value.type.dtype.name.lower()
            if f"tensor({dtype})" not in allowed.get(formal.type_str, [formal.type_str]):
                return f" on {dtype}."
    return " without its optional inputs." if len(node.inputs) < old.min_input else ""


def _leave_out_defaults(node: ir.Node, old: onnx.defs.OpSchema, new: onnx.defs.OpSchema) -> None:
    for name in new.attributes.keys() - old.attributes.keys():
        default = new.attributes[name].default_value
        # A Reshape for which allowzero matters has been respelled.
        is_harmless = name == "allowzero" or (name == "noop_with_empty_axes" and _has_axes(node))
        if name in node.attributes and (
            is_harmless
            or (default.type and node.attributes[name].value == ir.from_proto(default).value)  # type: ignore[attr-defined]
        ):
            del node.attributes[name]
    if node.op_type == "RoiAlign" and "coordinate_transformation_mode" not in old.attributes:
        # The one operator whose older form is not the default of its newer one.
        mode = node.attributes.pop("coordinate_transformation_mode", None)
        if mode is None or mode.value != "output_half_pixel":
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "half_pixel"))


def _has_axes(node: ir.Node) -> bool:
    axes = node.inputs[1] if len(node.inputs) > 1 else None
    return axes is not None and getattr(ir.convenience.get_const_tensor(axes), "size", 0) > 0


def _before(opset: int, *op_types: str, only: Test = lambda node: True) -> Callable[..., Any]:
    def register(spell: Callable[..., Any]) -> Callable[..., Any]:
        for op_type in op_types:
            SPELLINGS[op_type].append((opset, only, spell))
        return spell

    return register


def _fixed(node: ir.Node, place: int) -> Any:
    """The array of a constant input."""
    return fixed_array(node.inputs[place]) if place < len(node.inputs) else None


def _on_integers(node: ir.Node) -> bool:
    return any(x is not None and x.dtype is not None and x.dtype.is_integer() for x in node.inputs)


def _on_narrow_integers(node: ir.Node) -> bool:
    dtype = node.outputs[0].dtype
    return dtype is not None and dtype.is_integer() and dtype.bitwidth < 32


@_before(18, "Split", only=lambda node: "num_outputs" in node.attributes)
@_before(13, "Split", only=lambda node: len(node.inputs) > 1 and _fixed(node, 1) is None)
def _split(node: ir.Node, x: Traced, sizes: Traced | None = None) -> list[Traced]:
    axis, count = node.attributes.get_int("axis", 0), len(node.outputs)
    if sizes is not None:
        ends = [op.Gather(op.CumSum(sizes, 0), place) for place in range(count)]
    else:
        length = x.size(axis) if x.shape is None or x.shape.is_dynamic(axis) else x.shape[axis]
        step = (length + count - 1) / count if isinstance(length, Traced) else -(-length // count)  # type: ignore[operator]
        ends = [step * (place + 1) for place in range(count)]
    return [x.slice(axis, start, end) for start, end in zip([0, *ends], ends, strict=False)]


@_before(17, "LayerNormalization", only=lambda node: not uses_later_outputs(node))
def _layer_norm(node: ir.Node, x: Traced, scale: Traced, bias: Traced | None = None) -> Any:
    axis = node.attributes.get_int("axis", -1)
    axes = list(range(axis, 0 if axis < 0 else x.rank))
    centred = widened(x) - op.ReduceMean(widened(x), axes)
    variance = op.ReduceMean(op.Pow(centred, constant(2, centred.dtype)), axes)
    y = (centred / op.Sqrt(variance + node.attributes.get_float("epsilon", 1e-5))).to(x.dtype)
    y = y * scale if bias is None else y * scale + bias
    return [y, *(op.Identity(y) for _ in node.outputs[1:])]


@_before(
    15, "Shape", only=lambda node: node.attributes.get_int("start") or "end" in node.attributes
)
def _part_of_shape(node: ir.Node, x: Traced) -> Traced:
    start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", 2**31)
    return op.Shape(x).slice(0, start, end)


def _may_copy_an_axis(node: ir.Node) -> bool:
    """Whether a 0 can stand in the shape, at an axis that is not empty in the input."""
    old, new = node.inputs[0] and node.inputs[0].shape, node.outputs[0].shape
    target = _fixed(node, 1)
    if not node.attributes.get_int("allowzero") or (target is not None and target.all()):
        return False
    shared = {axis for axis, (a, b) in enumerate(zip(old or (), new or (), strict=False)) if a == b}
    return new is None or any(
        new.is_unknown_dim(axis) or (axis not in shared and (size == 0 or new.is_dynamic(axis)))
        for axis, size in enumerate(new)
    )


@_before(14, "Reshape", only=_may_copy_an_axis)
def _reshape(node: ir.Node, x: Traced, shape: Traced) -> Traced:
    """A 0 meant "keep this axis". As -1, one 0 comes out right, and two make the run fail."""
    return op.Reshape(x, op.Where(op.Equal(shape, 0), -1, shape))


@_before(14, "Trilu")
def _triangle(node: ir.Node, x: Traced, k: Traced | None = None) -> Traced:
    rows = op.Unsqueeze(op.Range(0, x.size(-2), 1), [1]) + (0 if k is None else k)
    columns = op.Range(0, x.size(-1), 1)
    dropped = columns < rows if node.attributes.get_int("upper", 1) else columns > rows
    return x & ~dropped if x.dtype == ir.DataType.BOOL else op.Where(dropped, 0, x)


def _inner_axis(node: ir.Node) -> bool:
    shape = node.inputs[0].shape  # type: ignore[union-attr]
    return node.attributes.get_int("axis") not in (-1, len(shape or ()) - 1)


@_before(13, "Softmax", "LogSoftmax", only=_inner_axis)
def _softmax(node: ir.Node, x: Traced) -> Traced:
    """Before opset 13, it took all axes from ``axis`` on as one."""
    axis, order = node.attributes.get_int("axis", -1), list(range(x.rank))
    order[axis], order[-1] = order[-1], order[axis]
    return op.Transpose(getattr(op, node.op_type)(op.Transpose(x, perm=order), axis=-1), perm=order)


@_before(13, "Resize", only=lambda node: None in node.inputs[:3])
def _resize(node: ir.Node, *inputs: Traced | None) -> Traced:
    filled = [constant(np.zeros(0, np.float32)) if x is None else x for x in inputs[:3]]
    return op.Resize(*filled, *inputs[3:], **node.attributes)


@_before(12, "Constant", only=lambda node: "value" not in node.attributes)
def _constant(node: ir.Node) -> Traced:
    return op.Constant(value=ir.convenience.get_const_tensor(node.outputs[0]))


@_before(12, "Max", "Min", only=_on_integers)
def _extreme(node: ir.Node, *inputs: Traced) -> Traced:
    beats = op.Greater if node.op_type == "Max" else op.Less
    return functools.reduce(lambda a, b: op.Where(beats(a, b), a, b), inputs)


@_before(12, "Clip", only=_on_integers)
def _clip(
    node: ir.Node, x: Traced, low: Traced | None = None, high: Traced | None = None
) -> Traced:
    x = x if low is None else op.Max(x, low)
    return x if high is None else op.Min(x, high)


@_before(12, "Pow", only=lambda n: _on_integers(n) or len({x.dtype for x in n.inputs if x}) > 1)
def _power(node: ir.Node, x: Traced, exponent: Traced) -> Traced:
    dtype = DOUBLE if x.dtype.is_integer() else x.dtype
    return op.Pow(x.to(dtype), exponent.to(dtype)).to(x.dtype)


@_before(14, "Add", "Sub", "Mul", "Div", only=_on_narrow_integers)
@_before(12, "ReduceMax", "ReduceMin", only=_on_narrow_integers)
def _in_int32(node: ir.Node, *inputs: Traced) -> Traced:
    dtype = inputs[0].dtype
    wide = [x.to(INT32) if x.dtype == dtype else x for x in inputs]
    return emit(node.op_type, wide, dict(node.attributes), [INT32])[0].to(dtype)


@_before(11, "Gemm", only=lambda node: len(node.inputs) == 2)
def _gemm(node: ir.Node, a: Traced, b: Traced) -> Traced:
    return emit("Gemm", [a, b, constant(0, a.dtype)], dict(node.attributes), [a.dtype])[0]


_before(18, "Mish")(lambda node, x: x * op.Tanh(op.Softplus(x)))
_before(15, "CastLike")(lambda node, x, like: x.to(like.dtype))
_before(14, "HardSwish")(lambda node, x: x * op.HardSigmoid(x, alpha=1 / 6, beta=0.5))
_before(14, "Relu", only=_on_integers)(lambda node, x: op.Max(x, 0))
_before(12, "GreaterOrEqual")(lambda node, a, b: (a > b) | op.Equal(a, b))
_before(12, "LessOrEqual")(lambda node, a, b: (a < b) | op.Equal(a, b))
