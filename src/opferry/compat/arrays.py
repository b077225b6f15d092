"""NumPy's functions on PyTorch's tensors, as ``torch.compile`` uses them."""

from collections.abc import Callable
from typing import Any

from torch import _numpy

TracedArray = _numpy.ndarray


def on_tensors(function: object) -> Callable[..., Any] | None:
    """The twin of a function of NumPy that takes a ``TracedArray``, if PyTorch has one."""
    path = f"{getattr(function, '__module__', 'numpy')}.{getattr(function, '__name__', '')}"
    package, *names = path.split(".")
    twin: object = _numpy
    for name in names:
        twin = getattr(twin, name, None)
    return twin if package == "numpy" and callable(twin) else None
