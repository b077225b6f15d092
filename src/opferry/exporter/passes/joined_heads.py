"""Keep a factor out of the nodes that other tools fuse into one attention."""

import onnx_ir as ir

from opferry.graph.builder import Traced, op, trace
from opferry.graph.editing import NodePass, replace
from opferry.ort.native.matching import attribute, inputs_of, made_by, rank

_SWAP = [0, 2, 1, 3]


class ScaleJoinedHeads(NodePass):
    """Scale the rows of an attention's result after its heads are joined, and not before."""

    op_types = ("Reshape",)

    def rewrite_node(self, node: ir.Node, model: ir.Model) -> None:
        source, sizes, result = *inputs_of(node, 2), node.outputs[0]
        swap = made_by(source, "Transpose")
        product = made_by(swap.inputs[0], "Mul") if swap else None
        if not (swap and product) or list(attribute(swap, "perm", ())) != _SWAP:
            return
        heads, factor = inputs_of(product, 2)
        if not (made_by(heads, "MatMul", "Attention") and rank(heads) == rank(factor) == 4):
            return
        batch, count, length, width = heads.shape
        is_fixed = isinstance(count, int) and isinstance(width, int) and factor.shape[3] == 1
        is_fixed &= heads.shape == product.outputs[0].shape and not heads.shape.has_unknown_dim()
        if not is_fixed or result.shape != [batch, length, count * width]:
            return

        def build() -> Traced:
            swapped = op.Transpose(trace(heads), perm=_SWAP)
            joined = op.Reshape(swapped, sizes, allowzero=attribute(node, "allowzero", 0))
            swapped.shape, joined.shape = source.shape, result.shape
            if factor.shape[1] == 1:
                return joined * op.Squeeze(factor, [1])
            spread = op.Expand(op.Transpose(factor, perm=_SWAP), [count, width])
            return joined * op.Reshape(spread, [0, 0, count * width])

        replace(node, build)
