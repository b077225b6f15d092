"""Tell the reader which stage a long export is in."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

#: Is told of each stage as it begins.
Begin = Callable[[str], None]
_PATIENCE = 5.0  # Seconds.


@contextlib.contextmanager
def progress(verbose: bool | None) -> Iterator[Begin]:
    """Yields what to call as each stage begins. By default, a short export shows nothing."""
    started, stage = time.monotonic(), ""

    def show() -> None:
        line = f"[opferry {time.monotonic() - started:5.1f} s] {stage}"
        print(line, file=sys.stdout if verbose else sys.stderr, flush=True)

    def begin(name: str) -> None:
        nonlocal stage
        stage = name
        if verbose or timer.finished.is_set():
            show()

    timer = threading.Timer(_PATIENCE, show)
    if verbose is None:
        timer.start()
    try:
        yield begin
    finally:
        timer.cancel()
