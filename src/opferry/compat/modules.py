"""The insides of PyTorch's modules: how they are called, and where they keep their tensors."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.ao.quantization import _learnable_fake_quantize
from torch.export import _trace

from opferry.compat.patching import patched

LearnableFakeQuantize = _learnable_fake_quantize._LearnableFakeQuantize
grouped_mm = torch._grouped_mm  # What torch.nn.functional.grouped_mm calls.
pack_padded = torch._pack_padded_sequence


@contextlib.contextmanager
def flat_weights(layer: Any) -> Iterator[list[torch.Tensor]]:
    """A recurrent layer's weights. Its cached list of them is left as it was: it is no state."""
    cached = layer._flat_weights, layer._flat_weight_refs
    layer._update_flat_weights()
    try:
        yield layer._flat_weights
    finally:
        layer._flat_weights, layer._flat_weight_refs = cached


def without_idle_conversions() -> contextlib.AbstractContextManager[None]:
    """``layer.to(dtype)`` swaps the weights even if it changes none, which capture cannot do."""
    apply = torch.nn.Module._apply

    def unless_idle(module: torch.nn.Module, convert: Any, recurse: bool = True) -> Any:
        pairs = ((x, convert(x)) for x in (*module.parameters(), *module.buffers()))
        is_idle = all((x.dtype, x.device) == (y.dtype, y.device) for x, y in pairs)
        return module if is_idle else apply(module, convert, recurse)

    return patched(torch.nn.Module, "_apply", unless_idle)


#: Attributes that PyTorch keeps for itself. No model changes what they mean.
MODULE_BOOKKEEPING = {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs", "__wrapped__"}
MODULE_BOOKKEEPING -= {"_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"}
MODULE_BOOKKEEPING -= {"training", "_forward_hooks", "_forward_pre_hooks"}
_WITH_HOOKS = torch.nn.Module._call_impl
TENSOR_BOOKKEEPING = {
    *vars(FakeTensorMode().from_tensor(torch.empty(0))),
    *("_is_param", "_is_buffer", "_debug_trace", "__slotnames__"),
}


@contextlib.contextmanager
def assignments_unchecked() -> Iterator[None]:
    """PyTorch warns of each assigned attribute, and fails on a buffer that changes its shape."""
    with (
        patched(_trace, "_detect_attribute_assignment", contextlib.nullcontext),
        patched(_trace, "register_buffer_assignment_hook", lambda *_: None),
    ):
        yield


def runs_hooks(function: object) -> bool:
    """Whether it is PyTorch's function that calls a module's hooks and its ``forward``."""
    return function is _WITH_HOOKS


def has_torch_function_hook(function: types.FunctionType) -> bool:
    """Whether it is a function of PyTorch's that reaches capture as one operator."""
    is_pytorchs = str(function.__module__).startswith("torch.")
    return is_pytorchs and "handle_torch_function" in function.__code__.co_names


def calling_modules_with(call: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Let ``call(function, module, *args, **kwargs)`` run each module.

    The function is the module's ``forward``, or PyTorch's own that runs the hooks around that.
    """
    tables = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

    def call_module(module: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
        own = (getattr(module, name) for name in tables)
        has_hooks = any(own) or torch.nn.modules.module._has_any_global_hook()
        function = types.MethodType(_WITH_HOOKS, module) if has_hooks else module.forward
        return call(function, module, *args, **kwargs)

    return patched(torch.nn.Module, "_call_impl", call_module)


def share_tensors(model: torch.nn.Module, wrapper: torch.nn.Module) -> None:
    """Give a wrapper the model's own tables, so that the weights keep their names."""
    for name in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
        vars(wrapper)[name] = vars(model)[name]


def own_tables(module: torch.nn.Module) -> tuple[Any, Any, Any]:
    """What holds a module's own parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules
