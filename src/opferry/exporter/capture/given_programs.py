"""Take over the conditions of an ``ExportedProgram`` that the reader captured."""

import torch
from torch.export import ExportedProgram

from opferry.compat import guards
from opferry.compat.operators import OpOverload, call_nodes, schema
from opferry.exporter.diagnostics import origin
from opferry.exporter.program import markers
from opferry.exporter.program.assumptions import Assumptions, attach, env_of

aten = torch.ops.aten
_ASSERTIONS = (aten._assert_scalar.default, aten._assert_async.default, aten._assert_async.msg)


def adopted(program: ExportedProgram) -> ExportedProgram:
    """The program, with its guards as assumptions and its assertions as nodes that stay."""
    assumptions, signature = Assumptions(on_axes=guards.on_axes(program)), program.graph_signature
    if env := env_of(program):
        for condition in guards.noted_by(env):  # They help the check to find other sizes.
            assumptions.assume(env, condition, "need")
    operators = (node.target for node in call_nodes(program))
    is_mutable = any(isinstance(x, OpOverload) and schema(x).is_mutable for x in operators)
    holds_tensors = bool(signature.buffers or signature.lifted_tensor_constants)
    assumptions.changes_itself = holds_tensors and (is_mutable or bool(signature.buffers_to_mutate))
    if any(node.target in _ASSERTIONS for node in program.graph.nodes):
        program = guards.with_copied_graph(program)
        _require_assertions(program.graph)
        program.graph_module.recompile()
    attach(program, assumptions)
    return program


def _require_assertions(graph: torch.fx.Graph) -> None:
    token = None
    for node in [each for each in graph.nodes if each.target in _ASSERTIONS]:
        claim, source = node.args[0], origin.origin_of(node).source
        with graph.inserting_before(node):
            if node.target is not aten._assert_scalar.default:
                claim = graph.call_function(aten._to_copy.default, (claim,), {"dtype": torch.bool})
                claim = graph.call_function(aten._local_scalar_dense.default, (claim,))
            token = token or graph.call_function(aten.zeros.default, ([1],), {"dtype": torch.int64})
            message = f"opferry: an assertion of the program fails at {source or 'run time'}"
            token = graph.call_function(markers.require, (token, claim, message))
        graph.erase_node(node)
    with graph.inserting_before(graph.output_node()):
        graph.call_function(markers.keep, (token,))
