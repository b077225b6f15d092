"""Write a ``SequenceMap`` as a ``Loop``.

ONNX Runtime does so too, but drops the types of the body's values, which a Python kernel needs.
"""

import onnx_ir as ir

from opferry.graph.builder import emit, op, recording


def as_loop(node: ir.Node) -> None:
    """Replace the node. Its body must have typed outputs, and its model needs names afterwards."""
    body = node.attributes["body"].as_graph()
    index, going = (
        ir.Value(type=ir.TensorType(dtype), shape=ir.Shape([]))
        for dtype in (ir.DataType.INT64, ir.DataType.BOOL)
    )
    with recording() as nodes:
        for inner, outer in zip(list(body.inputs), node.inputs, strict=True):
            assert outer is not None
            varies = isinstance(outer.type, ir.SequenceType)
            item = op.SequenceAt(outer, index) if varies else op.Identity(outer)
            item.type = inner.type
            inner.replace_all_uses_with(item, replace_graph_outputs=True)
    body.insert_before(body[0], nodes)
    results = list(body.outputs)
    types = [result.dtype or ir.DataType.UNDEFINED for result in results]
    so_far = [ir.Value(type=ir.SequenceType(ir.TensorType(dtype))) for dtype in types]
    with recording() as nodes:
        pairs = zip(so_far, results, strict=True)
        ends = [op.Identity(going), *(emit("SequenceInsert", p, {}, [None])[0] for p in pairs)]
    body.extend(nodes)
    body.inputs[:], body.outputs[:] = [index, going, *so_far], ends

    with recording() as nodes:
        empty = [op.SequenceEmpty(dtype=int(dtype)) for dtype in types]
        inputs = [op.SequenceLength(node.inputs[0]), None, *empty]
        outputs = emit("Loop", inputs, {"body": body}, [None] * len(types))
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], nodes, node.outputs, outputs)
