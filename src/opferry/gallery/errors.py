"""Show an error that a tutorial provokes, and nothing else."""

import contextlib
import io
import logging
import re
import textwrap
import warnings
from collections.abc import Iterator

import onnxruntime

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_WARNINGS, _FATAL_ONLY = 2, 4


def hide_stock_noise() -> None:
    warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    logger.addFilter(lambda record: "torchvision" not in record.getMessage())


@contextlib.contextmanager
def expect_error(text: str) -> Iterator[None]:
    """Print the line that holds ``text`` in the error that the block raises, or in its causes.

    Raises ``AssertionError`` if the block succeeds, or fails in another way.
    """
    logging.disable(logging.CRITICAL)  # PyTorch logs and prints pages about a failed capture.
    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    try:
        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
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
    finally:
        logging.disable(logging.NOTSET)
        onnxruntime.set_default_logger_severity(_WARNINGS)
    raise AssertionError(f"Expected an error that says {text!r}, but there was none.")
