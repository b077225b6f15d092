"""Notice that a model is about to write to one of its weights, which few models ever do."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opferry.compat.operators import OpOverload, OpOverloadPacket, pytree

_IN_PLACE = re.compile(r".*[^_]_|__(set|setitem|array|dlpack|i(?!n[dtv])[a-z]+)__|numpy|data_ptr")


class BeforeWrites(TorchFunctionMode):
    """Call ``save(weight)`` before any call that may write to the weight or to a view of it."""

    def __init__(self, weights: Iterable[Tensor], save: Callable[[Tensor], None]) -> None:
        self.save, self.weights = save, defaultdict(list)
        for weight in weights:
            self.weights[_address(weight)].append(weight)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (
            isinstance(func, OpOverload | OpOverloadPacket)
            or _IN_PLACE.fullmatch(getattr(func, "__name__", ""))
            or any(kwargs.get(name) not in (None, False) for name in ("inplace", "max_norm"))
            or kwargs.get("out") is not None
        ):
            for tensor in filter(torch.is_tensor, pytree.tree_leaves((args, kwargs))):
                for weight in self.weights.pop(_address(tensor), ()):
                    self.save(weight)
        return func(*args, **kwargs)


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # It is sparse, or stands for a batch or a gradient.
        return -1
