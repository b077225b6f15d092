"""What only a backward pass calls: of convolution, pooling, padding, resizing and distances."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.functional import jacobian
from torch.nn.functional import pad

from opferry.compat.gradients import is_in_functional_gradient
from opferry.exporter.ops.nn.windows import each_axis
from opferry.exporter.registry import aten, capture_patch, decomposition


def _weight_gradient(
    wide: Tensor, narrow: Tensor, kernel: Sequence[int], settings: Sequence[Any], groups: int
) -> Tensor:
    """A convolution in which the batch and the channels have changed places."""
    stride, padding, dilation = settings
    signal = wide.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
    options = dilation, padding, stride, False, [0] * len(kernel), groups
    sums = aten.convolution(signal, narrow.transpose(0, 1), None, *options)
    axes = range(-1, -len(kernel) - 1, -1)
    cropped = [n for axis in axes for n in (0, kernel[axis] - sums.shape[axis])]
    return aten.constant_pad_nd(sums, cropped).transpose(0, 1)


@decomposition(aten.convolution_backward.default)
def convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *arguments: Any) -> Any:
    _, stride, padding, dilation, transposed, _, groups, wanted = arguments
    count = weight.dim() - 2
    settings = steps, margins, gaps = [each_axis(v, count) for v in (stride, padding, dilation)]
    zeros = [0] * count
    results: list[Tensor | None] = [None] * 3
    if wanted[0]:
        # ONNX takes no output padding that depends on a size, so pad the full result instead.
        cuts = margins if transposed else zeros
        options = steps, cuts, gaps, not transposed, zeros, groups
        full, sides = aten.convolution(grad, weight, None, *options), []
        for axis in range(-1, -count - 1, -1):
            left = cuts[axis] - margins[axis]
            sides += [left, x.shape[axis] - full.shape[axis] - left]
        results[0] = aten.constant_pad_nd(full, sides)
    if wanted[1]:
        wide, narrow = (grad, x) if transposed else (x, grad)
        results[1] = _weight_gradient(wide, narrow, weight.shape[2:], settings, groups)
    if wanted[2]:
        results[2] = grad.sum([0, *range(2, grad.dim())])
    return tuple(results)


def _to_the_maxima(count: int, grad: Tensor, x: Tensor, *args: Any) -> Tensor:
    cells = x.new_zeros(*x.shape[:-count], math.prod(x.shape[-count:]))
    return cells.scatter_add(-1, args[-1].flatten(-count), grad.flatten(-count)).reshape(x.shape)


def _transposed(grad: Tensor, sizes: Sequence[int], along_axis: Callable[..., Tensor]) -> Tensor:
    """The transpose of a linear operator that treats each of the last axes on its own.

    ``along_axis(x, axis)`` applies it to the last axis of a batch of rows. On the rows of an
    identity matrix that gives the operator's own matrix.
    """
    for axis in range(-len(sizes), 0):
        matrix = along_axis(torch.eye(sizes[axis], dtype=grad.dtype)[None], axis)[0]
        grad = (grad.movedim(axis, -1) @ matrix.T).movedim(-1, axis)
    return grad


def _average_backward(count: int, grad: Tensor, x: Tensor, *args: Any) -> Tensor:
    kernel, stride, padding, ceil_mode, include_padding, divisor = args
    windows = [each_axis(values, count) for values in (kernel, stride or kernel, padding)]

    def pool(rows: Tensor, axis: int) -> Tensor:
        size, step, margin = (values[axis] for values in windows)
        options = ceil_mode, include_padding, divisor and 1
        return aten.avg_pool2d(rows, [1, size], [1, step], [0, margin], *options)

    spread = _transposed(grad, x.shape[-count:], pool)
    return spread / divisor if divisor else spread


def _adaptive_average_backward(count: int, grad: Tensor, x: Tensor) -> Tensor:
    def pool(rows: Tensor, axis: int) -> Tensor:
        return aten.adaptive_avg_pool1d(rows, [grad.shape[axis]])

    return _transposed(grad, x.shape[-count:], pool)


def _resize_backward(
    mode: str, grad: Tensor, wide: Sequence[int], narrow: Sequence[int], *args: Any
) -> Tensor:
    corners, scales = args[: -len(wide)], args[-len(wide) :]

    def resize(rows: Tensor, axis: int) -> Tensor:
        if mode == "bicubic":
            image, size = rows[:, :, None], [1, wide[axis]]
            return aten.upsample_bicubic2d(image, size, *corners, None, scales[axis])[:, :, 0]
        return getattr(aten, mode)(rows, [wide[axis]], *corners, scales[axis])

    return _transposed(grad, narrow[2:], resize)


def _pad_backward(mode: str, grad: Tensor, x: Tensor, sides: Sequence[int]) -> Tensor:
    for place in range(len(sides) // 2):
        axis = x.dim() - 1 - place
        cells = torch.arange(x.shape[axis], dtype=torch.float64)[None]
        sources = pad(cells, sides[2 * place : 2 * place + 2], mode)[0].long()
        shape = [*grad.shape[:axis], x.shape[axis], *grad.shape[axis + 1 :]]
        grad = grad.new_zeros(shape).index_add(axis, sources, grad)
    return grad


def _register(name: str, rule: Callable[..., Tensor], setting: object) -> None:
    decomposition(getattr(aten, f"{name}_backward").default)(functools.partial(rule, setting))


for _count in (2, 3):
    _register(f"max_pool{_count}d_with_indices", _to_the_maxima, _count)
    _register(f"adaptive_max_pool{_count}d", _to_the_maxima, _count)
    _register(f"avg_pool{_count}d", _average_backward, _count)
    _register(f"_adaptive_avg_pool{_count}d", _adaptive_average_backward, _count)
for _count, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _register(f"upsample_{_linear}{_count}d", _resize_backward, "upsample_linear1d")
    _register(f"upsample_nearest{_count}d", _resize_backward, "upsample_nearest1d")
    _register(f"reflection_pad{_count}d", _pad_backward, "reflect")
    _register(f"replication_pad{_count}d", _pad_backward, "replicate")
_register("upsample_bicubic2d", _resize_backward, "bicubic")


def _slopes(gaps: Tensor, p: float, distances: Tensor) -> Tensor:
    """Of each distance by each of its gaps. It is zero between a point and itself."""
    distances = distances.unsqueeze(-1)
    if p in (0, 1):
        return gaps.sign() * p
    if p == math.inf:
        return gaps.sign() * (gaps.abs() == gaps.abs().amax(-1, keepdim=True))
    slopes = gaps / distances if p == 2 else gaps.sign() * (gaps.abs() / distances) ** (p - 1)
    return torch.where(gaps == 0, 0, slopes)


@decomposition(aten._cdist_backward.default)
def cdist_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, cdist: Tensor) -> Tensor:
    gaps = x1.unsqueeze(-2) - x2.unsqueeze(-3)
    return (grad.unsqueeze(-1) * _slopes(gaps, p, cdist)).sum(-2)


@decomposition(aten._pdist_backward.default)
def pdist_backward(grad: Tensor, self: Tensor, p: float, pdist: Tensor) -> Tensor:
    numbers = torch.arange(self.shape[0], device=self.device)
    low, high = torch.minimum(numbers[:, None], numbers), torch.maximum(numbers[:, None], numbers)
    # Each pair's place in the result. The diagonal gets another's, which its gaps of zero cancel.
    places = (low * (2 * self.shape[0] - low - 3) // 2 + high - 1).clamp(0, pdist.shape[0] - 1)
    return cdist_backward(grad[places], self, self, p, pdist[places])


@capture_patch(torch.nn.functional.layer_norm, torch.layer_norm)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    """Under ``vmap``, PyTorch's backward operator freezes the batch size."""
    if not is_in_functional_gradient():
        return NotImplemented
    axes = list(range(-len(normalized_shape), 0))
    centred = input - input.mean(axes, keepdim=True)
    result = centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


@capture_patch("torch.autograd.functional.jacobian")
def all_rows_at_once(**arguments: object) -> Any:
    """By default it loops over the rows in Python, which fixes their number."""
    return jacobian(**arguments | {"vectorize": not arguments["strict"]})
