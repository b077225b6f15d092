"""Stop a run that does not end, such as a loop that cannot converge on made-up values."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def after(seconds: float | None, action: Callable[[], object]) -> Iterator[None]:
    """Call the action from another thread if the block is still running when the time is up."""
    if seconds is None:
        yield
        return
    timer = threading.Timer(seconds, action)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def deadline(seconds: float | None) -> contextlib.AbstractContextManager[None]:
    """Raise ``TimeoutError`` in the block's Python code once the time is up."""
    thread, error = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(TimeoutError)
    return after(seconds, lambda: ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error))
