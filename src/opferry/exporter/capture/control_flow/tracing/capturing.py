"""Capture again and again, until the plan lets capture through."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from opferry.compat import messages, proxies, shapes
from opferry.compat.tracing import VALUE_NEEDED, untraced
from opferry.exporter.capture.control_flow.operators import emptiness, indexing
from opferry.exporter.capture.control_flow.syntax import sources, swapping
from opferry.exporter.capture.control_flow.tracing import lists
from opferry.exporter.capture.control_flow.tracing.constants import constant_value
from opferry.exporter.capture.control_flow.tracing.finishing import finish
from opferry.exporter.capture.control_flow.tracing.oracle import Oracle
from opferry.exporter.capture.control_flow.tracing.plan import Assumption, Plan, Refusal, Restart
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT, Recording
from opferry.exporter.capture.control_flow.tracing.survey import goes_past, stand_in
from opferry.exporter.capture.control_flow.tracing.values import Run
from opferry.exporter.capture.control_flow.tracing.worlds import World
from opferry.exporter.diagnostics import advice
from opferry.exporter.diagnostics.report import one_line
from opferry.exporter.program import markers

_READING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
_COMPARING = {"equal", "allclose"}
_INDEXING = {"__getitem__", "__setitem__"}
_MOST_CAPTURES = 100


def with_flow(
    model: torch.nn.Module, plan: Plan, attempt: Callable[[], ExportedProgram], is_final: Any
) -> ExportedProgram:
    """``is_final(error)`` tells a failure that another plan would not mend."""
    named = (
        model.named_parameters(remove_duplicate=False),
        model.named_buffers(remove_duplicate=False),
    )
    weights: list[Tensor] = [tensor for each in named for _, tensor in each]
    first_failure: BaseException | None = None
    for _ in range(_MOST_CAPTURES):
        recording = Recording(plan, weights)
        if plan.blockers:
            plan.blockers.clear()
        try:
            with _recorded(recording, model):
                program = attempt()
            if not recording.is_scouting:
                recording.is_capturing, recording.tracer, recording.region_of = False, None, {}
                if env := _env_of(program):
                    env.opferry_recording = recording
                return program
        except Restart:
            continue
        except (Exception, Refusal) as error:
            if is_final(error):
                raise
            if recording.is_scouting or _learn_from(error, recording):
                continue
            failure = _in_plain_words(error)
            first_failure = first_failure or failure
            if not _retreat(plan, failure):
                raise first_failure from first_failure.__cause__
    raise Refusal("Capture does not settle on the model's control flow.", advice.OUR_BUG)


def _in_plain_words(error: BaseException) -> BaseException:
    """If a run is among the results, PyTorch asks the reader to register our class."""
    if str(Run) not in str(error) or not messages.says(error, messages.UNKNOWN_OUTPUT):
        return error
    reason = (
        "The model returns a list whose length depends on the input, but an ONNX file has a fixed "
        "number of outputs."
    )
    return Refusal(reason, advice.LIST_AS_OUTPUT)


def _learn_from(error: BaseException, recording: Recording) -> bool:
    plan = recording.plan
    if isinstance(error, VALUE_NEEDED) and not plan.is_active and not plan.retreats:
        plan.is_active = True
        return True
    # The name that was looked up may have been made from a traced number.
    is_lookup = isinstance(error, KeyError | AttributeError) and not plan.retreats
    is_lookup = is_lookup and messages.names_a_traced_value(error)
    if is_lookup and swapping.rewrite(plan, sources.codes_raising(error)):
        plan.is_active = True
        return True
    # A merged size or number may be what an operator could not take.
    symbols = shapes.needed_symbols(error) & recording.merged.keys()
    suspects = () if isinstance(error, Refusal) or plan.blockers is not None else recording.merged
    sites = {recording.merged[symbol][0] for symbol in symbols or suspects}
    treatments: Any = {(site, "keep apart") for site in sites} - plan.treated
    plan.treated |= treatments
    return bool(treatments)


def _retreat(plan: Plan, error: BaseException) -> bool:
    """Sizes can always be taken as the example has them, and that be enforced."""
    if not plan.is_active or plan.retreats > 1 or plan.blockers is not None:
        return False
    plan.retreats += 1 if plan.size_branches else 2
    plan.setbacks[None] = f"Capture with branches and loops on sizes failed: {one_line(error)}"
    if plan.retreats > 1:
        plan.is_active, plan.functions = False, {}
    return True


@contextlib.contextmanager
def _recorded(recording: Recording, model: torch.nn.Module) -> Iterator[None]:
    def watch(tracer: Any, create: Any, kind: str, *call: Any) -> torch.fx.Node:
        node = recording.watch(tracer, create, kind, *call)
        if kind == "output" and tracer is recording.tracer:
            if recording.is_scouting:
                raise Restart
            if recording.plan.blockers:
                return node
            token = recording.hidden.get("token")
            finish(recording, None if token is None else proxies.node_of(tracer, token))
        return node

    with contextlib.ExitStack() as stack:
        stack.callback(CURRENT.reset, CURRENT.set(recording))
        oracle = Oracle(recording)
        stack.enter_context(shapes.answered_by(oracle))
        stack.enter_context(emptiness.watching_tests(oracle.need))
        if recording.plan.is_active:
            stack.enter_context(swapping.swapped(recording.plan))
            stack.enter_context(proxies.watching_nodes(watch))
            stack.enter_context(proxies.caching_only_if(oracle.is_as_outside))
            stack.enter_context(shapes.symbols_kept_in_place())
            recording.lasting = set(World([model]).seen)
        yield


def traced_call(name: str, function: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
    """One PyTorch call of the model, which ``run`` makes."""
    recording = CURRENT.get(None)
    if recording is None:
        return run()
    outer, recording.operator = recording.operator, name
    try:
        if not recording.plan.is_active:
            return run()
        method = name.rpartition(".")[2]
        if method in _READING and (value := constant_value(recording, args[0])) is not None:
            with untraced():
                return function(value)
        if method in _COMPARING and swapping.rewrite(recording.plan, sources.model_codes()):
            raise Restart
        result = lists.call_with_lists(function, args, kwargs)
        if result is NotImplemented and method in _INDEXING:
            result = indexing.call_with_index(function, *args)
        result = run() if result is NotImplemented else result
        recording.enforce_pending()
        return result
    except Exception as error:
        error.__dict__.setdefault("opferry_operator", name)
        if outer or not goes_past(recording, error):
            raise
        return stand_in(function, args, kwargs)
    finally:
        recording.operator = outer


def _env_of(program: ExportedProgram) -> Any:
    values = (node.meta.get("val") for node in program.graph.nodes)
    return next((x.fake_mode.shape_env for x in values if hasattr(x, "fake_mode")), None)


def recording_of(program: ExportedProgram) -> Recording:
    """What its capture learned. For the reader's own program, what PyTorch noted."""
    env = _env_of(program)
    if recording := getattr(env, "opferry_recording", None):
        return recording
    recording = Recording(Plan(), [])
    recording.is_capturing = False
    if env is not None:
        for condition in shapes.assumed_by(env):
            recording.assume(Assumption(condition, "detail", ""))
        env.opferry_recording = recording
    return recording


@contextlib.contextmanager
def retracing(program: ExportedProgram) -> Iterator[None]:
    """For passes that trace the graph again: each region has its facts, as in capture."""
    recording = recording_of(program)

    def enter(index: int) -> None:
        if recording.region is not recording.regions[index]:
            recording.region = recording.regions[index]
            proxies.forget_memos()

    with contextlib.ExitStack() as stack:
        oracle = Oracle(recording)
        stack.enter_context(shapes.answered_by(oracle))
        if recording.plan.is_active:
            markers.LISTENERS.append(enter)
            stack.callback(markers.LISTENERS.pop)
            stack.enter_context(proxies.caching_only_if(oracle.is_as_outside))
            stack.enter_context(shapes.symbols_kept_in_place())
        recording.region = recording.root
        yield
