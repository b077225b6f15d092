"""Check a model with state over several steps, each on the state that the file returned."""

import dataclasses

import torch

from opferry.comparing.report import Report
from opferry.exporter.checking.subject import Subject
from opferry.exporter.checking.verification import Checker
from opferry.exporter.request.options import Inputs
from opferry.exporter.state import stepper
from opferry.exporter.state.memory import Memory, recall
from opferry.exporter.state.preserving import contents
from opferry.exporter.state.stepper import INPUT, OUTPUT


def check_steps(checker: Checker, memory: Memory, calls: list[Inputs]) -> Report:
    """Start from the present state. The checker's model is a ``Stepper``."""
    state, report, subject = stepper.first_state(memory), Report(), checker.subject
    for step, given in enumerate(calls, 1):
        inputs = stepper.with_state(_without_state(given), state)
        report = checker.check(inputs)
        if not report.ok:
            report.findings = [each.prefixed(f"In step {step}: ") for each in report.findings]
            break
        returned = subject.run(subject.feeds(inputs))[-len(state) :]
        state = [
            torch.view_as_complex(new) if old.is_complex() else new
            for old, new in zip(state, returned, strict=True)
        ]
    return report


def has_state(subject: Subject) -> bool:
    """Whether the file was exported with ``stateful=True``, and has state."""
    return any(name.startswith(OUTPUT) for name in subject.output_names)


def verify_steps(checker: Checker, calls: list[Inputs]) -> Report:
    """The calls are the steps of one run. A single one is repeated."""
    model, subject, first = checker.model, checker.subject, _without_state(calls[0])
    assert isinstance(model, torch.nn.Module)
    memory = recall(model, first)
    if memory.error:
        return checker.check(first)
    names = [n.removeprefix(OUTPUT) for n in subject.output_names if n.startswith(OUTPUT)]
    for name in sorted(set(names) - memory.history[-2].keys() - contents(model).keys()):
        raise ValueError(f"The file has the state {name}, and the model has no such tensor.")
    memory.remember(names, model)
    subject.input_names += [INPUT + name for name in names]
    calls = calls * len(memory.results) if len(calls) == 1 else calls
    stepping = dataclasses.replace(checker, model=stepper.Stepper(model, first, memory))
    return check_steps(stepping, memory, calls)


def _without_state(inputs: Inputs) -> Inputs:
    return Inputs(inputs.args, {k: x for k, x in inputs.kwargs.items() if k != stepper.STATE})
