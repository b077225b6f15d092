"""One rule of each kind, as docs/contributing.rst shows them."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from opferry.exporter.registry import capture_patch, decomposition, translation
from opferry.graph.builder import Traced, constant, loop, op, trace
from opferry.graph.editing import node_pass, replace

aten = torch.ops.aten


@capture_patch(torch.vander)
def vander(x: Tensor, N: Any = None, increasing: bool = False) -> Any:
    """PyTorch's own version freezes the length of ``x``."""
    if x.dim() != 1 or not x.is_floating_point():
        return NotImplemented
    powers = torch.arange(x.shape[0] if N is None else N, dtype=x.dtype)
    return x[:, None] ** (powers if increasing else powers.flip(0))


@decomposition(aten.special_spherical_bessel_j0.default)
def spherical_bessel_j0(x: Tensor) -> Tensor:
    ratio = torch.where(x == 0, 1, x.sin() / x)
    return torch.where(x.isinf(), 0, ratio)


@translation(aten.special_hermite_polynomial_he.n_scalar)
def hermite_polynomial_he(x: Traced, n: Any) -> Any:
    """The recurrence as one ``Loop``, so that the graph does not grow with ``n``."""
    if not (isinstance(n, int) and n >= 0 and x.dtype.is_floating_point()):
        return NotImplemented

    def step(k: Traced, previous: Traced, current: Traced) -> list[Traced]:
        return [current, x * current - k.to(x.dtype) * previous]

    zeros = op.Expand(constant(0, x.dtype), op.Shape(x))
    return loop(n, step, zeros, zeros + 1)[1]


@node_pass("Pow")
def multiply_squares(node: ir.Node) -> None:
    """A ``Pow`` with the constant exponent 2 is a product."""
    base, exponent = node.inputs
    known = ir.convenience.get_const_tensor(exponent)
    if known is not None and known.numpy().tolist() == 2:
        replace(node, lambda: trace(base) * trace(base))
