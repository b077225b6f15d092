"""Window functions of any dynamic length."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opferry.exporter.ops.ranges import counter
from opferry.exporter.registry import capture_patch


def _window(target: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Any]:
    """Patch a window function, given its shape on positions from -1 to 1."""

    def decorate(shape: Callable[..., Tensor]) -> Any:
        @capture_patch(target)
        def window(
            window_length: Any,
            periodic: bool = True,
            *args: Any,
            dtype: torch.dtype | None = None,
            device: Any = None,
            **options: Any,
        ) -> Tensor:
            settings = {name: options[name] for name in options.keys() & {"alpha", "beta"}}
            place = counter(window_length, device)
            length = place.new_full((), window_length)
            position = 2 * place / (length - int(not periodic)) - 1
            values = torch.where(length == 1, 1, shape(position, *args, **settings))
            return values.to(dtype or torch.get_default_dtype())

        return shape

    return decorate


@_window(torch.hamming_window)
def _hamming(x: Tensor, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return alpha + beta * (math.pi * x).cos()


_window(torch.hann_window)(functools.partial(_hamming, alpha=0.5, beta=0.5))


@_window(torch.blackman_window)
def _blackman(x: Tensor) -> Tensor:
    return _hamming(x, 0.42, 0.5) + 0.08 * (2 * math.pi * x).cos()


@_window(torch.bartlett_window)
def _bartlett(x: Tensor) -> Tensor:
    return 1 - x.abs()


@_window(torch.kaiser_window)
def _kaiser(x: Tensor, beta: float = 12.0) -> Tensor:
    return (beta * (1 - x * x).sqrt()).i0() / x.new_full((), beta).i0()
