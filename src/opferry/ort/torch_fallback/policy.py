"""Which PyTorch operators a model file may ask for: those that only compute tensors."""

import importlib
import os
import re
from typing import Any

import torch

from opferry.compat import operators
from opferry.compat.operators import OpOverload, schema

# PyTorch's other namespaces hold collectives, profilers, streams and compiler internals.
_NUMERICAL = {"aten", "prims", "quantized_decomposed", "torch_nn"}
# PyTorch defines these only once something has used them.
_LAZY = {
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
    "torch_nn": "torch.nn.modules.linear_cross_entropy",
}
_NUMBERS = {"Tensor", "int", "float", "bool", "number", "complex"}
_ARGUMENTS = _NUMBERS | {"str", "Device", "Generator"}
_NAME = re.compile(r"([A-Za-z_]\w*)::([A-Za-z_]\w*)\.(?!__)(\w+)", re.ASCII)


def find_operator(name: str, overload: str) -> OpOverload | None:
    """The operator, if this process has registered it. The name is only ever a table's key."""
    if not (match := _NAME.fullmatch(f"{name}.{overload}")):
        return None
    if match[1] in _LAZY:
        importlib.import_module(_LAZY[match[1]])
    # This leaves out TorchScript's built-ins, such as aten::save and aten::manual_seed.
    if not operators.is_dispatched(_dispatch_name(name, overload)):
        return None
    found = getattr(getattr(getattr(torch.ops, match[1]), match[2], None), overload, None)
    return found if isinstance(found, OpOverload) else None


def refusal(operator: OpOverload) -> str | None:
    """Why a model file may not call this operator, or ``None`` if it may."""
    signature = schema(operator)
    takes = {_element(argument.type) for argument in signature.arguments}
    gives = {_element(result.type) for result in signature.returns}
    builtin = operator.namespace in _NUMERICAL
    if not builtin and _is_pytorchs_own(operator):
        return (
            "it is one of PyTorch's internal operators, which may use the network or global state"
        )
    if builtin and signature.is_mutable:
        return "it changes an argument in place"
    if not (gives or signature.is_mutable) or (not builtin and operators.has_effect(operator)):
        return "it is run for a side effect"
    if unknown := (takes - _ARGUMENTS) | (gives - _NUMBERS):
        return f"it takes or returns {', '.join(sorted(unknown))}, for which ONNX has no type"
    if "Tensor" not in takes and ("str" in takes or "Tensor" not in gives):
        return "it reads no tensor, so its result may come from a file or from global state"
    return None


def _element(kind: Any) -> str:
    while isinstance(kind, torch.OptionalType | torch.ListType):
        kind = kind.getElementType()
    return str(kind)


def _is_pytorchs_own(operator: OpOverload) -> bool:
    if (module := operators.defining_module(operator)) is not None:
        return module.partition(".")[0] == "torch"
    place = operators.defining_file(
        _dispatch_name(schema(operator).name, operators.overload_name(operator))
    )
    # torch.library.define records itself as the place, whoever calls it.
    if place.startswith(torch.library.__file__):
        return False
    sources = re.split(r"(?:build[/\\])?aten[/\\]", operators.defining_file("aten::abs"))[0]
    return place.startswith((os.path.dirname(torch.__file__) + os.sep, sources))


def _dispatch_name(name: str, overload: str) -> str:
    return name if overload == "default" else f"{name}.{overload}"
