"""The decorators that add an operator to the exporter.

- ``lowering`` rewrites an operator as simpler PyTorch operators. Prefer it.
- ``translation`` builds ONNX nodes, for what PyTorch cannot express: see ``_nodes``.
- ``primitive`` defines a new operator by its ONNX nodes, for lowerings to call.
- ``stand_in`` replaces a call that capture itself cannot get through.
- ``around_capture`` holds a context open while a model is captured.

Lowerings and translations get every argument of the operator's schema, defaults filled in.
Any of these functions may return ``NotImplemented`` to leave a call to the stock exporter.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload, OpOverloadPacket

Function = TypeVar("Function", bound=Callable[..., Any])
Operator = OpOverload | OpOverloadPacket


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    native: bool  # Applies only with native=True, and then comes first.
    takes_complex: bool  # Otherwise it never sees a complex tensor.


Rules = dict[OpOverload, list[Rule]]
LOWERINGS: Rules = {}
TRANSLATIONS: Rules = {}
STAND_INS: dict[str | Callable[..., Any], Callable[..., Any]] = {}
AROUND_CAPTURE: list[Callable[..., Any]] = []


def overloads(operator: Operator) -> list[OpOverload]:
    """The operator itself, or all overloads of a packet that write to no argument."""
    if not isinstance(operator, OpOverloadPacket):
        return [operator]
    every = (getattr(operator, name) for name in operator.overloads())
    return [overload for overload in every if not overload._schema.is_mutable]


def _register(
    table: Rules, *operators: Operator, native: bool = False, takes_complex: bool = False
) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for operator in operators:
            for overload in overloads(operator):
                table.setdefault(overload, []).append(Rule(function, native, takes_complex))
        return function

    return decorate


lowering = functools.partial(_register, LOWERINGS)
translation = functools.partial(_register, TRANSLATIONS)


def primitive(schema: str, shape: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Define ``opferry::<function name>``; ``shape`` returns empty tensors like its results."""

    def decorate(function: Callable[..., Any]) -> OpOverload:
        name = function.__name__.lstrip("_")
        torch.library.define(f"opferry::{name}", schema)
        torch.library.register_fake(f"opferry::{name}", shape)
        operator = getattr(torch.ops.opferry, name).default
        translation(operator)(function)
        return operator

    return decorate


def stand_in(*targets: str | Callable[..., Any]) -> Callable[[Function], Function]:
    """Call the function instead of ``targets`` during capture, with the caller's arguments.

    A target is a PyTorch function, or the name of an operator that need not be installed.
    """

    def decorate(function: Function) -> Function:
        STAND_INS.update(dict.fromkeys(targets, function))
        return function

    return decorate


def around_capture(context: Function) -> Function:
    """Enter ``context(model)`` whenever stand-ins apply."""
    AROUND_CAPTURE.append(context)
    return context


@functools.cache
def load_families() -> None:
    package = importlib.import_module("opferry.exporter.lowerings")
    for family in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{family.name}")


def rules_for(table: Rules, operator: Any, native: bool) -> list[Rule]:
    """The rules to try on an operator, in order."""
    usable = (rule for rule in table.get(operator, ()) if native or not rule.native)
    return sorted(usable, key=lambda rule: not rule.native)


def with_defaults(
    operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Every argument of the schema: by position, except those that are keyword-only."""
    positional, named = list(args), {}
    for argument in operator._schema.arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        if argument.kwarg_only:
            named[argument.name] = value
        else:
            positional.append(value)
    return positional, named
