"""Show an error that a tutorial provokes, and nothing else."""

import contextlib
import io
import logging
import os
import re
import sys
import textwrap
import warnings
from collections.abc import Iterator

from opferry.compat.logs import hide_missing_torchvision

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def hide_stock_noise() -> None:
    warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
    hide_missing_torchvision()


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """PyTorch and ONNX Runtime log and print pages about a failure, from C++ too."""
    with contextlib.ExitStack() as undo, open(os.devnull, "w") as nowhere:
        sys.stdout.flush()
        for stream in (1, 2):
            saved = os.dup(stream)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, stream)
            os.dup2(nowhere.fileno(), stream)
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield


@contextlib.contextmanager
def expect_error(text: str) -> Iterator[None]:
    """Print the line that holds ``text`` in the error that the block raises, or in its causes.

    :return: A context manager, for use in a ``with`` statement.
    :raises AssertionError: If the block succeeds, or fails with another error.
    """
    try:
        with _silence():
            yield
    except Exception as error:
        chain: list[BaseException] = [error]
        while chain[-1].__cause__ is not None:
            chain.append(chain[-1].__cause__)
        for cause in reversed(chain):
            for line in _COLOUR.sub("", str(cause)).splitlines():
                if text in line:
                    print(textwrap.fill(f"{type(cause).__name__}: {line.strip()}", 88))
                    return
        raise AssertionError(f"Expected an error that says {text!r}.") from error
    raise AssertionError(f"Expected an error that says {text!r}, but there was none.")
