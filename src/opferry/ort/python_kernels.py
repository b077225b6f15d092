"""Rewrite a model so that ONNX Runtime hands chosen nodes to Python kernels.

A kernel registered under a standard name would be bypassed by fusions and constant folding. Each
node becomes ``opferry.python::PythonKernel`` instead, which no optimiser knows.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes

from opferry.evaluator.kernels import (
    BoundKernel,
    Expected,
    Kernel,
    KernelError,
    Key,
    describe,
    name_of,
)
from opferry.graph.builder import emit, op, recording
from opferry.ort import bridge
from opferry.ort.missing_kernels import lacks_kernel
from opferry.ort.torch_fallback import node_format
from opferry.ort.types import infer_types, inline_functions


def host_kernels(
    model: ir.Model,
    kernels: Mapping[Key, Kernel],
    host: bridge.Host,
    providers: Sequence[Any] | None,
    allow_torch: bool,
) -> list[bridge.HostedKernel]:
    """Rewrite the model in place. The session must keep the returned kernels alive."""
    inline_functions(model, keep=lambda function: (function.domain, function.name) in kernels)
    nodes = list(model.graph.all_nodes())
    if any(node.domain == bridge.DOMAIN for node in nodes):
        raise ValueError(
            f"This model has nodes of domain {bridge.DOMAIN!r}, so a session with Python kernels "
            "saved it, and they ended with that session. Load the original model."
        )
    chosen: dict[ir.Node, tuple[Kernel, str]] = {
        node: (kernels[key], name_of(kernels[key], key))
        for node in nodes
        if (key := (node.domain, node.op_type)) in kernels
    }
    if (version := model.opset_imports.get(node_format.DOMAIN, 1)) != 1:
        raise ValueError(
            f"This model's fallback nodes have version {version}, and this opferry reads only 1."
        )
    for_torch = [n for n in nodes if n.domain == node_format.DOMAIN and n not in chosen]
    chosen |= _torch_kernels(for_torch, allow_torch)
    # A native operator's output is typed like a custom one's, so that what follows has types too.
    guessed = infer_types(model, lambda node: node in chosen or node.domain == "opferry")
    missing = [
        node
        for node in nodes
        if node not in chosen and lacks_kernel(node, model, providers) and _crosses(node)
    ]
    chosen |= _reference_kernels(missing, model)
    hosted = [_host(node, *chosen[node], guessed, host) for node in nodes if node in chosen]
    if maps := [node for node in model.graph.all_nodes() if _maps_a_kernel(node)]:
        for node in maps:
            as_loop(node)
        passes.NameFixPass()(model)
    for value in guessed:
        if (producer := value.producer()) is not None and producer.domain == "opferry":
            value.type = None
    for identifier in [name for name in model.functions if name[:2] in kernels]:
        del model.functions[identifier]
    model.opset_imports[bridge.DOMAIN] = 1
    return hosted


def _maps_a_kernel(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == ("", "SequenceMap") and any(
        inner.domain == bridge.DOMAIN for inner in node.attributes["body"].as_graph().all_nodes()
    )


def _torch_kernels(nodes: list[ir.Node], allowed: bool) -> dict[ir.Node, tuple[Kernel, str]]:
    if not nodes:
        return {}
    if not allowed:
        listed = ", ".join(describe(ir.serde.serialize_node(node)) for node in nodes)
        raise KernelError(
            f"This model needs PyTorch to run {listed}. Pass allow_torch=True, or serve each with "
            f"a kernel, as in kernels={{{(nodes[0].domain, nodes[0].op_type)!r}: kernel}}."
        )
    from opferry.ort.torch_fallback.kernel import TorchKernel

    names = {node: name_of(None, (node.domain, node.op_type), "torch") for node in nodes}
    return {node: (TorchKernel(ir.serde.serialize_node(node)), names[node]) for node in nodes}


def _reference_kernels(nodes: list[ir.Node], model: ir.Model) -> dict[ir.Node, tuple[Kernel, str]]:
    if not nodes:
        return {}
    from opferry.evaluator.reference import LIBRARY, ReferenceKernel

    kernels: dict[ir.Node, tuple[Kernel, str]] = {}
    listed, hopeless = [], False
    for node in nodes:
        proto = ir.serde.serialize_node(node)
        name = name_of(None, (node.domain, node.op_type), LIBRARY)
        kernel = ReferenceKernel(proto, model.opset_imports)
        if not kernel.exists():
            hopeless = True
            continue
        kernels[node] = kernel, name
        types = dict.fromkeys(str(v.dtype.numpy()) for v in _values(node) if v.dtype is not None)
        listed.append(f"{describe(proto)} on {' and '.join(types)}")
    if hopeless:
        return kernels  # The model cannot load, and ORT's own error names the node that is left.
    warnings.warn(
        f"ONNX Runtime has no kernel for {'; '.join(listed)}. These nodes run on onnx.reference "
        "instead: at the same precision, but in Python and more slowly.",
        RuntimeWarning,
        stacklevel=4,
    )
    return kernels


def _values(node: ir.Node) -> list[ir.Value]:
    return [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]


def _crosses(node: ir.Node) -> bool:
    return all(bridge.can_pass(value) for value in _values(node))


def _host(
    node: ir.Node, kernel: Kernel, name: str, guessed: set[ir.Value], host: bridge.Host
) -> bridge.HostedKernel:
    proto = ir.serde.serialize_node(node)
    proto.output[:] = [value.name or "" for value in node.outputs]
    for value in _values(node):
        if not bridge.can_pass(value):
            raise KernelError(
                f"Kernel {name!r} at {describe(proto)} cannot run in ONNX Runtime: {value.name!r} "
                f"is {value.type}, and only tensors of real numbers or booleans can be passed."
            )
        if value.type is None and value.producer() is node:
            raise KernelError(
                f"Kernel {name!r} at {describe(proto)} cannot run in ONNX Runtime: the type of "
                f"{value.name!r} is unknown. Declare it in the graph's value_info."
            )
    expected = [_expected(value, value in guessed) for value in node.outputs]
    hosted = bridge.HostedKernel(BoundKernel(proto, kernel, name, expected), host)

    outputs = [value for value in node.outputs if value.name]
    inputs = [value for value in node.inputs if value is not None]
    with recording() as nodes:
        emit(bridge.OP_TYPE, inputs, {"id": hosted.id}, [None] * len(outputs), bridge.DOMAIN)
    (call,) = nodes
    call.name = node.name or f"{node.op_type}_{outputs[0].name if outputs else hosted.id}"
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [call], outputs, call.outputs)
    guessed.difference_update(outputs)
    return hosted


def _expected(value: ir.Value, guessed: bool) -> Expected:
    if value.type is None:
        return Expected()
    declared = Expected.of(ir.serde.serialize_value(value).type)
    # Models often declare an output of unknown shape as a scalar, and ORT lets them.
    loose = declared.shape == () and value.is_graph_output() and not value.uses()
    return Expected(declared.dtype, None if loose else declared.shape, guessed)


def as_loop(node: ir.Node) -> None:
    """Write a ``SequenceMap`` with typed results as a ``Loop``. The model needs names afterwards.

    ONNX Runtime does so too, but drops the types of the body's values, which a Python kernel needs.
    """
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
