"""The operators that hold branches and loops in a flat graph. They are traced, and never run.

A region is one side of a branch, or the body of a loop. A block is named by its first region.
In a ``size``, ``UNKNOWN`` stands for a length that is only known when the model runs.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

UNKNOWN = -1
#: Told of each region that a second tracing of the graph enters.
LISTENER: ContextVar[Callable[[int], object]] = ContextVar("listener", default=int)


def _define(name: str, signature: str, fake: Callable[..., Any]) -> Any:
    # Without the tag, tracing would try to run a call whose arguments are all constants.
    torch.library.define(f"opferry::{name}", signature, tags=torch.Tag.nondeterministic_seeded)
    torch.library.register_fake(f"opferry::{name}", fake)
    return getattr(torch.ops.opferry, name).default


def _merged(like: Tensor, size: Sequence[Any]) -> Tensor:
    """Not by ``new_empty``: of a constant, that is a constant with whatever is in memory."""
    new_size = torch.library.get_ctx().new_dynamic_size
    sizes = [new_size() if isinstance(n, int) and n == UNKNOWN else n for n in size]
    return torch.empty(sizes, dtype=like.dtype, device=like.device)


def _enter(region: int) -> None:
    LISTENER.get()(region)


#: The nodes that follow belong to the region.
enter = _define("enter", "(int region) -> ()", _enter)
#: The value of the side that ran.
join = _define(
    "join",
    "(int block, SymBool condition, Tensor then, Tensor otherwise, SymInt[] size) -> Tensor",
    lambda block, condition, then, otherwise, size: _merged(then, size),
)
#: In a loop's body: ``first`` in the first pass, and then what the pass before left.
carry = _define("carry", "(Tensor first, SymInt[] size) -> Tensor", _merged)
#: After a loop: what its last pass left. The conditions start it, and keep it going.
last = _define(
    "last",
    "(int block, SymBool start, SymBool again, Tensor carried, Tensor left, SymInt[] size)"
    " -> Tensor",
    lambda block, start, again, carried, left, size: _merged(left, size),
)
#: Fails when the model runs, unless the condition holds. The token keeps it in the graph.
require = _define(
    "require",
    "(Tensor token, SymBool condition, str message) -> Tensor",
    lambda token, condition, message: _merged(token, [1]),
)
#: The tensor, once the condition has been found to hold.
checked = _define(
    "checked",
    "(Tensor value, SymBool condition, str message) -> Tensor",
    lambda value, condition, message: torch.empty_like(value),
)
#: The last token.
keep = _define("keep", "(Tensor token) -> Tensor", lambda token: _merged(token, [1]))

torch.library.impl("opferry::enter", "CompositeExplicitAutograd", _enter)
# The check replays a graph on inputs that PyTorch has accepted.
torch.library.register_kernel("opferry::require", "cpu", lambda token, *_: token.clone())
torch.library.register_kernel("opferry::checked", "cpu", lambda value, *_: value.clone())
for _marker in (enter, last, keep):
    torch.fx.node.has_side_effect(_marker)
