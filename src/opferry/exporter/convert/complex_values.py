"""The pass that writes complex arithmetic on real tensors, as part of the decomposition.

A call with complex values gets its rule from ``ops/complex_values``, or else PyTorch's
decomposition, even if the stock exporter has a translation. The real calls that these make go
through the ordinary rules. A program without complex values never enters here.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from opferry.compat.decomposing import decompositions_down_to
from opferry.compat.operators import OpOverload, call_nodes, pytree
from opferry.exporter.registry import COMPLEX_RULES, aten

_FROM_REALS = {aten.complex, aten.polar, aten.view_as_complex, aten.view_as_complex_copy}
# ONNX's DFT takes and returns pairs, and the other two only hand on what they get.
_ON_PAIRS = {aten._fft_c2c, aten._fft_c2r, aten.resolve_conj, aten.resolve_neg}


def has_complex(values: Iterable[Any]) -> bool:
    return any(isinstance(value, torch.Tensor) and value.is_complex() for value in values)


def is_complex_call(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    leaves = pytree.tree_leaves((args, kwargs))
    return (
        has_complex(leaves)
        or any(isinstance(x, complex) or (type(x) is torch.dtype and x.is_complex) for x in leaves)
        or operator.overloadpacket in _FROM_REALS
    )


def _computes_with_complex(program: torch.export.ExportedProgram) -> bool:
    nodes = (*program.graph.find_nodes(op="placeholder"), *call_nodes(program))
    return any(has_complex(pytree.tree_leaves(node.meta.get("val"))) for node in nodes)


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any] | None]:
    theirs: Any = decompositions_down_to(set()).items()
    return dict.fromkeys(operator for operator, _ in COMPLEX_RULES) | {
        operator: function
        for operator, function in theirs
        if operator.namespace == "aten" and operator.overloadpacket not in _ON_PAIRS
    }


def _resolve_conjugates(program: torch.export.ExportedProgram) -> None:
    """PyTorch may only flag a weight or an input as conjugated. The file holds its values."""
    for table in (program.state_dict, program.constants):
        for name, x in table.items():
            if isinstance(x, torch.Tensor) and x.is_conj():
                plain = x.detach().resolve_conj()
                is_parameter = isinstance(x, torch.nn.Parameter)
                table[name] = torch.nn.Parameter(plain, x.requires_grad) if is_parameter else plain
    for node in program.graph.find_nodes(op="placeholder"):
        if isinstance(x := node.meta.get("val"), torch.Tensor) and x.is_conj():
            node.meta["val"] = x.resolve_conj()


def prepare(program: torch.export.ExportedProgram) -> dict[Any, Callable[..., Any] | None]:
    """The operators that the pass looks at, each with PyTorch's decomposition if it has one."""
    if not _computes_with_complex(program):
        return {}
    _resolve_conjugates(program)
    return _decompositions()
