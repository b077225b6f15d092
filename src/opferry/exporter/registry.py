"""The decorators that add a rule to the exporter. ``passes`` holds the fourth mechanism.

- ``capture_patch`` replaces a call that capture itself cannot get through.
- ``decomposition`` writes an operator in terms of other PyTorch operators. Prefer it.
- ``complex_rule`` is a decomposition for the calls with complex values, in real operators.
- ``translation`` builds ONNX nodes, for what PyTorch cannot express: see ``graph.builder``.

An overload has at most one rule of each kind, and one more for ``native=True``. They are tried in
this order, and a rule passes a call on by returning ``NotImplemented``:

1. the reader's ``custom_translation_table``, then the ``onnx=`` of a ``custom_op``;
2. a native translation, or else a native decomposition;
3. our decomposition, then PyTorch's if the operator has no translation at all;
4. our translation, then the stock exporter's.

Decompositions and translations get every argument of the operator's schema, defaults filled in.
"""

import contextlib
import functools
import importlib
import itertools
import pkgutil
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from operator import call
from typing import Any, TypeVar

import torch

from opferry.compat.decomposing import pytorchs_decomposition
from opferry.compat.operators import OpOverload, OpOverloadPacket, pytree, schema
from opferry.compat.shapes import symbols_in

Function = TypeVar("Function", bound=Callable[..., Any])
Operator = OpOverload | OpOverloadPacket
Axes = Sequence[int] | None
aten = torch.ops.aten


class Unsupported(Exception):
    """A rule's way to refuse a call, with the reason. Any other exception in it is our bug.

    A capture patch gives the advice as a second argument.
    """


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    native: bool
    takes_complex: bool  # Otherwise it never sees a complex tensor.


Rules = dict[tuple[Any, bool], Rule]  # By the overload, and whether the rule is native.
DECOMPOSITIONS: Rules = {}
TRANSLATIONS: Rules = {}
COMPLEX_RULES: Rules = {}
CAPTURE_PATCHES: dict[str | Callable[..., Any], Callable[..., Any]] = {}
#: For a capture patch to call code of the model's, so that its control flow is followed.
ENTER: ContextVar[Callable[..., Any]] = ContextVar("enter", default=call)
#: Text in the body of an ``if`` of another package's, whose ``else`` is right in both cases.
SHORTCUTS: list[str] = []
CAPTURE_CONTEXTS: list[Callable[..., Any]] = []
#: The ``onnx=`` of each ``custom_op``. By name, as PyTorch makes a new object of a redefined
#: operator whenever it collects the old definition.
CUSTOM_OPS: dict[str, Callable[..., Any] | None] = {}
#: For an operator that exists only during export, the one that its fallback node is to name.
REAL_NAMES: dict[OpOverload, str] = {}


def overloads(operator: Operator) -> list[OpOverload]:
    """The operator itself, or all overloads of a packet that write to no argument."""
    if not isinstance(operator, OpOverloadPacket):
        return [operator]
    every = (getattr(operator, name) for name in operator.overloads())
    return [overload for overload in every if not schema(overload).is_mutable]


def _add(table: dict[Any, Any], key: object, rule: object) -> None:
    if key in table:
        raise ValueError(f"There are two rules for {key}: {table[key]} and {rule}. Merge them.")
    table[key] = rule


def _register(
    table: Rules, *operators: Operator, native: bool = False, takes_complex: bool = False
) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for overload in itertools.chain(*map(overloads, operators)):
            _add(table, (overload, native), Rule(function, native, takes_complex))
        return function

    return decorate


decomposition = functools.partial(_register, DECOMPOSITIONS)
translation = functools.partial(_register, TRANSLATIONS)
#: A translation into nodes of the plugin's domain, for ``native=True``.
natively = functools.partial(translation, native=True)
#: A decomposition for just the calls that take or return complex values. It is tried first.
complex_rule = functools.partial(_register, COMPLEX_RULES, takes_complex=True)


def prefer_pytorchs(*operators: OpOverload, when: Callable[..., Any] | None = None) -> None:
    """Use PyTorch's decomposition instead of the stock translation, if ``when(*arguments)``."""

    def rule(theirs: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        return theirs(*args, **kwargs) if when is None or when(*args, **kwargs) else NotImplemented

    for operator in operators:
        decomposition(operator)(functools.partial(rule, pytorchs_decomposition(operator)))


def primitive(
    signature: str, shape: Callable[..., Any], eager: Callable[..., Any] | None = None
) -> Callable[[Callable[..., Any]], Any]:
    """The translation of a new operator, ``opferry::<function name>``, for other rules to call.

    ``shape`` returns empty tensors like its results. One that a capture patch calls needs
    ``eager`` too, which computes them in PyTorch, for the check to locate a mismatch.
    """

    def decorate(function: Callable[..., Any]) -> OpOverload:
        name = function.__name__.lstrip("_")
        torch.library.define(f"opferry::{name}", signature)
        torch.library.register_fake(f"opferry::{name}", shape)
        if eager:
            torch.library.register_kernel(f"opferry::{name}", "cpu", eager)
        operator = getattr(torch.ops.opferry, name).default
        translation(operator, takes_complex=True)(function)
        return operator

    return decorate


def capture_patch(*targets: str | Callable[..., Any]) -> Callable[[Function], Function]:
    """Call the function instead of ``targets`` during capture.

    A target is a PyTorch function or an operator's name (``"package::name"``), whose patch gets
    the caller's arguments; or a Python function's name (``"package.name"``), whose patch gets
    every argument by name. A package that is named need not be installed. A call with ``out=`` is
    left to PyTorch.
    """

    def decorate(function: Function) -> Function:
        for target in targets:
            _add(CAPTURE_PATCHES, target, function)
        return function

    return decorate


def dynamic_patch(*targets: Callable[..., Any]) -> Callable[[Function], Function]:
    """A ``capture_patch`` for just the calls with a dynamic size, which PyTorch would freeze."""

    def decorate(function: Function) -> Function:
        @capture_patch(*targets)
        def patch(*args: object, **kwargs: object) -> Any:
            is_dynamic = symbols_in(pytree.tree_leaves((args, kwargs)))
            return function(*args, **kwargs) if is_dynamic else NotImplemented

        return function

    return decorate


def during_capture(prepare: Callable[[torch.nn.Module, contextlib.ExitStack], None]) -> None:
    """Call ``prepare(model, stack)`` before capture, and unwind the stack after it."""
    CAPTURE_CONTEXTS.append(prepare)


@functools.cache
def load_rules() -> None:
    for name in ("ops", "integrations"):
        package = importlib.import_module(f"opferry.exporter.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)


def rules_for(table: Rules, operator: object, native: bool) -> list[Rule]:
    """The rules to try on an operator, in order."""
    keys = [(operator, True), (operator, False)] if native else [(operator, False)]
    return [table[key] for key in keys if key in table]


def with_defaults(
    operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Every argument of the schema: by position, except those that are keyword-only."""
    positional, named = list(args), {}
    for argument in schema(operator).arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        if argument.kwarg_only:
            named[argument.name] = value
        else:
            positional.append(value)
    return positional, named


def for_float64(operator: Operator) -> Callable[[Function], Function]:
    """A decomposition, where stock gives float32 constants or a node with no float64 kernel."""

    def decorate(function: Function) -> Function:
        @decomposition(operator)
        def rule(x: torch.Tensor, *args: object, **kwargs: object) -> Any:
            return function(x, *args, **kwargs) if x.dtype == torch.float64 else NotImplemented

        return function

    return decorate


pytorchs_for_float64 = functools.partial(
    prefer_pytorchs, when=lambda x, *_, **__: x.dtype == torch.float64
)
