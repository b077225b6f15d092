"""Write a ``SequenceMap`` as a ``Loop``.

ONNX Runtime does so too, but drops the types of the body's values, which a Python kernel needs.
"""

import onnx_ir as ir

__all__ = ["as_loop"]


def as_loop(node: ir.Node) -> None:
    """Replace the node. Its body must have typed outputs, and its model needs names afterwards."""
    body = node.attributes["body"].as_graph()
    index, going = (
        ir.Value(type=ir.TensorType(dtype), shape=ir.Shape([]))
        for dtype in (ir.DataType.INT64, ir.DataType.BOOL)
    )
    first = body[0]
    for inner, outer in zip(list(body.inputs), node.inputs, strict=True):
        assert outer is not None
        varies = isinstance(outer.type, ir.SequenceType)
        item = ir.node("SequenceAt", [outer, index]) if varies else ir.node("Identity", [outer])
        item.outputs[0].type = inner.type
        body.insert_before(first, item)
        inner.replace_all_uses_with(item.outputs[0], replace_graph_outputs=True)
    results = list(body.outputs)
    types = [result.dtype or ir.DataType.UNDEFINED for result in results]
    so_far = [ir.Value(type=ir.SequenceType(ir.TensorType(dtype))) for dtype in types]
    ends = [ir.node("SequenceInsert", pair) for pair in zip(so_far, results, strict=True)]
    ends.insert(0, ir.node("Identity", [going]))
    body.extend(ends)
    body.inputs[:], body.outputs[:] = [index, going, *so_far], [end.outputs[0] for end in ends]

    before = [ir.node("SequenceLength", node.inputs[:1])]
    before += [ir.node("SequenceEmpty", [], {"dtype": int(dtype)}) for dtype in types]
    length, *empty = (each.outputs[0] for each in before)
    loop = ir.node("Loop", [length, None, *empty], {"body": body}, num_outputs=len(types))
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(
        node.graph, node, [node], [*before, loop], node.outputs, loop.outputs
    )
