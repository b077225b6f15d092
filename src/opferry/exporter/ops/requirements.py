"""For a rule to make a run fail on the inputs for which it has no right answer."""

import torch

from opferry.exporter.registry import primitive
from opferry.graph.builder import Traced, checked


@primitive(
    "(Tensor x, Tensor condition, str message) -> Tensor",
    lambda x, *_: torch.empty_like(x),
    lambda x, *_: x.clone(),
)
def only_if(x: Traced, condition: Traced, message: str) -> Traced:
    return checked(x, condition, message)
