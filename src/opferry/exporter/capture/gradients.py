"""Capture a model that differentiates in ``forward``: its backward passes become ordinary nodes."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.attention import SDPBackend, sdpa_kernel

from opferry.comparing.report import Finding, one_line
from opferry.compat import gradients, messages
from opferry.compat.operators import call_nodes
from opferry.exporter.capture.control_flow.plan import Plan, Restart
from opferry.exporter.capture.control_flow.tracing.derivatives import DERIVATIVE_OF
from opferry.exporter.diagnostics import advice, origin


class NoDerivative(RuntimeError):
    def __init__(self, called: origin.Origin, reason: str) -> None:
        super().__init__(f"The model differentiates an operator that has no derivative: {reason}")
        self.finding = Finding("capture", *called, str(self), advice.NO_DERIVATIVE, self)


def _origin_of(step: Any) -> origin.Origin:
    name, stack = gradients.forward_of(step)
    inside_model = stack.rpartition(f"in {origin.call_model.__name__}\n")[2]
    return origin.Origin(name.rpartition("::")[2], origin.source_of_trace(inside_model))


@contextlib.contextmanager
def _attributed(roots: Any) -> Iterator[None]:
    """Give each node of a backward pass, and its failure, the line of the forward operator."""
    mode: Any = get_proxy_mode()
    nodes, started = mode.tracer.graph.nodes if mode else (), []

    def start(step: Any, _: Any) -> None:
        started.append((len(nodes), _origin_of(step)))
        if gradients.only_warns(step):
            raise NoDerivative(origin.Origin("", started[-1][1].source), "none is registered.")

    steps = gradients.steps_from(
        root.grad_fn if torch.is_tensor(root) else root.node for root in roots
    )
    hooks = [step.register_prehook(functools.partial(start, step)) for step in steps]
    try:
        yield
    except RuntimeError as error:
        if started and messages.says(error, messages.NO_DERIVATIVE):
            raise NoDerivative(started[-1][1], one_line(error)) from error
        raise
    finally:
        for hook in hooks:
            hook.remove()
    latest_first, end = iter(reversed(nodes)), len(nodes)
    for first, called in reversed(started):
        for node in itertools.islice(latest_first, end - first):
            node.meta[DERIVATIVE_OF] = called
        end = first


@contextlib.contextmanager
def traced(plan: Plan) -> Iterator[None]:
    """Capture as usual, and start again below autograd if the model begins to differentiate."""

    def start_again(*args: object, **kwargs: object) -> None:
        plan.has_gradients = True
        raise Restart

    if not plan.has_gradients:
        with gradients.instead_of_differentiating(start_again):
            yield
        return
    with (
        gradients.traced_below_autograd(_attributed),
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),  # The fused kernels have no second derivative.
        torch.autograd.set_detect_anomaly(True, check_nan=False),  # It keeps the lines.
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "(?s).*Traceback of forward call")
        yield


def name_forward_lines(program: ExportedProgram) -> None:
    """Blame each node of a backward pass on the call that it differentiates."""
    for node in call_nodes(program):
        if (called := node.meta.pop(DERIVATIVE_OF, None)) and called.source:
            origin.tag(node, called)
