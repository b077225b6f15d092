"""Stop Python code that does not end, such as a loop in a custom operator on made-up values."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    """Raise ``TimeoutError`` in the block once the time is up."""
    if seconds is None:
        yield
        return
    thread = ctypes.c_ulong(threading.get_ident())
    interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc
    timer = threading.Timer(seconds, interrupt, (thread, ctypes.py_object(TimeoutError)))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
