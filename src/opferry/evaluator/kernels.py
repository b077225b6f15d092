"""The kernel contract, shared by the evaluator and the ONNX Runtime session."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import onnx

Attributes = Mapping[str, Any]
Kernel = Callable[..., Any]
Key = tuple[str, str]


class KernelError(RuntimeError):
    """A node has no kernel, or its kernel failed. What the kernel raised is the ``__cause__``."""


def key_of(domain: str, op_type: str) -> Key:
    """``""`` and ``"ai.onnx"`` are one domain."""
    return ("" if domain == "ai.onnx" else domain), op_type


def checked_kernels(kernels: Mapping[Key, Kernel] | None) -> dict[Key, Kernel]:
    """Validate a ``kernels=`` argument, and return a copy with normalised keys."""
    if not isinstance(kernels, Mapping | None):
        raise TypeError(
            f"kernels maps (domain, op_type) to a function; got {type(kernels).__name__}."
        )
    checked: dict[Key, Kernel] = {}
    for key, kernel in (kernels or {}).items():
        if not (isinstance(key, tuple) and len(key) == 2 and all(isinstance(k, str) for k in key)):
            raise TypeError(f"A kernel's key is (domain, op_type), as ('', 'Abs'); got {key!r}.")
        if not callable(kernel):
            raise TypeError(f"The kernel for {key!r} must be callable; got {kernel!r}.")
        if checked.setdefault(key_of(*key), kernel) is not kernel:
            raise ValueError(f"Two kernels for {key[1]}: '' and 'ai.onnx' are one domain.")
    return checked


def name_of(kernel: Kernel | None, key: Key, library: str = "python") -> str:
    """The kernel's ``name`` attribute, or else ``<library>:<device>:<domain>:<op_type>``."""
    name = getattr(kernel, "name", None)
    if name and isinstance(name, str):
        return name
    return f"{library}:cpu:{key[0] or 'ai.onnx'}:{key[1]}"


def describe(node: onnx.NodeProto) -> str:
    """Name a node so that the reader can find it, even if it has no name."""
    operator = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
    if node.name:
        return f"node {node.name!r} ({operator})"
    return f"the {operator} node that computes {next(filter(None, node.output), '')!r}"


class Expected(NamedTuple):
    """What the model says of one output. ``None`` stands for unknown."""

    dtype: np.dtype | None = None
    shape: tuple[int | None, ...] | None = None
    guessed: bool = False

    @classmethod
    def of(cls, declared: onnx.TypeProto) -> "Expected":
        tensor = declared.tensor_type
        if not tensor.elem_type:
            return cls()
        dims = (d.dim_value if d.HasField("dim_value") else -1 for d in tensor.shape.dim)
        shape = tuple(None if d < 0 else d for d in dims) if tensor.HasField("shape") else None
        return cls(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)

    def admits(self, shape: tuple[int, ...]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(want in (None, got) for want, got in zip(self.shape, shape, strict=True))
        )


class BoundKernel:
    """One kernel at one node: calls it, and holds what it returns to the contract."""

    def __init__(
        self, node: onnx.NodeProto, kernel: Kernel, name: str, expected: Sequence[Expected]
    ) -> None:
        self.node, self.kernel, self.name, self.expected = node, kernel, name, tuple(expected)
        self._subject = f"Kernel {name!r} at {describe(node)}"
        self._outputs = tuple(node.output)

    def __call__(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        try:
            result = self.kernel(self.node, *inputs)
        except Exception as error:
            self.fail(error)
        return self.check(result)

    def fail(self, error: BaseException) -> NoReturn:
        """Raise what the kernel raised, with the node's name unless it is an interrupt."""
        if not isinstance(error, Exception):
            raise error
        raise self._error(f"raised {type(error).__name__}: {_text(error)}") from error

    def check(self, result: Any) -> tuple[Any, ...]:
        """Return one C-contiguous array for each output, and ``None`` for an omitted one."""
        return tuple(self._check(i, value) for i, value in enumerate(self._split(result)))

    def _split(self, result: Any) -> Sequence[Any]:
        if result is None:
            raise self._error("returned None. A kernel returns an array or a tuple of arrays.")
        # A list is an ONNX sequence, unless the node can only mean tensors.
        tensors = len(self._outputs) != 1 or self.expected[0].dtype is not None
        several = isinstance(result, tuple) or (isinstance(result, list) and tensors)
        values = list(result) if several else [result]
        if len(values) > len(self._outputs) or any(self._outputs[len(values) :]):
            raise self._error(
                f"returned {len(values)} output(s), but the node has {len(self._outputs)}."
            )
        return values + [None] * (len(self._outputs) - len(values))

    def _check(self, index: int, value: Any) -> Any:
        name, expected = self._outputs[index], self.expected[index]
        if not name:
            return None
        if expected.dtype is None and isinstance(value, list):
            return [self._check(index, item) for item in value]
        if not isinstance(value, np.ndarray | np.generic) or isinstance(value, np.ma.MaskedArray):
            kind = "None" if value is None else f"a {type(value).__name__}"
            raise self._error(f"returned {kind} for output {name!r}, not a plain NumPy array.")
        array = np.asarray(value, order="C")
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder())
        if array.dtype.kind == "U" and expected.dtype == np.dtype(object):
            array = array.astype(object)
        if expected.dtype is not None and array.dtype != expected.dtype:
            reason = (
                f"the model gives it no type, so {expected.dtype} was assumed. "
                "Declare its type in the graph's value_info."
                if expected.guessed
                else f"the model expects {expected.dtype}."
            )
            raise self._error(f"returned {array.dtype} for output {name!r}, but {reason}")
        if not expected.admits(array.shape):
            raise self._error(
                f"returned shape {array.shape} for output {name!r}, "
                f"but the model expects {expected.shape}."
            )
        return array

    def _error(self, what: str) -> KernelError:
        return KernelError(f"{self._subject} {what}")


def _text(error: Exception) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message cannot be printed)"
