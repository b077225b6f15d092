"""Capture a module with ``torch.export``, noting the reader's line for every node."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Sequence

import torch
from torch.export import ExportedProgram

from opferry.compat.logs import quiet_on_failure, without_warnings
from opferry.compat.modules import assignments_unchecked
from opferry.compat.tracing import as_onnx_export, symbolic_sizes, without_constraints
from opferry.exporter.capture import gradients
from opferry.exporter.capture.control_flow.capturing import Around, Forward, learn_from, recorded
from opferry.exporter.capture.control_flow.plan import Plan, Refusal, Restart
from opferry.exporter.capture.control_flow.tracing.recording import Recording
from opferry.exporter.capture.control_flow.values import Value
from opferry.exporter.capture.dynamic_sizes import declare
from opferry.exporter.capture.patches import patches_applied
from opferry.exporter.diagnostics import advice, origin
from opferry.exporter.program.assumptions import attach
from opferry.exporter.registry import Unsupported, load_rules
from opferry.exporter.request.options import Request
from opferry.exporter.state.preserving import preserved

_MOST_CAPTURES = 100
# A call of converted code takes about this many frames for each one of the original.
_FRAMES_FOR_ONE = 10


@contextlib.contextmanager
def _deeper_stack() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 1000 * _FRAMES_FOR_ONE))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def _attempt(request: Request, recording: Recording, around: Around | None) -> ExportedProgram:
    model = request.model
    assert isinstance(model, torch.nn.Module)

    def call(
        _: Recording, forward: Forward, args: tuple[Value, ...], kwargs: dict[str, Value]
    ) -> Sequence[Value]:
        declare(recording, request, (args, kwargs))
        return around(recording, forward, args, kwargs) if around else forward(*args, **kwargs)

    with (
        preserved(model),
        quiet_on_failure(),
        assignments_unchecked(),
        gradients.traced(recording.plan),
        recorded(recording, model, call),
        patches_applied(recording, model, request.translations),
    ):
        program = origin.call_model(
            torch.export.export,
            model,
            *request.inputs,
            dynamic_shapes=without_constraints(request.dynamic_shapes),
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )
    gradients.name_forward_lines(program)
    recording.assumptions.setbacks = list(recording.plan.setbacks.values())
    attach(program, recording.assumptions)
    return program


def capture(
    request: Request, plan: Plan | None = None, around: Around | None = None
) -> ExportedProgram:
    """Capture the request's model, and again as long as that teaches the plan something."""
    load_rules()
    plan, model = plan or Plan(), request.model
    assert isinstance(model, torch.nn.Module)
    named = (model.named_parameters, model.named_buffers)
    weights = [tensor for each in named for _, tensor in each(remove_duplicate=False)]
    before_numpy: BaseException | None = None
    with as_onnx_export(), symbolic_sizes(), _deeper_stack():
        for _ in range(_MOST_CAPTURES):
            recording, traced_numpy = Recording(plan, weights), plan.traces_numpy
            if plan.blockers:
                plan.blockers.clear()
            try:
                return _attempt(request, recording, around)
            except Restart:
                continue
            except (Exception, Refusal) as error:
                if learn_from(error, recording):
                    before_numpy = error if plan.traces_numpy != traced_numpy else before_numpy
                    continue
                failure = before_numpy or error  # The reader knows NumPy, and not its twin.
                if isinstance(failure, Refusal):
                    raise Unsupported(str(failure), failure.advice) from failure
                raise failure from failure.__cause__
    raise Unsupported("Capture does not settle on the model's control flow.", advice.OUR_BUG)


def blockers(request: Request, failed: Plan) -> list[BaseException]:
    """All that stops capture, from one that goes on with made-up results."""
    found: list[BaseException] = []
    plan = dataclasses.replace(
        failed, treated={*failed.treated}, traces_numpy=False, blockers=found
    )
    try:
        with without_warnings():
            capture(request, plan)
    except Exception as error:
        # Any other failure may come from what was made up.
        found += [error] * isinstance(error.__cause__, Refusal)
    return found
