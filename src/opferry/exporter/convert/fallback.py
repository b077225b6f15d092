"""Write an operator with no translation as a node that PyTorch runs."""

from typing import Any

import onnx_ir as ir
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opferry.compat.operators import OpOverload, overload_name, pytree, schema, short_name
from opferry.compat.translation import onnx_dtype
from opferry.exporter.registry import REAL_NAMES
from opferry.graph.builder import DOUBLE, constant, emit, op
from opferry.ort.torch_fallback import node_format
from opferry.ort.torch_fallback.node_format import Argument
from opferry.ort.torch_fallback.policy import refusal

_WRAPPED = "opferry.wrapped_operator"
_NAMED = torch.dtype | torch.layout | torch.memory_format


def set_operator_aside(node: torch.fx.Node) -> None:
    """Prepare a call of an operator that writes to its arguments.

    Such a node has the operator itself as an argument, which torch.onnx cannot convert. It returns
    the operator's results and then the new values of those arguments, as its fallback node will.
    """
    if node.target is torch.ops.higher_order.auto_functionalized:
        node.meta[_WRAPPED], node.args = node.args[0], ()


def operator_of(node: torch.fx.Node) -> Any:
    """The operator that the node calls, even if it has been set aside."""
    return node.meta.get(_WRAPPED, node.target)


def fallback_node(
    node: torch.fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ir.Value | list[ir.Value]:
    """Record the ONNX nodes for ``node``, and return its result: one value, or a list for several.

    ``args`` and ``kwargs`` mirror the node's own, with an ``ir.Value`` for each FX node. Raises
    an error that names the cause if the operator cannot fall back. The caller sets the shapes.
    """
    operator = operator_of(node)
    if not isinstance(operator, OpOverload):
        raise TypeError("it is not a registered PyTorch operator")
    if reason := refusal(operator):
        raise ValueError(reason)
    writer = _Writer()
    names = [formal.name for formal in schema(operator).arguments]
    # Constants are read from the FX node: torch.onnx has made types and devices into other things.
    traced = dict(zip(names, node.args, strict=False)) | node.kwargs
    values = dict(zip(names, args, strict=False)) | kwargs
    arguments = [writer.add(name, traced[name], values[name]) for name in names if name in traced]
    node_format.require_distinct([a.name for a in arguments if a.kind == "attribute"])
    if "as_strided" in short_name(operator):
        _require_plain_strides(node.all_input_nodes[0].meta["val"])

    expected = node.meta.get("val")
    results = pytree.tree_leaves(expected)
    present = [index for index, result in enumerate(results) if result is not None]
    if not present:
        raise ValueError("it returns nothing")
    attributes = [
        *writer.attributes,
        ir.AttrString(node_format.OVERLOAD, overload_name(operator)),
        ir.AttrStrings(node_format.ARGUMENTS, [str(argument) for argument in arguments]),
        ir.AttrInt64s(node_format.OUTPUTS, present),
    ]
    if torch.Tag.nondeterministic_seeded in operator.tags:
        # Two draws with the same arguments must not be merged as a common subexpression.
        attributes.append(ir.AttrString(node_format.SITE, node.name))
    op_type = REAL_NAMES.get(operator, schema(operator).name).replace("::", ".")
    named = {attribute.name: attribute for attribute in attributes}
    outputs = iter(emit(op_type, writer.inputs, named, [None] * len(present), node_format.DOMAIN))
    if isinstance(expected, list | tuple):
        return [_result(each, outputs) for each in expected]
    return _result(expected, outputs)


class _Writer:
    """Collects the inputs and attributes of one fallback node."""

    def __init__(self) -> None:
        self.inputs: list[ir.Value] = []
        self.attributes: list[ir.Attr] = []

    def add(self, name: str, traced: object, value: Any) -> Argument:
        if isinstance(traced, torch.fx.Node) and isinstance(traced.meta.get("val"), list | tuple):
            raise TypeError(f"its argument {name!r} is a list that only exists at run time")
        if traced is None or isinstance(traced, torch.fx.Node):
            return Argument(name, self._input(traced, value))
        # One attribute holds one type, and a Scalar[] may mix them.
        if isinstance(traced, list | tuple) and (
            any(item is None or isinstance(item, torch.fx.Node) for item in traced)
            or len({type(item) for item in traced}) > 1
        ):
            return Argument(name, tuple(map(self._input, traced, value)))
        if isinstance(traced, _NAMED):
            traced = str(traced).removeprefix("torch.")
        elif isinstance(traced, torch.device):
            traced = "cpu"
        protos = node_format.constant_attributes(name, traced)
        self.attributes += map(ir.serde.deserialize_attribute, protos)
        return Argument(name, "attribute")

    def _input(self, traced: object, value: Any) -> str:
        if traced is None:
            return "none"
        if not isinstance(traced, torch.fx.Node):
            value = constant(traced)
        example = traced.meta.get("val") if isinstance(traced, torch.fx.Node) else traced
        cast = value.producer() if isinstance(example, torch.SymFloat) else None
        if cast is not None and cast.op_type == "Cast":
            # torch.onnx rounds what .item() returns to float32.
            value = op.Cast(cast.inputs[0], to=DOUBLE)
        self.inputs.append(value)
        if not isinstance(example, torch.Tensor):
            return "number"
        _element_type(example)
        return "complex" if example.is_complex() else "tensor"


def _result(expected: object, outputs: Any) -> ir.Value:
    if expected is None:
        return constant(False)  # It fills a place, and nothing reads it.
    if isinstance(expected, list | tuple):
        return op.SequenceConstruct(*(_result(each, outputs) for each in expected))
    value = next(outputs)
    if isinstance(expected, torch.Tensor):
        dtype = _element_type(expected)
        # torch.onnx adds the last axis of a complex value only while it has no type.
        if not expected.is_complex():
            value.dtype = dtype
    return value


def _element_type(tensor: torch.Tensor) -> ir.DataType:
    if tensor.layout != torch.strided:
        raise TypeError(f"ONNX has no type for a tensor of layout {tensor.layout}")
    try:
        return onnx_dtype(tensor.dtype.to_real())
    except KeyError:
        raise TypeError(f"ONNX has no type for {tensor.dtype}") from None


def _require_plain_strides(tensor: torch.Tensor) -> None:
    if not (tensor.is_contiguous() and statically_known_true(tensor.storage_offset() == 0)):
        raise ValueError(
            "it reads its input's storage, and ONNX keeps no strides: call .contiguous() first"
        )
