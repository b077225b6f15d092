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
from opferry.graph import editing
from opferry.graph.builder import emit, op, recording
from opferry.ort import bridge
from opferry.ort.missing_kernels import lacks_kernel
from opferry.ort.torch_fallback import node_format
from opferry.ort.types import infer_types, inline_functions, named_values

#: The kernel of each node, with its name.
Served = dict[ir.Node, tuple[Kernel, str]]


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
    keys = {node: (node.domain, node.op_type) for node in nodes}
    chosen = {n: (kernels[k], name_of(kernels[k], k)) for n, k in keys.items() if k in kernels}
    if (version := model.opset_imports.get(node_format.DOMAIN, 1)) != 1:
        raise ValueError(
            f"This model's fallback nodes have version {version}, and this opferry reads only 1."
        )
    for_torch = [n for n in nodes if n.domain == node_format.DOMAIN and n not in chosen]
    chosen |= _torch_kernels(for_torch, allow_torch)
    # A native operator's output is typed like a custom one's, so that what follows has types too.
    guessed = infer_types(model, lambda node: node in chosen or node.domain == "opferry")
    missing = [n for n in nodes if n not in chosen and lacks_kernel(n, model, providers)]
    missing = [node for node in missing if all(map(bridge.can_pass, named_values(node)))]
    chosen |= _reference_kernels(missing, model)
    hosted = [_host(node, *chosen[node], guessed, host) for node in nodes if node in chosen]
    for node in editing.standard_nodes(model, "SequenceMap"):
        if any(inner.domain == bridge.DOMAIN for inner in editing.nodes_within(node)):
            as_loop(node)
            passes.NameFixPass()(model)
    for value in guessed:
        if (producer := value.producer()) is not None and producer.domain == "opferry":
            value.type = None
    for identifier in [name for name in model.functions if name[:2] in kernels]:
        del model.functions[identifier]
    model.opset_imports[bridge.DOMAIN] = 1
    return hosted


def _torch_kernels(nodes: list[ir.Node], allowed: bool) -> Served:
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


def _reference_kernels(nodes: list[ir.Node], model: ir.Model) -> Served:
    if not nodes:
        return {}
    from opferry.evaluator.reference import LIBRARY, ReferenceKernel

    kernels: Served = {}
    listed = []
    for node in nodes:
        proto = ir.serde.serialize_node(node)
        if (kernel := ReferenceKernel(proto, model.opset_imports)).exists():
            kernels[node] = kernel, name_of(None, (node.domain, node.op_type), LIBRARY)
            types = dict.fromkeys(str(v.dtype.numpy()) for v in named_values(node) if v.dtype)
            listed.append(f"{describe(proto)} on {' and '.join(types)}")
    if len(kernels) < len(nodes):
        return kernels  # The model cannot load, and ORT's own error names the node that is left.
    warnings.warn(
        f"ONNX Runtime has no kernel for {'; '.join(listed)}. These nodes run on onnx.reference "
        "instead: at the same precision, but in Python and more slowly.",
        RuntimeWarning,
        stacklevel=4,
    )
    return kernels


def _host(
    node: ir.Node, kernel: Kernel, name: str, guessed: set[ir.Value], host: bridge.Host
) -> bridge.HostedKernel:
    proto = ir.serde.serialize_node(node)
    proto.output[:] = [value.name or "" for value in node.outputs]
    refusal = f"Kernel {name!r} at {describe(proto)} cannot run in ONNX Runtime:"
    for value in named_values(node):
        if not bridge.can_pass(value):
            rule = "only tensors of real numbers or booleans can be passed"
            raise KernelError(f"{refusal} {value.name!r} is {value.type}, and {rule}.")
        if value.type is None and value.producer() is node:
            fix = "Declare it in the graph's value_info."
            raise KernelError(f"{refusal} the type of {value.name!r} is unknown. {fix}")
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
    declared = Expected.of(ir.serde.serialize_value(value).type)
    # Models often declare an output of unknown shape as a scalar, and ORT lets them.
    loose = declared.shape == () and value.is_graph_output() and not value.uses()
    return Expected(declared.dtype, None if loose else declared.shape, guessed)


def as_loop(node: ir.Node) -> None:
    """Write a ``SequenceMap`` with typed results as a ``Loop``. The model needs names afterwards.

    ONNX Runtime does so too, but drops the types of the body's values, which a Python kernel needs.
    """
    body = node.attributes["body"].as_graph()
    index, going = (ir.val(None, dtype, []) for dtype in (ir.DataType.INT64, ir.DataType.BOOL))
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
    editing.substitute(node, nodes, outputs)
