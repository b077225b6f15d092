"""Run the model in PyTorch, leaving it, its inputs and the random state as they were."""

import functools
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode

from opferry.comparing.report import Finding, Stage, one_line, summary
from opferry.compat import messages
from opferry.compat.operators import OpOverload, OpOverloadPacket, has_fake_kernel, pytree
from opferry.compat.tracing import FakeTensorMode
from opferry.exporter.checking.inputs.deadline import deadline
from opferry.exporter.diagnostics import advice, origin
from opferry.exporter.request.options import Inputs, Model
from opferry.exporter.request.structures import register_dataclasses
from opferry.exporter.state.calling import call, copied, with_gradients_if_needed
from opferry.exporter.state.preserving import has_values, preserved

SEED = 0
_LARGE_WEIGHT = 64 << 10


@dataclass
class EagerRun:
    leaves: list[Any] = field(default_factory=list)
    error: Exception | None = None
    random_state: torch.Tensor | None = None  # After the run, which starts from ``SEED``.
    wrong_shapes: list[Finding] = field(default_factory=list)
    seconds: float = 0.0

    def failure(self, stage: Stage) -> Finding:
        assert self.error is not None
        message = f"The model fails in PyTorch: {summary(self.error)}"
        source = origin.source_of_error(self.error)
        return Finding(stage, "", source, message, advice.FAILS_IN_PYTORCH, self.error)


class _ShapeFunctionCheck(TorchFunctionMode):
    """Holds the fake kernel of each custom operator against what the operator returns."""

    def __init__(self, findings: list[Finding]) -> None:
        self.findings = findings

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = origin.name_of(func) if isinstance(func, OpOverload | OpOverloadPacket) else "aten::"
        if not name.startswith("aten::") and has_fake_kernel(name):
            called = name, origin.present_source()
            is_new = all((found.operator, found.source) != called for found in self.findings)
            message, error = _fault_of(func, Inputs(args, kwargs or {}), _tensors(result))
            if is_new and message:
                self.findings += [Finding("capture", *called, message, advice.WRONG_SHAPE, error)]
        return result


def _fault_of(operator: Any, call: Inputs, actual: list[Tensor]) -> tuple[str, Exception | None]:
    """What is wrong with the operator's shape function on this call, if anything."""
    try:
        with FakeTensorMode(shape_env=ShapeEnv()) as mode:
            args, kwargs = call.changed(lambda x: mode.from_tensor(x, static_shapes=True))
            promised = _tensors(operator(*args, **kwargs))
    except Exception as error:
        has_none = messages.says(error, messages.NO_FAKE_KERNEL)
        return "" if has_none else f"Its shape function fails: {one_line(error)}", error
    fits = len(promised) == len(actual) and all(map(_fits, actual, promised))
    message = f"Its shape function promises {_types(promised)}, but it returns {_types(actual)}."
    return "" if fits else message, None


def _tensors(result: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def _fits(actual: torch.Tensor, promised: torch.Tensor) -> bool:
    """A size that depends on the data is symbolic, and fits any."""
    sizes = zip(actual.shape, promised.shape, strict=False)
    return (actual.dtype, actual.dim()) == (promised.dtype, promised.dim()) and all(
        not isinstance(wanted, int) or size == wanted for size, wanted in sizes
    )


def _types(tensors: list[torch.Tensor]) -> str:
    return ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors)


def run_eager(
    model: Model,
    inputs: Inputs,
    seconds: float | None = None,
    may_draw: bool = True,
    after: Sequence[Inputs] = (),
) -> EagerRun:
    """Call the model once, within the time, and ``after`` some other calls that it may remember."""
    run = functools.partial(_run, model, seconds, may_draw, after)
    return with_gradients_if_needed(run, inputs)


def _run(
    model: Model, seconds: float | None, may_draw: bool, after: Sequence[Inputs], inputs: Inputs
) -> EagerRun:
    run = EagerRun()
    module = model.module() if isinstance(model, torch.export.ExportedProgram) else model
    args, kwargs = copied(tuple(inputs), keep_gradients=torch.is_grad_enabled())
    # A copy of every weight would double the memory. TorchScript does not show its writes, though.
    is_scripted = any(isinstance(each, torch.jit.ScriptModule) for each in module.modules())
    weights = () if is_scripted else filter(has_values, module.parameters())
    large = {weight for weight in weights if weight.nbytes > _LARGE_WEIGHT}
    # Other threads share the generator, so it is left alone for a model that draws nothing.
    with preserved(module, True, large) as save, torch.random.fork_rng([], enabled=may_draw):
        if may_draw:
            torch.default_generator.manual_seed(SEED)
        try:
            with (
                _ShapeFunctionCheck(run.wrong_shapes),
                BeforeWrites(large, save),
                deadline(seconds),
            ):
                for earlier in after:
                    call(module, earlier)
                started = time.monotonic()
                results = origin.call_model(module, *args, **kwargs)
                run.seconds = time.monotonic() - started
            run.random_state = torch.get_rng_state()
            register_dataclasses(results)
            # An output may be a buffer, which is about to be restored.
            run.leaves = copied(pytree.tree_leaves(results))
        except Exception as error:
            run.error = error
    return run


_IN_PLACE = re.compile(r".*[^_]_|__(set|setitem|array|dlpack|i(?!n[dtv])[a-z]+)__|numpy|data_ptr")


class BeforeWrites(TorchFunctionMode):
    """Call ``save(weight)`` before any call that may write to the weight or to a view of it."""

    def __init__(self, weights: Iterable[Tensor], save: Callable[[Tensor], None]) -> None:
        self.save, self.weights = save, defaultdict(list)
        for weight in weights:
            self.weights[_address(weight)].append(weight)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (
            isinstance(func, OpOverload | OpOverloadPacket)
            or _IN_PLACE.fullmatch(getattr(func, "__name__", ""))
            or any(kwargs.get(name) not in (None, False) for name in ("inplace", "max_norm"))
            or kwargs.get("out") is not None
        ):
            for tensor in filter(torch.is_tensor, pytree.tree_leaves((args, kwargs))):
                for weight in self.weights.pop(_address(tensor), ()):
                    self.save(weight)
        return func(*args, **kwargs)


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # It is sparse, or stands for a batch or a gradient.
        return -1
