"""Layer, RMS, instance and group norms over long axes, from means that keep their digits."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from opferry.graph.builder import FLOAT, Traced, dims, emit, guarded, op, trace, widened
from opferry.graph.editing import Input, attribute, inputs_of, made_by, only_user, rank, replace
from opferry.graph.sums import Reduction, count

Mean = Callable[[Traced], Traced]


def normalise_in_blocks(norm: ir.Node, mean: Reduction, limit: int) -> None:
    """Spell the node out. If ``mean`` may branch, up to ``limit`` terms keep the plain node."""
    nodes = [norm, *_weighting(norm)]

    def build() -> list[Traced]:
        x = trace(norm.inputs[0])
        wide = single(x)

        def careful(mean_of: Mean) -> Traced:
            return _normalised(nodes, mean_of, wide, *_parameters(norm, mean.branches)).to(x.dtype)

        def plain() -> Traced:
            result = x
            for node in nodes:
                rest = _parameters(norm, True) if node is norm else node.inputs[1:]
                (result,) = emit(node.op_type, [result, *rest], dict(node.attributes), [x.dtype])
            return result

        if mean.branches:
            is_long = count(x, mean.axes) > limit
            result = guarded(is_long, lambda: mean.with_blocks(wide, careful), plain)
        else:
            result = careful(mean.accurate)
        return [result] + [op.Identity(result) for _ in norm.outputs[1:]]  # Nothing reads those.

    replace(nodes[-1], build)


def _weighting(norm: ir.Node) -> list[ir.Node]:
    """The ``Reshape``, ``Mul`` and ``Add`` by which a group norm weighs each channel, or none."""
    nodes = [norm]
    for op_type in ("Reshape", "Mul", "Add"):
        user = only_user(nodes[-1].outputs[0], op_type)
        if user is None or user.inputs[0] is not nodes[-1].outputs[0]:
            return []
        nodes.append(user)
    groups, channels = norm.outputs[0], _with_shape_of_result(nodes[1])
    if norm.op_type != "InstanceNormalization" or rank(groups) != 3 or (rank(channels) or 0) < 3:
        return []
    (batch, parts, _), (rows, width, *sides) = dims(groups), dims(channels)
    is_split = isinstance(parts, int) and isinstance(width, int) and not width % parts
    is_by_sample = batch == rows and getattr(batch, "value", batch) is not None
    is_by_channel = all(inputs_of(n, 2)[1].shape == [width, *[1] * len(sides)] for n in nodes[2:])
    return nodes[1:] if is_split and is_by_sample and is_by_channel else []


def _with_shape_of_result(reshape: ir.Node) -> Input:
    """Shape inference does not see through a ``Reshape`` to the shape of another value."""
    reader = made_by(reshape.inputs[1], "Shape")
    is_whole = reader and not attribute(reader, "start") and attribute(reader, "end") is None
    return reader.inputs[0] if reader and is_whole else reshape.outputs[0]


def _parameters(norm: ir.Node, is_in_branch: bool) -> list[Any]:
    """In a branch, tract knows only the sizes that it can solve for, and so no product of two.

    A group norm therefore also reads, to no effect, the shape from before its ``Reshape``.
    """
    scale, *bias = trace(norm.inputs[1:])
    if is_in_branch and (source := made_by(norm.inputs[0], "Reshape")):
        scale = op.Expand(scale, op.Shape(trace(source.inputs[0]), end=0))
    return [scale, *bias]


def _shaped(x: Traced, like: ir.Value) -> Traced:
    x.shape = like.shape
    return x


def single(x: Traced) -> Traced:
    """In float32 at least, with its shape."""
    return _shaped(widened(x), x)


def _normalised(
    nodes: list[ir.Node], mean: Mean, x: Traced, scale: Traced, bias: Traced | None = None
) -> Traced:
    norm, *weighting = nodes
    epsilon = norm.attributes.get_float("epsilon", 1e-5)
    if norm.op_type == "RMSNormalization":
        return x / op.Sqrt(mean(_shaped(x * x, x)) + epsilon) * scale.to(FLOAT)
    centred = _shaped(x - mean(x), x)
    drift = mean(centred)  # What rounding took from the mean.
    factor = 1 / op.Sqrt(abs(mean(_shaped(centred * centred, x)) - drift * drift) + epsilon)
    if norm.op_type == "LayerNormalization":
        result = (centred - drift) * factor * scale.to(FLOAT)
        return result if bias is None else result + bias.to(FLOAT)
    assert bias is not None
    scale, bias = (op.Reshape(each.to(FLOAT), [-1] + [1] * (x.rank - 2)) for each in (scale, bias))
    factor = factor * scale
    shift = bias - drift * factor
    if not weighting:
        return centred * factor + shift
    # Weighing the factor and the shift, and not the result, saves two passes over the tensor.
    shape, weight, offset = (trace(node.inputs[1]) for node in weighting)
    group_of = np.arange(dims(x)[1]).repeat(dims(weight)[0] // dims(x)[1])
    group_of = group_of.reshape(dims(weight)[:-1])
    factor, shift = (op.Gather(v, group_of, axis=1) * weight.to(FLOAT) for v in (factor, shift))
    channels = op.Reshape(centred, shape, **weighting[0].attributes)
    return channels * factor + (shift + offset.to(FLOAT))
