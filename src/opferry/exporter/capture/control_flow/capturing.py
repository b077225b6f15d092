"""Capture a model with its control flow, and again whenever the plan has learned something."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opferry.compat import proxies, shapes
from opferry.compat.modules import calling_modules_with
from opferry.compat.patching import holding
from opferry.compat.tracing import untraced
from opferry.exporter.capture.control_flow.operators import checks, entries, indexing
from opferry.exporter.capture.control_flow.operators.python_numbers import acting_as_pythons
from opferry.exporter.capture.control_flow.plan import Refusal, Restart
from opferry.exporter.capture.control_flow.tracing import branches, derivatives, lists
from opferry.exporter.capture.control_flow.tracing.constants import constant_value
from opferry.exporter.capture.control_flow.tracing.finishing import finish
from opferry.exporter.capture.control_flow.tracing.model_questions import ModelAnswers
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT, Recording
from opferry.exporter.capture.control_flow.tracing.survey import goes_past, note_failure, stand_in
from opferry.exporter.capture.control_flow.values import Run, Steps, Value
from opferry.exporter.diagnostics import advice, origin
from opferry.exporter.diagnostics.origin import Site
from opferry.exporter.program.size_questions import answering
from opferry.exporter.registry import Function
from opferry.exporter.request.structures import register_dataclasses
from opferry.exporter.state.holders import DefaultType
from opferry.exporter.state.snapshot import Snapshot

#: Runs the model on these arguments, and returns the leaves of its result.
Forward = Callable[..., Sequence[Value]]
#: Is given the recording, that function and its arguments, and returns what to export.
Around = Callable[[Recording, Forward, tuple[Value, ...], dict[str, Value]], Sequence[Value]]
_READING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "numpy", "__array__"}
_INDEXING = {"__getitem__", "__setitem__"}
_RESHAPING = {"torch.Tensor.view", "torch.Tensor.reshape", "torch.reshape"}
_MEASURING = {"shape", "size", "numel", "nelement", "__len__", "stride"}


def learn_from(error: BaseException, recording: Recording) -> bool:
    """Change the plan so that another capture may get past the error. Return whether it did."""
    plan = recording.plan
    if isinstance(error, Refusal) or plan.blockers is not None:
        return False
    if getattr(error, "opferry_operator", "").endswith((".numpy", ".__array__")):
        is_news, plan.traces_numpy = not plan.traces_numpy, True
        return is_news
    # A merged size or number may be what an operator could not take.
    symbols = shapes.needed_symbols(error) & recording.merged.keys()
    sites = {recording.merged[symbol][0] for symbol in symbols or recording.merged}
    treatments: Any = {(site, "keep apart") for site in sites} - plan.treated
    plan.treated |= treatments
    return bool(treatments)


@contextlib.contextmanager
def recorded(recording: Recording, model: torch.nn.Module, around: Around) -> Iterator[None]:
    """Record the control flow of the model that ``torch.export`` traces in the block."""

    def watch(tracer: object, create: Function, kind: str, *call: Value) -> Value:
        node = recording.watch(tracer, create, kind, *call)
        if kind == "output" and tracer is recording.tracer and not recording.plan.blockers:
            finish(recording)
        return node

    def call_module(function: Forward, module: object, /, *args: Value, **kwargs: Value) -> Value:
        if recording.snapshots:
            result = entries.enter(function, *args, **kwargs)
            if module is model:  # The type of its result is known only now.
                register_dataclasses(result)
            return result
        with _model_running(recording, model, (args, kwargs)):
            leaves = origin.call_model(around, recording, function, args, kwargs)
            if any(isinstance(leaf, Run | Steps) for leaf in leaves):
                reason = (
                    "The model returns a list whose length depends on the input, but an ONNX file "
                    "has a fixed number of outputs."
                )
                raise Refusal(reason, advice.LIST_AS_OUTPUT)
            return leaves

    with (
        holding(CURRENT, recording),
        answering(ModelAnswers(recording)),
        proxies.watching_nodes(watch),
        calling_modules_with(call_module),
    ):
        yield


@contextlib.contextmanager
def _model_running(recording: Recording, model: torch.nn.Module, inputs: object) -> Iterator[None]:
    """Afterwards, whatever the model has changed is put back."""
    convert = functools.partial(entries.convert_special_methods, recording)
    treated = set(recording.plan.treated)
    with recording.cleanup, acting_as_pythons():
        Snapshot([inputs], convert)
        lasting = Snapshot([model, DefaultType()], convert)
        try:
            with recording.watching(lasting):
                yield
                if recording.plan.treated != treated:  # Code that is not converted caught it.
                    raise Restart
                for audit in recording.audits if recording.plan.blockers is None else ():
                    audit()
        finally:
            changes = lasting.restore()
        recording.assumptions.changes_itself = bool(changes) or recording.writes_to_model()


def traced_call(
    name: str, function: Function, args: Sequence[Value], kwargs: dict[str, Value], run: Function
) -> Value:
    """One PyTorch call of the model, which ``run`` makes."""
    recording = CURRENT.get(None)
    if recording is None or not recording.snapshots:
        return run()
    outer, recording.operator = recording.operator, name
    try:
        method = name.rpartition(".")[2]
        if method in _READING and (value := constant_value(recording, args[0])) is not None:
            with untraced():
                return function(value.detach() if method == "numpy" else value, *args[1:], **kwargs)
        if method == "detach_" and recording.plan.has_gradients and recording.region.site:
            derivatives.refuse(recording.region.site, "a tensor that one path detaches in place")
        result = lists.call_with_lists(function, args, kwargs)
        if result is NotImplemented and method in _INDEXING:
            result = indexing.call_with_index(function, *args)
        if result is NotImplemented and name in _RESHAPING and args and not kwargs:
            result = indexing.call_reshaping(recording, function, *args)
        result = run() if result is NotImplemented else result
        recording.enforce_answers()
        if method in _MEASURING:
            recording.assumptions.read_sizes |= shapes.symbols_in(args[:1])
        elif not outer:
            checks.require_success(method, args, kwargs, result)
        return result
    except Exception as error:
        error.__dict__.setdefault("opferry_operator", name)
        if not outer and goes_past(recording, error):
            return stand_in(function, args, kwargs)
        if not outer:
            note_failure(recording, error, function, args, kwargs)
        raise
    finally:
        recording.operator = outer


def sides_taken(run: Callable[[], object]) -> set[tuple[Site, bool]]:
    """Each line that branches while ``run`` calls the model in PyTorch, with the side taken."""
    taken: set[tuple[Site, bool]] = set()
    entering = calling_modules_with(lambda f, _, *args, **kwargs: entries.enter(f, *args, **kwargs))
    with holding(branches.TAKEN, taken), entering:
        run()
    return taken
