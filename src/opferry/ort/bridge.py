"""The Python side of ``src/native/bridge``, through which ONNX Runtime calls a kernel."""

import contextlib
import ctypes
import functools
import importlib
import re
import secrets
import weakref
from collections import Counter, deque
from typing import Any, NamedTuple, NoReturn

import numpy as np
import onnx
import onnx_ir as ir

from opferry.evaluator.kernels import BoundKernel, Expected, Kernel
from opferry.ort.library import library_path
from opferry.ort.types import PLAIN_TYPES

DOMAIN, OP_TYPE = "opferry.python", "PythonKernel"

#: From this many bytes on, finding the caller's array is cheaper than copying it.
LARGE = 256 << 10


@functools.cache
def _extension() -> Any:
    """Imported on first use, since an installation without a compiler has none."""
    library_path()  # The two are built together, and its error says what to do.
    module = importlib.import_module("opferry.ort._bridge")
    module.dtypes.update({int(each): (each.numpy(), each.bitwidth // 8) for each in PLAIN_TYPES})
    return module


def bridge_path() -> str:
    return _extension().__file__


def can_pass(value: ir.Value) -> bool:
    """Whether the value can cross the bridge, as far as its type is known."""
    return not value.type or (isinstance(value.type, ir.TensorType) and value.dtype in PLAIN_TYPES)


class Host:
    """What the kernels of one session share: the counts, and the memory of large inputs."""

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        #: The large feeds of each run in progress, which kernels may read in place.
        self.loans: dict[int, list[np.ndarray]] = {}
        # Fresh pages cost several times the copy into them, so unreferenced buffers are reused.
        self._spare: deque[np.ndarray] = deque(maxlen=4)

    def memory(self, address: int, size: int) -> np.ndarray:
        """These bytes, read-only, in memory that lasts for as long as anything refers to it."""
        for loan in list(self.loans.values()):
            for array in loan:
                start = address - array.ctypes.data
                if array.flags.c_contiguous and 0 <= start <= array.nbytes - size:
                    return _read_only(np.asarray(array).reshape(-1).view(np.uint8), start, size)
        buffer = self._buffer(size)
        ctypes.memmove(buffer.ctypes.data, address, size)
        memory = _read_only(buffer, 0, size)
        weakref.finalize(memory.base, self._spare.append, buffer).atexit = False
        return memory

    def _buffer(self, size: int) -> np.ndarray:
        with contextlib.suppress(IndexError):
            for _ in range(len(self._spare)):
                buffer = self._spare.popleft()
                if size <= buffer.size <= 2 * size:
                    return buffer
                self._spare.append(buffer)
        return np.empty(size, np.uint8)


def _read_only(data: np.ndarray, start: int, size: int) -> np.ndarray:
    # Unlike a flag on an array, this cannot be undone with setflags.
    return np.frombuffer(data.data.toreadonly(), np.uint8, size, start)


class Plan(NamedTuple):
    """What the bridge needs to make the usual call with no Python of ours. It reads by place."""

    kernel: Kernel
    node: onnx.NodeProto
    calls: Counter[str]
    name: str
    outputs: tuple[Expected, ...]


class HostedKernel:
    """The kernel of one node. The bridge finds it by ``id`` for as long as it lives."""

    def __init__(self, bound: BoundKernel, host: Host) -> None:
        self._bound, self.memory = bound, host.memory
        # ORT takes no gaps among variadic inputs or outputs, so the node in the graph has none.
        absent = [index for index, name in enumerate(bound.node.input) if not name]
        kernel = functools.partial(_with_gaps, bound.kernel, absent) if absent else bound.kernel
        outputs = bound.expected
        if not all(bound.node.output):
            # No result matches an unknown type, so each goes through `check`.
            outputs = tuple(Expected() for name in bound.node.output if name)
        self.plan = Plan(kernel, bound.node, host.calls, bound.name, outputs)
        # Random, so that no model file can name a kernel of another session.
        self.id = key = secrets.randbits(63)
        kernels = _extension().kernels
        kernels[key] = weakref.ref(self, lambda _: kernels.pop(key, None))

    def check(self, result: Any) -> tuple[np.ndarray, ...]:
        return tuple(array for array in self._bound.check(result) if array is not None)

    def fail(self, error: BaseException) -> NoReturn:
        self._bound.fail(error)


def _with_gaps(kernel: Kernel, absent: list[int], node: onnx.NodeProto, *given: Any) -> Any:
    inputs = list(given)
    for index in absent:
        inputs.insert(index, None)
    return kernel(node, *inputs)


def failure_behind(error: Exception) -> BaseException | None:
    """The exception in a kernel that caused this error of ONNX Runtime, if one did."""
    tickets = re.findall(r"\[opferry failure (\d+)\]", str(error))
    failures = [_extension().failures.pop(int(ticket), None) for ticket in tickets]
    return next((failure for failure in failures if failure is not None), None)
