"""Bring a model from opset 18 down to an older one, which onnx's own converter seldom can."""

from collections.abc import Iterable
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from opferry.exporter.passes.old_spellings import SPELLINGS
from opferry.exporter.passes.optimize import OpsetError, oldest_format
from opferry.graph import builder
from opferry.graph.editing import ModelPass, replace

_OLDEST = 7  # ONNX Runtime loads nothing older.
_ATTRIBUTE_OF_INPUT = {"constant_value": "value", "K": "k"}
# The opset that brought each value of an attribute that is itself older.
_VALUES_SINCE = {("reduction", "max"): 18, ("reduction", "min"): 18}


class LowerOpset(ModelPass):
    """Rewrite each node for an older opset. With ``or_later``, settle for the oldest that fits."""

    def __init__(self, opset: int, or_later: bool) -> None:
        self.opset, self.or_later = opset, or_later

    def rewrite(self, model: ir.Model) -> None:
        if model.opset_imports[""] > builder.OPSET:
            return  # ConvertOpset had to settle for a later one.
        common.ShapeInferencePass(strict_mode=False, data_prop=False)(model)
        opset, reason = self.opset, None
        while self.or_later and opset < builder.OPSET:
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
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    model.opset_imports[""] = opset
    # A runtime of that age refuses a newer file format. Version 4 lets weights be no inputs.
    model.ir_version = max(4, oldest_format(opset))


def _respelled(node: ir.Node, opset: int) -> list[ir.Node]:
    for since, applies, spell in SPELLINGS.get(node.op_type, ()):
        if opset < since and applies(node):
            return replace(node, lambda f=spell: f(node, *builder.trace(node.inputs)))  # type: ignore[misc]
    return []


def _fit(node: ir.Node, opset: int) -> str:
    """Adapt inputs and attributes to the older schema. Return what that lacks, if anything."""
    if not onnx.defs.has(node.op_type, opset):
        return " operator."
    old, new = (onnx.defs.get_schema(node.op_type, each) for each in (opset, builder.OPSET))
    _leave_out_defaults(node, old, new)
    for formal, value in list(zip(new.inputs, node.inputs, strict=False))[old.max_input :]:
        name = _ATTRIBUTE_OF_INPUT.get(formal.name, formal.name)
        tensor = None if value is None else ir.convenience.get_const_tensor(value)
        if tensor is not None and name in old.attributes:
            kind = ir.AttributeType(old.attributes[name].type.value)  # type: ignore[attr-defined]
            array = tensor.numpy().ravel()
            content: Any = array.tolist() if kind == ir.AttributeType.INTS else array.item()
            if array.size:
                node.attributes[name] = ir.Attr(name, kind, content)
        elif value is not None and not (name == "steps" and tensor and (tensor.numpy() == 1).all()):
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
