"""Random nodes whose draws ONNX Runtime would make depend on each other."""

import math
import random

import onnx_ir as ir

from opferry.graph.builder import DOUBLE, FLOAT, Traced, op
from opferry.graph.editing import respell, standard_nodes


def separate_random_streams(model: ir.Model) -> None:
    """Shift each uniform draw but the first by a stream with a seed of its own, modulo one.

    ONNX Runtime seeds a linear generator with the time plus the node's place in its graph. So
    nodes in two subgraphs draw the same numbers, and three in a row draw points on a few planes.
    A seed alone would give the same numbers in every process. A normal draw in a subgraph is made
    from two uniform ones.
    """
    seeds = random.Random(0)

    def uniform(like: Traced, dtype: ir.DataType | None) -> Traced:
        wide = DOUBLE if dtype == DOUBLE else FLOAT
        seeded = op.RandomUniformLike(like, dtype=wide, seed=float(seeds.getrandbits(24)))
        unseeded = op.RandomUniformLike(like, dtype=wide)
        seeded.dtype = unseeded.dtype = wide
        total = seeded + unseeded
        return total - op.Floor(total)

    def draw(node: ir.Node, like: Traced) -> Traced:
        dtype, get = node.outputs[0].dtype, node.attributes.get_float
        if node.op_type == "RandomUniformLike":
            return uniform(like, dtype)
        radius = op.Sqrt(-2 * op.Log(1 - uniform(like, FLOAT)))
        normal = radius * op.Cos(2 * math.pi * uniform(like, FLOAT))
        return (normal * get("scale", 1.0) + get("mean", 0.0)).to(dtype)

    for node in standard_nodes(model, "RandomUniformLike", "RandomNormalLike")[1:]:
        if _is_affected(node, model):
            respell(node, draw)


def _is_affected(node: ir.Node, model: ir.Model) -> bool:
    if "seed" in node.attributes or node.outputs[0].dtype is None:
        return False
    if node.op_type == "RandomNormalLike":
        return node.graph is not model.graph
    bounds = node.attributes.get_float("low", 0.0), node.attributes.get_float("high", 1.0)
    return bounds == (0, 1) and node.outputs[0].dtype in (FLOAT, DOUBLE)
