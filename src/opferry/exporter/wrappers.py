"""Stand-ins for a package's plain Python functions, which no torch function mode can see."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

__all__ = ["wrapper_stand_in", "wrappers_replaced"]

Function = TypeVar("Function", bound=Callable[..., Any])

_STAND_INS: dict[str, Callable[..., Any]] = {}
_replacing = threading.RLock()


def wrapper_stand_in(name: str) -> Callable[[Function], Function]:
    """Run the function in place of ``"package.function"`` during capture, if that is imported.

    It gets every argument by name, defaults filled in.
    """

    def decorate(function: Function) -> Function:
        _STAND_INS[name] = function
        return function

    return decorate


@contextlib.contextmanager
def wrappers_replaced() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, stand_in in _STAND_INS.items():
            package, _, attribute = name.rpartition(".")
            found: Any = getattr(sys.modules.get(package), attribute, None)
            original = inspect.unwrap(found)  # A decorator's own function is a closure.
            if inspect.isfunction(original) and not original.__closure__:
                stack.enter_context(_replaced(original, stand_in))
        yield


def _trampoline(*args: Any, opferry_call: Callable[..., Any], **kwargs: Any) -> Any:
    return opferry_call(*args, **kwargs)


@contextlib.contextmanager
def _replaced(original: Any, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Swap the function's body, not its name: the model has long since imported that name."""
    with _replacing:
        saved = original.__code__, original.__kwdefaults__
        signature = inspect.signature(original)

        def call(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return stand_in(**bound.arguments)

        if original.__code__ is not _trampoline.__code__:
            original.__code__, original.__kwdefaults__ = (
                _trampoline.__code__,
                {"opferry_call": call},
            )
        try:
            yield
        finally:
            original.__code__, original.__kwdefaults__ = saved
