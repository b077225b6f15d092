"""Export what a model remembers between calls: as inputs and outputs, or else as a finding."""

import dataclasses
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch.export import ExportedProgram

from opferry.comparing.report import Finding, Report
from opferry.compat.modules import share_tensors
from opferry.exporter.capture.control_flow.plan import Plan
from opferry.exporter.capture.control_flow.tracing.aliasing import owner_of, writes
from opferry.exporter.capture.stateful.influence import Verdict
from opferry.exporter.capture.stateful.later_calls import find_state
from opferry.exporter.diagnostics import advice
from opferry.exporter.program.assumptions import assumptions_of
from opferry.exporter.request.declared_sizes import declared_sizes
from opferry.exporter.request.options import Request
from opferry.exporter.state import stepper
from opferry.exporter.state.memory import Memory, recall
from opferry.exporter.state.preserving import contents

Capture = Callable[[Request], ExportedProgram | None]


class Captured(NamedTuple):
    program: ExportedProgram | None
    #: For a model with state, its model is a ``Stepper``.
    request: Request
    #: Only if there is state to export.
    memory: Memory | None = None
    #: Whether the model keeps a tensor that it makes from the input sizes.
    has_size_cache: bool = False


class _Calling(torch.nn.Module):
    """Capture would interpret the module of an ``ExportedProgram``, and not call it."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__()
        module = program.module(check_guards=False)
        share_tensors(module, self)
        self.forward = module.forward


def capture_with_state(request: Request, plan: Plan, capture: Capture, report: Report) -> Captured:
    """Only a model that changes itself is traced again, to see whether a later call reads that."""
    program, model = capture(request), request.model
    if program is not None and not assumptions_of(program).changes_itself:
        return Captured(program, request)
    if not isinstance(model, ExportedProgram) and program is not None:
        _write_to_copies(program)
    model = _Calling(model) if isinstance(model, ExportedProgram) else model
    memory = recall(model, request.inputs)
    if memory.error:
        return Captured(program, request)
    if program is None:
        # With its caches filled, the model may need no more of what stopped capture.
        is_cache = memory.is_repeatable and not any(map(memory.moves, memory.history[-1]))
        if not is_cache or not any(map(torch.is_tensor, memory.history[-1].values())):
            return Captured(program, request)
        verdict = Verdict([], has_random_cache=True)
    else:
        moving = set(filter(memory.moves, memory.history[-1]))
        verdict = find_state(dataclasses.replace(request, model=model), plan, moving)
    if finding := _obstacle(request, model, memory, verdict):
        plan.has_state = True
        report.findings.append(finding)
        return Captured(program, request)
    if not verdict.state and not verdict.has_random_cache:
        return Captured(program, request, None, verdict.has_size_cache)
    # A flag that only the first call changes goes along, so that the file takes that path too.
    flags = [n for n in verdict.set_once if type(memory.history[0].get(n)) in (bool, int, float)]
    held = {**contents(model), **memory.history[-2]}
    names = dict.fromkeys(name for name in (*verdict.state, *flags) if name in held)
    memory.remember(list(names) if verdict.state else [], model)

    wrapper = stepper.Stepper(model, request.inputs, memory)
    if (count := stepper.reproduces(wrapper, request.inputs, memory)) < len(memory.results):
        report.findings += [_not_reproduced(memory, count)] * bool(memory.state)
        return Captured(program, request)
    sizes = {each.tensor.shape[each.axis] for each in declared_sizes(request)}
    state = stepper.later_state(memory)
    stepping = dataclasses.replace(
        request,
        model=wrapper,
        inputs=stepper.with_state(request.inputs, state),
        examples=[stepper.with_state(x, stepper.first_state(memory)) for x in request.examples],
        dynamic_shapes=stepper.shapes_with_state(
            model, request.inputs, request.dynamic_shapes, memory, sizes
        ),
    )
    report.findings.clear()  # They are about the capture that this one replaces.
    report.notes.clear()
    return Captured(capture(stepping), stepping, memory if memory.state else None)


def _write_to_copies(program: ExportedProgram) -> None:
    """PyTorch cannot decompose a write to a tensor that is no buffer."""
    graph, constants = program.graph, program.graph_signature.inputs_to_lifted_tensor_constants
    placeholders = graph.find_nodes(op="placeholder")
    written = {owner_of(x) for n in graph.nodes for x in writes(n)}
    for node in (each for each in placeholders if each in written and each.name in constants):
        users = list(node.users)
        with graph.inserting_after(placeholders[-1]):
            copy = graph.call_function(torch.ops.aten.clone.default, (node,))
        copy.meta = {**users[0].meta, "val": node.meta["val"]}
        for user in users:
            user.replace_input_with(node, copy)
    program.graph_module.recompile()


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(list(names)[:8]) + more


def _obstacle(
    request: Request, model: torch.nn.Module, memory: Memory, verdict: Verdict
) -> Finding | None:
    state = verdict.state
    if not state and not memory.is_repeatable:
        message = (
            "The model gives other results when it is called again with the same inputs, and keeps "
            "something that the export cannot see."
        )
        return Finding("capture", "", "", message, advice.STATE_OUT_OF_REACH)
    if not state:
        return None
    message = f"The model has state: forward changes {_listed(state)}, which the next call reads."
    held, fix = {**contents(model), **memory.history[-1]}, None
    if isinstance(request.model, ExportedProgram):
        fix = advice.STATE_IN_PROGRAM
    elif len(memory.history[-1]) > len(memory.history[-2]):
        fix = advice.GROWING_LIST
    elif not (any if not verdict.is_exact else all)(name in held for name in state):
        fix = advice.STATE_OUT_OF_REACH
    elif not request.stateful:
        fix = advice.STATEFUL
    return Finding("capture", "", "", message, fix) if fix else None


def _not_reproduced(memory: Memory, count: int) -> Finding:
    if count:
        message = f"The model remembers more than the values of {_listed(memory.state)}."
        return Finding("capture", "", "", message, advice.STATE_OUT_OF_REACH)
    message = (
        f"The first call takes another path than the later ones, and no value of "
        f"{_listed(memory.state)} that was tried gives its results."
    )
    return Finding("capture", "", "", message, advice.FIRST_CALL_DIFFERS)
