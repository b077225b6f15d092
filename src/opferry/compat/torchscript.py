"""TorchScript's functions and modules."""

import inspect
import re
import types
from collections.abc import Callable
from typing import Any

import torch

ScriptFunction, ScriptMethod = torch._C.ScriptFunction, torch._C.ScriptMethod
parse_schema = torch._C.parse_schema


def python_original(function: Any) -> Callable[..., Any] | None:
    """The function that ``torch.jit.script`` was given. A traced one has none."""
    return getattr(function, "_torchdynamo_inline", None)


def signature_of(script: Any) -> inspect.Signature:
    """That of a script function or method. A method's begins with the module."""
    kind = inspect.Parameter
    return inspect.Signature(
        [
            kind(
                re.sub(r"\W", "_", each.name),
                kind.POSITIONAL_OR_KEYWORD,
                default=each.default_value if each.has_default_value() else kind.empty,
            )
            for each in script.schema.arguments
        ]
    )


class Holder(torch.nn.Module):
    """A module that calls a script module or function, neither of which torch.export takes."""

    def __init__(self, script: Any) -> None:
        super().__init__()
        self.script, self.training = script, getattr(script, "training", False)

        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            return module.script(*args, **kwargs)

        if isinstance(script, ScriptFunction):
            first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
            signature = inspect.Signature([first, *signature_of(script).parameters.values()])
        else:
            signature = signature_of(script.forward)
        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = types.MethodType(forward, self)


def held(model: Any) -> Any:
    return Holder(model) if isinstance(model, torch.jit.ScriptModule | ScriptFunction) else model


def owner_of(method: Any) -> torch.jit.ScriptModule:
    return torch.jit._recursive.wrap_cpp_module(method.owner)


def own_tables(module: torch.nn.Module) -> tuple[Any, Any, Any]:
    """What holds a module's own parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules
