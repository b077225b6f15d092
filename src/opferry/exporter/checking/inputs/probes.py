"""Inputs with values that the example does not have: padding in masks, zeros and large numbers."""

import re
from collections.abc import Callable, Iterator

import onnx_ir as ir
import torch
from torch import Tensor

from opferry.compat.operators import OpOverload, call_nodes, pytree, qualified_name, short_name
from opferry.exporter.diagnostics.origin import name_of, origin_of
from opferry.exporter.registry import CUSTOM_OPS
from opferry.exporter.request.options import Inputs, Request

_LARGE = 30.0  # Enough to saturate a sigmoid, and to overflow a float32 exp at three deviations.
_MASK_NAME = re.compile("mask|padding", re.IGNORECASE)
# Ordinary networks consist of these. The tests hold them at all values, so no export needs to.
_ORDINARY = re.compile(
    r"_?(native_)?(conv.*|linear|(add|b|badd)?b?mm|matmul|embedding|scaled_dot_product_attention"
    r"|(batch|layer|group|instance|rms)_norm.*|(adaptive_)?(avg|max)_pool.*|upsample.*|dropout"
    r"|relu6?|leaky_relu|p?elu|prelu|gelu|silu|sigmoid|tanh|hard.*|(log_|safe_)?softmax|lstm|gru"
    r"|add|r?sub|mul|div|neg|pow|rsqrt|sin|cos|mean|sum|a?max|argmax|any|clamp.*|where|masked_fill"
    r"|eq|ne|[lg][te]|(bitwise|logical)_.*|cat|stack|clone|copy|to_copy|unsafe_view|index|roll"
    r"|.*pad.*|repeat|tri[lu]|arange|(new_)?(full|zeros|ones).*|scalar_tensor|lift.*|sym_.*"
    r"|pixel_shuffle|convert_element_type|open_empty_rows)"
)
_MAKES_TIES = {"topk", "sort", "argsort", "kthvalue", "median", "mode"}


def probes(
    request: Request, program: torch.export.ExportedProgram, model: ir.Model
) -> Iterator[tuple[str, Inputs]]:
    """Each probe, with the words for it."""
    theirs = {*CUSTOM_OPS, *map(name_of, request.translations)}
    called = {origin_of(node).operator for node in call_nodes(program)}
    # A loop need not end on made-up values, and a C++ extension may crash on them.
    has_extension = any("::" in name and not name.startswith("aten::") for name in called - theirs)
    if has_extension or any(node.op_type == "Loop" for node in model.graph.all_nodes()):
        return
    named = pytree.tree_leaves_with_path(tuple(request.inputs))
    names = {id(leaf): pytree.keystr(path) for path, leaf in named}
    tensors = [leaf for _, leaf in named if torch.is_tensor(leaf)]
    if len(tensors) == len(model.graph.inputs):
        for tensor, value in zip(tensors, model.graph.inputs, strict=True):
            names[id(tensor)] += value.name or ""
    masks = {id(x) for x in tensors if _is_mask(x, names[id(x)])}

    def changed(chosen: set[int], change: Callable[[Tensor], Tensor]) -> Inputs:
        def visit(x: Tensor) -> Tensor:
            return change(x.detach()).requires_grad_(x.requires_grad) if id(x) in chosen else x

        return request.inputs.changed(visit)

    if masks:
        yield "padding at the start of the masks", changed(masks, _padded)
    operators = [x.target for x in call_nodes(program) if isinstance(x.target, OpOverload)]
    is_ordinary = all(
        qualified_name(each) not in theirs
        and (each.is_view or _ORDINARY.fullmatch(short_name(each)))
        for each in operators
    )
    floats = [x for x in tensors if x.is_floating_point() and id(x) not in masks]
    if is_ordinary or not floats or not request.exact:
        return
    if _MAKES_TIES.isdisjoint(map(short_name, operators)):
        yield "zeros as inputs", changed(set(map(id, floats)), torch.zeros_like)
    # A half type would overflow in PyTorch, and not in ONNX Runtime.
    wide = {id(x) for x in floats if x.element_size() > 2}
    for factor in (_LARGE, -_LARGE) if wide else ():
        yield f"the inputs times {factor:g}", changed(wide, lambda x, k=factor: x * k)  # type: ignore[misc]


def _is_mask(x: Tensor, name: str) -> bool:
    if not x.dim() or not x.numel() or x.shape[-1] < 2 or x.is_complex():
        return False
    is_named = bool(_MASK_NAME.search(name))
    if x.dtype == torch.bool or (not x.is_floating_point() and bool((x == 1).all())):
        return True
    return is_named and bool(((x == 0) | (x == 1) | (x < -1e3)).all())


def _padded(mask: Tensor) -> Tensor:
    """Its first element stands for a real token, whichever way round the mask is meant."""
    real = mask.flatten()[0].item()
    is_added = mask.is_floating_point() and real != 1
    padded = mask.clone()
    first_of_batch = padded[0] if mask.dim() > 1 else padded
    first_of_batch[..., : max(mask.shape[-1] // 3, 1)] = -torch.inf if is_added else not real
    return padded
