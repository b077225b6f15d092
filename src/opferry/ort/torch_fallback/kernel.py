"""Run a fallback node with PyTorch. Only ``allow_torch=True`` imports this module."""

import secrets
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch

from opferry.compat.operators import pytree, schema
from opferry.evaluator.kernels import KernelError, describe
from opferry.ort.torch_fallback import node_format
from opferry.ort.torch_fallback.node_format import Argument
from opferry.ort.torch_fallback.policy import find_operator, refusal

# The only objects that a string in a model file can stand for.
_NAMED: dict[str, dict[str, Any]] = {
    kind: {str(v).removeprefix("torch."): v for v in vars(torch).values() if type(v) is cls}
    for kind, cls in (("ScalarType", torch.dtype), ("MemoryFormat", torch.memory_format))
} | {"Layout": {"strided": torch.strided}, "Device": {"cpu": torch.device("cpu")}}

# NumPy has these only through ml_dtypes, which PyTorch does not know. Their bits cross instead.
_EXOTIC = {
    getattr(torch, dtype.numpy().name): dtype.numpy()
    for dtype in ir.DataType
    if dtype.name.startswith(("BFLOAT16", "FLOAT8"))
}
_TORCH_TYPES = {numpy_type: torch_type for torch_type, numpy_type in _EXOTIC.items()}
_NUMBER_TYPES = {bool: np.bool_, int: np.int64, float: np.float32}
_drawing = threading.RLock()


class TorchKernel:
    """The kernel of one fallback node. Making it refuses a node that may not run."""

    def __init__(self, node: onnx.NodeProto) -> None:
        try:
            self._load(node_format.read_call(node))
        except ValueError as error:
            raise KernelError(f"PyTorch is refused for {describe(node)}: {error}.") from None

    def _load(self, call: node_format.Call) -> None:
        operator = find_operator(call.operator, call.overload)
        if operator is None:
            raise ValueError(
                f"{call.operator} (overload {call.overload!r}) is not a tensor operator that is "
                "registered in this process. Import the package or module that defines it first"
            )
        if reason := refusal(operator):
            raise ValueError(reason)
        formals = {formal.name: formal for formal in schema(operator).arguments}
        self._arguments: dict[str, Argument] = {}
        for index, argument in enumerate(call.arguments):
            # An extension that declares no schema has the arguments _0, _1 and so on.
            formal = formals.get(argument.name) or formals.get(f"_{index}")
            if formal is None or formal.name in self._arguments:
                raise ValueError(f"{schema(operator)} has no place for {argument.name!r}")
            self._arguments[formal.name] = argument._replace(value=_constant(argument, formal))
        self._operator, self._outputs = operator, call.outputs
        self._written = [n for n, f in formals.items() if f.alias_info and f.alias_info.is_write]
        self._generator = next((n for n, f in formals.items() if "Generator" in str(f.type)), None)
        self._random = bool(self._generator) or torch.Tag.nondeterministic_seeded in operator.tags

    def __call__(self, node: onnx.NodeProto, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        inputs = iter(arrays)
        named = {name: _value(argument, inputs) for name, argument in self._arguments.items()}
        # The caller's own modes must not reach into the model.
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            result = self._draw(named) if self._random else self._operator(**named)
        results = pytree.tree_leaves([result, *(named.get(name) for name in self._written)])
        return tuple(_to_array(results[index]) for index in self._outputs)

    def _draw(self, named: dict[str, Any]) -> Any:
        """Run a random operator, and leave the process's random state as it was."""
        seed = secrets.randbits(63)
        if self._generator is not None:
            return self._operator(**named | {self._generator: torch.Generator().manual_seed(seed)})
        with _drawing, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self._operator(**named)


def _constant(argument: Argument, formal: Any) -> Any:
    kind = str(formal.real_type).removeprefix("Optional[").removesuffix("]")
    if kind in _NAMED and argument.kind != "none":
        if not isinstance(argument.value, str) or argument.value not in _NAMED[kind]:
            raise ValueError(f"{argument.value!r} is not a {kind} that it may use")
        return _NAMED[kind][argument.value]
    if "bool" in kind and argument.kind == "attribute":
        return np.array(argument.value, bool).tolist()
    return argument.value


def _value(argument: Argument, inputs: Iterator[np.ndarray]) -> Any:
    if argument.kind == "attribute":
        return argument.value
    values = [
        None if kind == "none" else _from_array(next(inputs), kind) for kind in argument.kinds
    ]
    return values[0] if isinstance(argument.kind, str) else values


def _from_array(array: np.ndarray, kind: str) -> Any:
    if kind == "number":
        return array.item()
    # PyTorch has no read-only tensors, so it gets a copy.
    if array.dtype in _TORCH_TYPES:
        bits = torch.from_numpy(array.view(f"i{array.itemsize}").copy())
        return bits.view(_TORCH_TYPES[array.dtype])
    tensor = torch.from_numpy(array.copy()).contiguous()
    if kind != "complex":
        return tensor
    if tensor.shape[-1:] != (2,):
        raise ValueError(f"a complex input needs a last axis of 2, but its shape is {array.shape}")
    return torch.complex(tensor[..., 0], tensor[..., 1]).contiguous()


def _to_array(result: Any) -> Any:
    if type(result) in _NUMBER_TYPES:
        return np.array(result, _NUMBER_TYPES[type(result)])
    if not isinstance(result, torch.Tensor):
        return result
    if result.is_complex():
        result = torch.view_as_real(result.resolve_conj())
    if result.dtype in _EXOTIC:
        bits = result.resolve_neg().view(torch.int16 if result.itemsize == 2 else torch.int8)
        return bits.numpy(force=True).view(_EXOTIC[result.dtype])
    return result.numpy(force=True)
