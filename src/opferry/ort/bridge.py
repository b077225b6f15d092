"""The Python side of ``src/native/bridge``, through which ONNX Runtime calls a kernel."""

import re
import secrets
import threading
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from opferry.ort import _bridge  # type: ignore[attr-defined]
from opferry.runtime.kernels import BoundKernel

__all__ = ["DOMAIN", "LIBRARY", "OP_TYPE", "Host", "HostedKernel", "can_pass", "failure_behind"]

DOMAIN, OP_TYPE = "opferry.python", "PythonKernel"
LIBRARY: str = _bridge.__file__

#: From this many bytes on, finding the caller's array is cheaper than copying it.
LARGE = 256 << 10

_bridge.dtypes.update(
    (int(dtype), (dtype.numpy(), dtype.bitwidth // 8))
    for dtype in ir.DataType
    if dtype == ir.DataType.BOOL
    or ((dtype.is_integer() or dtype.is_floating_point()) and dtype.bitwidth >= 8)
)


def can_pass(value: ir.Value) -> bool:
    """Whether the value can cross the bridge, as far as its type is known."""
    return value.type is None or (
        isinstance(value.type, ir.TensorType) and value.dtype in _bridge.dtypes
    )


class Host:
    """What the kernels of one session share."""

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.counting = threading.Lock()
        #: The large feeds of each run in progress.
        self.loans: dict[int, list[np.ndarray]] = {}

    def lend(self, feeds: Iterable[Any]) -> list[np.ndarray]:
        """Let kernels read these arrays in place, until ``take_back`` gets the result."""
        loan = [x for x in feeds if isinstance(x, np.ndarray) and x.nbytes >= LARGE]
        if loan:
            self.loans[id(loan)] = loan
        return loan

    def take_back(self, loan: list[np.ndarray]) -> None:
        self.loans.pop(id(loan), None)


class HostedKernel:
    """The kernel of one node. The bridge finds it by ``id`` for as long as it lives."""

    def __init__(self, bound: BoundKernel, host: Host) -> None:
        self._bound, self._host, self._name = bound, host, bound.name
        # ORT takes no gaps among variadic inputs or outputs, so the node in the graph has none.
        self._absent = [i for i, name in enumerate(bound.node.input) if not name]
        self._omits = not all(bound.node.output)
        # Random, so that no model file can name a kernel of another session.
        self.id = key = secrets.randbits(63)
        kernels = _bridge.kernels
        kernels[key] = weakref.ref(self, lambda _: kernels.pop(key, None))

    def __call__(self, inputs: tuple[Any, ...]) -> tuple[np.ndarray, ...]:
        for index in self._absent:
            inputs = (*inputs[:index], None, *inputs[index:])
        with self._host.counting:
            self._host.calls[self._name] += 1
        outputs = self._bound(inputs)
        return tuple(y for y in outputs if y is not None) if self._omits else outputs

    def borrow(self, address: int, size: int) -> np.ndarray | None:
        """The bytes at this address, read-only, if an array that the caller fed holds them."""
        for loan in list(self._host.loans.values()):
            for array in loan:
                start = address - array.ctypes.data
                if array.flags.c_contiguous and 0 <= start <= array.nbytes - size:
                    memory = np.asarray(array).reshape(-1).view(np.uint8)[start : start + size]
                    return np.frombuffer(memory.data.toreadonly(), np.uint8)
        return None


def failure_behind(error: Exception) -> BaseException | None:
    """The exception in a kernel that caused this error of ONNX Runtime, if one did."""
    tickets = re.findall(r"\[opferry failure (\d+)\]", str(error))
    failures = [_bridge.failures.pop(int(ticket), None) for ticket in tickets]
    return next((failure for failure in failures if failure is not None), None)
