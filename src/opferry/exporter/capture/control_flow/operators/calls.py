"""Every call that converted code makes. A function of the model is converted as it is called."""

import builtins
import contextlib
import functools
import logging
import warnings
from collections.abc import Mapping, Sequence
from types import CellType, FunctionType, MethodType

import torch

from opferry.compat import shapes
from opferry.compat.modules import has_torch_function_hook, runs_hooks
from opferry.compat.operators import pytree
from opferry.compat.tracing import untraced
from opferry.exporter.capture.control_flow.operators import arrays, checks, draws, keys, lookups
from opferry.exporter.capture.control_flow.operators.builtins import METHODS, replacement_of
from opferry.exporter.capture.control_flow.operators.choices import decided, once, one
from opferry.exporter.capture.control_flow.operators.plain_python import IN_PLACE_OF, ON_SEQUENCES
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.syntax.converting import (
    as_written,
    cells_of,
    converted,
    provided,
    rebuilt,
)
from opferry.exporter.capture.control_flow.tracing import empty_axes, lists
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT, Recording
from opferry.exporter.capture.control_flow.tracing.survey import note_failure
from opferry.exporter.capture.control_flow.values import (
    Cursor,
    Function,
    Value,
    has_run,
    has_varying_length,
    is_traced,
)
from opferry.exporter.diagnostics.origin import OURS, is_model
from opferry.exporter.state.holders import CachedFunction, read
from opferry.exporter.state.preserving import CALLED

Arguments = Sequence[Value]
Keywords = Mapping[str, Value]
#: Among the attributes of a function that stands in for another during capture: what to call.
STANDS_FOR = "opferry_stands_for"
_PLAIN = (type(None), int, float, str, bytes, type, torch.dtype, torch.device)
# These call the functions that they are given, and keep none of them.
_HIGHER_ORDER = (
    *("_functools", "itertools", "torch.func", "torch._functorch", "torch.autograd"),
    *("torch.utils.checkpoint", "torch.utils._pytree"),
)
# These compile the functions that they are given, from their bytecode.
_COMPILING = ("torch._higher_order_ops", "torch.ops.higher_order", "torch.nn.attention")
# These only move or show a value, so text or a list that depends on the input is safe with them.
_HANDING_ON = {"append", "extend", "insert", "update", "setattr", "__setattr__", "__setitem__"}
_HANDING_ON |= {"isinstance", "type", "id", "list", "tuple", "dict", "hasattr", "callable", "write"}
_SPELLING = {"format", "join", "str", "repr", "dedent", "strip", "rstrip", "lstrip", "add"}
_LIBRARIES = {"builtins", "itertools", "collections", "_functools", "_operator", "numpy", "math"}
_LIBRARIES |= {"re", "hashlib", "statistics", "_heapq", "bisect", "_bisect", "json", "zlib"}
_TAKING_FUNCTIONS = {"map", "filter", "sorted", "sort", "max", "min"}


@provided
def call(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    """``function(*args, **kwargs)``."""
    recording = CURRENT.get(None)
    if recording is None:
        return (callee(function) or function)(*args, **kwargs)
    for value in (function, *args, *kwargs.values()):
        one(value)
    if type(function) in METHODS and function.__name__ in empty_axes.COUNTING:
        for value in (function.__self__, *args[:1]):  # type: ignore[attr-defined]
            empty_axes.measured(value)
    if recording.plan.traces_numpy:
        function, args = arrays.with_tensors(function, args, kwargs)  # type: ignore[assignment]
    ours = replacement_of(function, args) or checks.assertion(function)
    if ours and (result := once(lambda: ours(*args, **kwargs))) is not NotImplemented:
        return result
    if type(function) is functools.partial and function not in (builtins.max, builtins.min):
        return call(function.func, *function.args, *args, **{**function.keywords, **kwargs})
    if function is iter and len(args) == 1 and _needs_cursor(recording, args[0]):
        return Cursor(args[0])
    if id(function) in ON_SEQUENCES:
        is_next = function is next
        if any(type(x) is Cursor if is_next else has_varying_length(x) for x in args):
            function = converted(ON_SEQUENCES[id(function)])  # type: ignore[assignment]
    if draws.concerns_chance(function):
        return draws.call(function, args, kwargs)
    if target := callee(function):
        return once(lambda: sources.call_converted(target, *args, **kwargs))
    if _is_remark(function):
        # No line of the file can print, and one of a side might never run in PyTorch.
        is_silent = recording.region is not recording.root
        return None if is_silent else once(lambda: function(*args, **kwargs))
    if (found := lookups.call_with_key(function, args)) is not NotImplemented:
        function, args = found
    if not _takes_conditions(function):
        # Code that is not converted may ask ``flag is True``, so it gets each answer in turn.
        plain = lambda x: decided(x) if type(x) is torch.SymBool else x  # noqa: E731
        args, kwargs = tuple(map(plain, args)), {name: plain(x) for name, x in kwargs.items()}
    if recording.plan.treated and recording.plan.has(sources.here(), "enumerate"):
        args, kwargs = tuple(map(_enumerated, args)), {k: _enumerated(x) for k, x in kwargs.items()}
    return once(lambda: _call_unconverted(recording, function, args, kwargs))


def _enumerated(value: Value) -> Value:
    """The argument with plain numbers in place of those that have few values."""
    if type(value) in (list, tuple) and any(type(each) is torch.SymInt for each in value):
        return type(value)(map(_enumerated, value))
    if type(value) is not torch.SymInt:
        return value
    *first, last = shapes.few_values(CURRENT.get().env, shapes.expression(value)) or [value]
    return next((each for each in first if decided(value == each)), last)


def _needs_cursor(recording: Recording, items: Value) -> bool:
    is_sequence = isinstance(items, torch.Tensor | list | tuple | range)
    return has_run(items) or (is_sequence and recording.plan.carries_iterators)


def callee(function: object) -> Function | None:
    """What converted code calls in the place of the function, if that takes traced values."""
    if isinstance(function, FunctionType):
        return _converted_function(function)
    if isinstance(function, MethodType):
        is_module_call = function.__func__ is torch.nn.Module.__call__
        inner = function.__func__ if is_module_call else callee(function.__func__)
        return inner and MethodType(inner, function.__self__)
    method = getattr(type(function), "__call__", None)  # noqa: B004
    is_python = isinstance(method, FunctionType) and not isinstance(function, type)
    return callee(MethodType(method, function)) if is_python else None  # type: ignore[arg-type]


def _converted_function(function: FunctionType) -> Function | None:
    recording = CURRENT.get(None)
    if recording and (patch := recording.patches.get(function)):
        return patch
    if function in IN_PLACE_OF:
        return converted(IN_PLACE_OF[function])
    if original := vars(function).get(STANDS_FOR):
        return callee(original) or original
    is_layer = is_model(function.__code__.co_filename) and not has_torch_function_hook(function)
    if is_layer or runs_hooks(function):
        new = converted(function)
        CALLED.get(set()).add(function)
        for snapshot in recording.snapshots if recording and is_layer else ():
            snapshot.enter(function, is_watched=new is not None)
        return new
    # A decorator of PyTorch's or Python's, such as no_grad, holds the function in its closure.
    wrapped = vars(function).get("__wrapped__")
    is_theirs = not function.__code__.co_filename.startswith(OURS)
    for name, cell in cells_of(function).items() if wrapped and is_theirs else ():
        if read(cell).get("") is wrapped:
            inner = callee(wrapped)
            return inner and rebuilt(function, function.__code__, **{name: CellType(inner)})
    return None


def _is_remark(function: object) -> bool:
    """Whether all that the function does is to tell the user something."""
    is_logger = isinstance(getattr(function, "__self__", None), logging.Logger)
    is_logging = is_logger or getattr(function, "__module__", None) == "logging"
    words = ("debug", "info", "warn", "error", "critical", "exception", "log")
    is_telling = is_logging and getattr(function, "__name__", "").startswith(words)
    return is_telling or function is print or function is warnings.warn


def _takes_conditions(function: object) -> bool:
    name = getattr(function, "__name__", "")
    return name in _HANDING_ON or name.startswith(("sym_", "guard_", "statically_", "scalar_"))


def _package_of(function: object) -> str:
    kind = getattr(function, "__objclass__", type(getattr(function, "__self__", None)))
    kind = kind if kind is not type(None) else type(function)
    return str(getattr(function, "__module__", None) or kind.__module__)


def _call_unconverted(
    recording: Recording, function: Function, args: Arguments, kwargs: Keywords
) -> Value:
    owner = getattr(function, "__self__", None)
    given, name = (owner, *args, *kwargs.values()), getattr(function, "__name__", "")
    package = _package_of(function)
    if type(getattr(function, "__func__", function)) is CachedFunction:
        return _call_cached(recording, function, args, kwargs)
    if type(function) is FunctionType and package != "functools" and "dispatch" in vars(function):
        kind = replacement_of(type, args[:1])  # As functools.singledispatch picks a function.
        return call(function.dispatch(kind(args[0]) if kind else type(args[0])), *args, **kwargs)  # type: ignore[attr-defined]
    if isinstance(function, type):
        recording.snapshots[0].add([("", function)])
    is_library = package.partition(".")[0] in _LIBRARIES
    if is_library and name not in _HANDING_ON and not _is_error(function, owner):
        takes_text = name in _SPELLING or lookups.is_lookup(function)
        if not takes_text and any(map(keys.is_traced_text, given)):
            keys.refuse_text()
        if any(map(has_run, given)):
            lists.refuse_use(f"calls {name} on")
    if package.startswith(_HIGHER_ORDER) or name in _TAKING_FUNCTIONS:
        args = [_as_callback(x) for x in args]
        kwargs = {key: _as_callback(x) for key, x in kwargs.items()}
    if package.startswith(_COMPILING):
        args, kwargs = pytree.tree_map(as_written, (args, kwargs))
    try:
        return sources.as_model(function, *args, **kwargs)
    except Exception as error:
        if any(map(is_traced, given)) and not hasattr(error, "opferry_operator"):
            note_failure(recording, error, function, args, kwargs)
        raise


def _is_error(function: object, owner: object) -> bool:
    """Whether the call makes an exception, which may hold any text."""
    return issubclass(function if isinstance(function, type) else type(owner), BaseException)


def _as_callback(value: Value) -> Value:
    if any(value is each for each in (int, float, bool, len, round)):
        return functools.partial(call, value)
    return (isinstance(value, FunctionType | MethodType) and callee(value)) or value


def _call_cached(recording: Recording, function: Value, args: Arguments, kwargs: Keywords) -> Value:
    """``functools.lru_cache`` must keep nothing that is traced."""
    if isinstance(function, MethodType):
        function, args = function.__func__, (function.__self__, *args)
    are_plain = all(isinstance(leaf, _PLAIN) for leaf in pytree.tree_leaves((args, kwargs)))
    if are_plain and not keys.is_traced_key((*args, *kwargs.values())):
        with contextlib.suppress(Exception), untraced():
            result = function(*args, **kwargs)
            if not any(map(is_traced, pytree.tree_leaves(result))):
                for snapshot in recording.snapshots:
                    snapshot.add([(function.__name__, result)])
                return result
            function.cache_clear()
    inner = function.__wrapped__
    return sources.call_converted(callee(inner) or inner, *args, **kwargs)
