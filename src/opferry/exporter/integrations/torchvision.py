"""torchvision's images and its pooling of regions. The stock exporter translates ``nms``."""

from typing import Any

import torch
from torch import Tensor

from opferry.exporter.registry import SHORTCUTS, capture_patch, primitive
from opferry.graph.builder import FLOAT, Traced, op

# ``resize`` gives a batch of one another stride, which only picks a faster kernel.
SHORTCUTS.append("new_strides = list(strides)")


@primitive(
    "(Tensor x, Tensor rois, float scale, int height, int width) -> Tensor",
    lambda x, rois, _, *size: x.new_empty(rois.shape[0], x.shape[1], *size),
    lambda *arguments: torch.ops.torchvision.roi_pool(*arguments)[0],
)
def _max_roi_pool(x: Traced, rois: Traced, scale: float, height: int, width: int) -> Traced:
    inputs = x.to(FLOAT), rois.to(FLOAT)
    return op.MaxRoiPool(*inputs, pooled_shape=[height, width], spatial_scale=scale).to(x.dtype)


@capture_patch("torchvision::roi_pool")
def _roi_pool(x: Tensor, *arguments: Any) -> Any:
    """The second result serves only the backward pass."""
    return NotImplemented if x.dtype == torch.float64 else (_max_roi_pool(x, *arguments), None)


@capture_patch("torchvision::roi_align")
def _roi_align(*arguments: Any) -> Any:
    """Both -1 and 0 ask for an adaptive number of samples, but stock warns of the first."""
    *first, samples, aligned = arguments
    return torch.ops.torchvision.roi_align(*first, max(samples, 0), aligned)


@capture_patch("torchvision.transforms.v2.functional.to_image")
def _to_image(inpt: Any) -> Tensor:
    """Tracing cannot make an ``Image``. The transforms take a plain tensor for one."""
    image = torch.as_tensor(inpt)
    if not isinstance(inpt, Tensor):  # An array has its channels last.
        return torch.atleast_3d(image).permute(2, 0, 1)
    return image[None] if image.dim() == 2 else image
