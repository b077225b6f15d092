"""Noise in PyTorch's logs and warnings. This module does not import torch."""

import contextlib
import functools
import io
import logging
import sys
import warnings
from collections.abc import Iterator

from opferry.compat.patching import patched


@functools.cache
def hide_missing_torchvision() -> None:
    """The registry warns about each torchvision operator when that package is absent."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    logger.addFilter(lambda record: "torchvision" not in record.getMessage())


def without_logs() -> contextlib.AbstractContextManager[None]:
    """Drop what this thread logs."""
    return patched(logging.Logger, "handle", lambda logger, record: None)


def without_warnings() -> contextlib.AbstractContextManager[None]:
    """Drop the warnings of this thread. A filter would drop those of every thread."""
    return patched(warnings, "warn", lambda *args, **kwargs: None)


@contextlib.contextmanager
def quiet_on_failure() -> Iterator[None]:
    """Drop what this thread logs, and what it prints to stderr before an exception."""
    printed = io.StringIO()
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_logs())
        if hasattr(sys.stderr, "__dict__"):
            stack.enter_context(patched(sys.stderr, "write", printed.write))
        yield
    sys.stderr.write(printed.getvalue())
