"""Prove that a value in the graph counts the elements along some axes of a tensor."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opferry.graph.editing import Input, attribute, fixed_array, inputs_of, made_by, rank
from opferry.ort.native.matching import FLOATS


@dataclass(frozen=True)
class Product:
    """A number times some lengths that are known only at run time."""

    number: float
    lengths: Counter[object]

    @staticmethod
    def of(factors: Sequence["Product"]) -> "Product":
        lengths: Counter[object] = sum((factor.lengths for factor in factors), Counter())
        return Product(math.prod(factor.number for factor in factors), lengths)


def count_along(tensor: Input, axes: Sequence[int]) -> Product:
    return Product.of([_length(tensor, axis) for axis in axes])


def product_in(value: Input) -> Product | None:
    """What a value of one element holds, if that is a product of constants and lengths."""
    elements = _elements(value)
    return elements[0] if elements is not None and len(elements) == 1 else None


def _length(tensor: Input, axis: int) -> Product:
    while (cast := made_by(tensor, "Cast")) and rank(cast.inputs[0]) is not None:
        tensor = cast.inputs[0]
    length = tensor.shape[axis]
    if isinstance(length, int):
        # Some exporters write -1 for a length that they do not know.
        return Product(length, Counter()) if length >= 0 else Product(1, Counter([(tensor, axis)]))
    # ONNX defines lengths of one name to be equal.
    return Product(1, Counter([length.value or (tensor, axis)]))


def _elements(value: Input) -> list[Product] | None:
    if (array := fixed_array(value)) is not None:
        is_short = array.size <= 64
        return [Product(each, Counter()) for each in array.ravel().tolist()] if is_short else None
    node = made_by(value, "Shape", "Cast", "Squeeze", "Reshape", "Gather", "ReduceProd", "Mul")
    if node is None:
        return None
    first, second = inputs_of(node, 2)
    if node.op_type == "Shape":
        axes = range(rank(first) or 0)[attribute(node, "start") : attribute(node, "end")]
        return [_length(first, axis) for axis in axes] or None
    elements = _elements(first)
    if elements is None or rank(first) not in (0, 1):
        return None
    if node.op_type == "Cast":
        is_count = first.dtype == ir.DataType.INT64 and attribute(node, "to") in FLOATS
        return elements if is_count else None
    if node.op_type == "Gather":
        picks = fixed_array(second)
        if picks is None or not all(-len(elements) <= i < len(elements) for i in picks.flat):
            return None
        return [elements[i] for i in picks.flat]
    if node.op_type == "ReduceProd":
        return None if attribute(node, "noop_with_empty_axes") else [Product.of(elements)]
    if node.op_type == "Mul":
        other = product_in(second)
        return None if other is None else [Product.of([each, other]) for each in elements]
    return elements
