"""Group indices below zero, which PyTorch refuses and ONNX counts from the end."""

import onnx_ir as ir

from opferry.graph.builder import Traced, op, recording, trace
from opferry.graph.editing import ModelPass

#: In the metadata of a scatter node whose indices, its second input, must not be negative.
FROM_ZERO = "opferry.from_zero"
_VIEWS = {"Expand", "Reshape", "Unsqueeze", "Squeeze", "Identity", "Tile"}
_OUT_OF_RANGE = -(2**31)


def from_zero(result: Traced) -> Traced:
    """Mark the scatter node that made this value."""
    result.producer().metadata_props[FROM_ZERO] = "1"  # type: ignore[union-attr]
    return result


class RefuseNegativeGroups(ModelPass):
    """Move a negative index of a reducing scatter out of range, so that the run fails.

    That happens before the index is expanded to the shape of the values, where it costs little.
    """

    def __init__(self, is_wanted: bool) -> None:
        self.is_wanted = is_wanted

    def rewrite(self, model: ir.Model) -> None:
        for node in list(model.graph.all_nodes()):
            if node.metadata_props.pop(FROM_ZERO, None) and self.is_wanted:
                self._guard(node)

    def _guard(self, node: ir.Node) -> None:
        graph, index = node.graph, node.inputs[1]
        assert graph is not None and index is not None
        while (source := index.producer()) and source.op_type in _VIEWS and source.graph is graph:
            index = source.inputs[0] or index
        is_guarded = source is not None and FROM_ZERO in source.meta
        if is_guarded or index.dtype is None or ir.convenience.get_const_tensor(index):
            return
        # Every use takes the new index, so that nodes that shared one still do.
        uses = [use for use in index.uses() if use.node.graph is graph]
        with recording() as nodes:
            given = trace(index)
            guarded = op.Where(given < 0, _OUT_OF_RANGE, given)
        guarded.shape = index.shape
        for place, new in enumerate(nodes):
            new.metadata_props.update(node.metadata_props)
            new.outputs[0].name = f"{index.name}_from_zero_{place}"
        nodes[-1].meta[FROM_ZERO] = True
        given.replace_all_uses_with(index)
        nodes.pop(0).resize_inputs(0)
        if source is not None and source.graph is graph:
            graph.insert_after(source, nodes)
        else:
            graph.insert_before(graph[0], nodes)
        for use in uses:
            use.node.replace_input_with(use.idx, guarded)
