"""Replace an attribute for a while, for the exporting thread. The exporter's lock guards this."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Iterator
from typing import Any


def _for_this_thread(ours: Any, theirs: Any) -> Any:
    """What acts as ``ours`` in this thread, and as ``theirs`` in any other."""
    thread = threading.get_ident()
    if isinstance(ours, staticmethod):
        return staticmethod(_for_this_thread(ours.__func__, theirs))
    if isinstance(ours, property):
        return ours.getter(_for_this_thread(ours.fget, theirs.fget))
    if not callable(ours) or not callable(theirs):
        return ours

    def routed(*args: object, **kwargs: object) -> object:
        return (ours if threading.get_ident() == thread else theirs)(*args, **kwargs)

    return routed if isinstance(ours, type) else functools.update_wrapper(routed, ours)


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[Any], value: object) -> Iterator[None]:
    """Give the context variable this value in the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Set the attribute in the block. A function is replaced for the present thread alone."""
    is_own, original = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, _for_this_thread(value, getattr(owner, name, None)))
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)
