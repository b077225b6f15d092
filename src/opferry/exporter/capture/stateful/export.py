"""Export what a model remembers between calls: as inputs and outputs, or else as a finding."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from opferry.compat.operators import OpOverload, schema
from opferry.exporter.capture.stateful import stepper
from opferry.exporter.capture.stateful.memory import Memory, recall
from opferry.exporter.capture.stateful.writes import noting_writes
from opferry.exporter.checking.subject import Subject, as_tensor
from opferry.exporter.checking.tolerance import Tolerance
from opferry.exporter.checking.verification import check_inputs
from opferry.exporter.diagnostics import advice
from opferry.exporter.diagnostics.report import Finding, Report
from opferry.exporter.program.onnx_program import call_nodes
from opferry.exporter.request.declared_sizes import declared_sizes
from opferry.exporter.request.options import Inputs, Model, Request
from opferry.exporter.state.snapshot import contents, has_values

INPUT, OUTPUT = "state.", "next_state."


class Captured(NamedTuple):
    program: ExportedProgram | None
    #: For a model with state, its model is a ``Stepper``.
    request: Request
    #: Only if there is state to export.
    memory: Memory | None = None


def capture_with_state(
    request: Request, capture: Callable[[Request], ExportedProgram | None], report: Report
) -> Captured:
    """Only a model that writes to itself is run, to see whether a later call reads that."""
    with noting_writes() as written:
        program = capture(request)
    model = request.model
    if isinstance(model, ExportedProgram):
        if not _writes_in_place(model):
            return Captured(program, request)
        model = model.module()
    elif not (written or request.stateful or program is None):
        return Captured(program, request)
    if program is not None and written:
        _write_to_copies(program, [x for name, x in contents(model).items() if name in written])
    memory = recall(model, request.inputs, written, request.examples, bool(request.dynamic_shapes))
    if memory.error:
        return Captured(program, request)
    if finding := _obstacle(request, memory, written):
        report.findings.append(finding)
        return Captured(program, request)
    has_cache = any(map(torch.is_tensor, memory.history[-2].values()))
    if not (memory.state or memory.has_random_cache or (has_cache and program is None)):
        return Captured(program, request)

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


def _write_to_copies(program: ExportedProgram, written: list[Any]) -> None:
    """PyTorch cannot decompose a write to a tensor that is no buffer."""
    addresses = {x.untyped_storage().data_ptr() for x in filter(has_values, written)}
    graph, targets = program.graph, program.graph_signature.inputs_to_lifted_tensor_constants
    placeholders = graph.find_nodes(op="placeholder")
    for node in placeholders:
        constant: Any = program.constants.get(targets.get(node.name, ""))
        if has_values(constant) and constant.untyped_storage().data_ptr() in addresses:
            users = list(node.users)
            with graph.inserting_after(placeholders[-1]):
                copy = graph.call_function(torch.ops.aten.clone.default, (node,))
            copy.meta = {**(users[0].meta if users else {}), "val": node.meta["val"]}
            for user in users:
                user.replace_input_with(node, copy)
    program.graph_module.recompile()


def _writes_in_place(program: ExportedProgram) -> bool:
    signature, operators = program.graph_signature, (node.target for node in call_nodes(program))
    if not (signature.buffers or signature.lifted_tensor_constants):
        return False
    is_mutable = any(isinstance(x, OpOverload) and schema(x).is_mutable for x in operators)
    return is_mutable or bool(signature.buffers_to_mutate)


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(list(names)[:8]) + more


def _obstacle(request: Request, memory: Memory, written: set[str]) -> Finding | None:
    state = memory.state
    if not state and (memory.is_repeatable or not written):
        return None
    if not state:
        message = (
            "The model gives other results when it is called again with the same inputs, and "
            f"keeps something outside its attributes. It writes to {_listed(sorted(written))}."
        )
        return Finding("capture", "", "", message, advice.STATE_OUT_OF_REACH)
    message = f"The model has state: forward changes {_listed(state)}, which the next call reads."
    if isinstance(request.model, ExportedProgram):
        return Finding("capture", "", "", message, advice.STATE_IN_PROGRAM)
    if not request.stateful:
        return Finding("capture", "", "", message, advice.STATEFUL)
    added = [name for name in state if name not in memory.history[1]]
    if added and len(memory.history[-1]) > len(memory.history[-2]):
        message = f"The model keeps one more tensor with each call, such as {added[0]}."
        return Finding("capture", "", "", message, advice.GROWING_LIST)
    return None


def _not_reproduced(memory: Memory, count: int) -> Finding:
    if count:
        message = f"The model remembers more than the values of {_listed(memory.state)}."
        return Finding("capture", "", "", message, advice.STATE_OUT_OF_REACH)
    message = (
        f"The first call takes another path than the later ones, and no value of "
        f"{_listed(memory.state)} that was tried gives its results."
    )
    return Finding("capture", "", "", message, advice.FIRST_CALL_DIFFERS)


def name_state(model: ir.Model, memory: Memory | None) -> None:
    names = memory.state if memory else []
    inputs, outputs = list(model.graph.inputs), list(model.graph.outputs)
    for place, name in enumerate(names, -len(names)):
        # A result may be the state itself, or an input, and must keep its own name.
        copy = ir.node("Identity", [outputs[place]], name=OUTPUT + name)
        value = copy.outputs[0]
        value.type, value.shape = outputs[place].type, outputs[place].shape
        model.graph.append(copy)
        model.graph.outputs[len(outputs) + place] = value
        inputs[place].name, value.name = INPUT + name, OUTPUT + name


def add_defaults(model: ir.Model, memory: Memory) -> None:
    """An input that is also an initializer need not be fed. No pass may fold it, so it is late."""
    inputs = {value.name: value for value in model.graph.inputs}
    for name, present in zip(memory.state, stepper.first_state(memory), strict=True):
        value = inputs[INPUT + name]
        value.const_value = ir.tensor(as_tensor(present), name=value.name)
        model.graph.register_initializer(value)


def _check_steps(
    wrapper: Model, memory: Memory, subject: Subject, calls: list[Inputs], tolerance: Tolerance
) -> Report:
    """From the present state on, hand each call the state that the file's last call returned."""
    state, report = stepper.first_state(memory), Report()
    for step, given in enumerate(calls, 1):
        inputs = stepper.with_state(_without_state(given), state)
        report = check_inputs(wrapper, subject, inputs, tolerance)
        if not report.ok:
            report.findings = [each.prefixed(f"In step {step}: ") for each in report.findings]
            break
        returned = subject.run(subject.feeds(inputs))[-len(state) :]
        state = [
            torch.view_as_complex(new) if old.is_complex() else new
            for old, new in zip(state, returned, strict=True)
        ]
    return report


def check_steps(
    request: Request, memory: Memory, program: torch.onnx.ONNXProgram, tolerance: Tolerance
) -> Report:
    calls = [request.inputs] * len(memory.results)
    return _check_steps(request.model, memory, Subject(program), calls, tolerance)


def has_state(subject: Subject) -> bool:
    return any(name.startswith(OUTPUT) for name in subject.output_names)


def verify_steps(
    model: torch.nn.Module, subject: Subject, calls: list[Inputs], tolerance: Tolerance
) -> Report:
    """The calls are the steps of one run. A single one is repeated."""
    first = _without_state(calls[0])
    memory = recall(model, first)
    if memory.error:
        return check_inputs(model, subject, first, tolerance)
    memory.state = [n.removeprefix(OUTPUT) for n in subject.output_names if n.startswith(OUTPUT)]
    for name in memory.state:
        if name not in memory.history[-2] and name not in contents(model):
            raise ValueError(f"The file has the state {name}, and the model has no such tensor.")
        for step in memory.history if name not in memory.history[-2] else ():
            step[name] = contents(model)[name]
    subject.input_names += [INPUT + name for name in memory.state]
    calls = calls * len(memory.results) if len(calls) == 1 else calls
    return _check_steps(stepper.Stepper(model, first, memory), memory, subject, calls, tolerance)


def _without_state(inputs: Inputs) -> Inputs:
    return Inputs(inputs.args, {k: x for k, x in inputs.kwargs.items() if k != stepper.STATE})
