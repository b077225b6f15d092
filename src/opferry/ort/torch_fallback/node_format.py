"""How a fallback node spells a call of a PyTorch operator. docs/format.rst specifies it.

Nothing here needs torch, and nothing read here is ever run, imported or evaluated.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

DOMAIN = "opferry.torch"
OVERLOAD, ARGUMENTS, OUTPUTS, SITE = (
    f"opferry_{name}" for name in ("overload", "arguments", "outputs", "site")
)
_EXACT = "{}_float64"
_INPUT_KINDS = ("tensor", "complex", "number")


class Argument(NamedTuple):
    """``kind`` is a word, or a tuple of words for a list. An ``attribute`` has a ``value``."""

    name: str
    kind: str | tuple[str, ...]
    value: Any = None

    @property
    def kinds(self) -> tuple[str, ...]:
        return (self.kind,) if isinstance(self.kind, str) else self.kind

    def __str__(self) -> str:
        kind = self.kind if isinstance(self.kind, str) else f"[{','.join(self.kind)}]"
        return f"{self.name}:{kind}"


class Call(NamedTuple):
    operator: str  # As "aten::sort".
    overload: str
    arguments: list[Argument]
    outputs: list[int]  # For each output of the node, its place among the flattened results.


def constant_attributes(name: str, value: Any) -> list[onnx.AttributeProto]:
    """The attributes that hold a number, a string, or a list of either, with no loss."""
    several = isinstance(value, list | tuple)
    items = list(value) if several else [value]
    if items and all(isinstance(item, str) for item in items):
        return [onnx.helper.make_attribute(name, value)]
    if not all(isinstance(item, int | float | complex) for item in items):
        raise TypeError(f"its argument {name!r} is {value!r}, which no ONNX attribute can hold")
    if not items:
        return [onnx.helper.make_attribute(name, [], attr_type=onnx.AttributeProto.INTS)]
    array = np.array(value)
    if array.dtype.kind == "i":
        return [onnx.helper.make_attribute(name, array.tolist())]
    if array.dtype.kind != "f":
        return [onnx.helper.make_attribute(name, onnx.numpy_helper.from_array(array))]
    with np.errstate(over="ignore"):
        rounded = array.astype(np.float32)
    attributes = [onnx.helper.make_attribute(name, rounded.tolist())]
    if not np.array_equal(rounded, array, equal_nan=True):
        exact = onnx.numpy_helper.from_array(array)
        attributes.append(onnx.helper.make_attribute(_EXACT.format(name), exact))
    return attributes


def require_distinct(names: list[str]) -> None:
    """Refuse constants whose attributes would be taken for those of the format."""
    taken = {OVERLOAD, ARGUMENTS, OUTPUTS, SITE, *map(_EXACT.format, names)}
    if clashes := sorted(taken.intersection(names)):
        raise ValueError(f"the file format reserves the name of its argument {clashes[0]!r}")


def read_call(node: onnx.NodeProto) -> Call:
    """Decode a fallback node, or raise a ``ValueError`` that says what is wrong with it."""
    attributes = {attribute.name: attribute for attribute in node.attribute}
    for name, kind in ((OVERLOAD, "STRING"), (ARGUMENTS, "STRINGS"), (OUTPUTS, "INTS")):
        if name not in attributes or attributes[name].type != getattr(onnx.AttributeProto, kind):
            raise ValueError(f"it lacks the {kind} attribute {name!r}")
    arguments = [_argument(text.decode(), attributes) for text in attributes[ARGUMENTS].strings]
    inputs = sum(kind in _INPUT_KINDS for argument in arguments for kind in argument.kinds)
    outputs = list(attributes[OUTPUTS].ints)
    if inputs != len(node.input) or not all(node.input):
        raise ValueError(f"{ARGUMENTS} names {inputs} inputs, but it has {list(node.input)}")
    if len(outputs) != len(node.output) or min(outputs, default=-1) < 0:
        raise ValueError(f"{OUTPUTS} is {outputs}, but it has {len(node.output)} outputs")
    operator = node.op_type.replace(".", "::", 1)
    return Call(operator, attributes[OVERLOAD].s.decode(), arguments, outputs)


def _argument(text: str, attributes: Mapping[str, onnx.AttributeProto]) -> Argument:
    name, _, kind = text.partition(":")
    if kind == "attribute" and name in attributes:
        return Argument(name, kind, _value(attributes.get(_EXACT.format(name), attributes[name])))
    is_list = kind.startswith("[") and kind.endswith("]")
    argument = Argument(name, tuple(kind[1:-1].split(",")) if is_list else kind)
    if not set(argument.kinds) <= {*_INPUT_KINDS, "none"}:
        raise ValueError(f"its argument {text!r} is of no known kind, or lacks its attribute")
    return argument


def _value(attribute: onnx.AttributeProto) -> Any:
    kinds = onnx.AttributeProto
    if attribute.type == kinds.TENSOR and attribute.t.data_location == onnx.TensorProto.DEFAULT:
        return onnx.numpy_helper.to_array(attribute.t).tolist()
    if attribute.type == kinds.STRING:
        return attribute.s.decode()
    if attribute.type == kinds.STRINGS:
        return [text.decode() for text in attribute.strings]
    if attribute.type in (kinds.INT, kinds.INTS, kinds.FLOAT, kinds.FLOATS):
        return onnx.helper.get_attribute_value(attribute)
    raise ValueError(f"its attribute {attribute.name!r} is not a number, a string or a list")
