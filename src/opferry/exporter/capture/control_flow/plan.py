"""What one capture learns for the next, and the two exceptions that end a capture."""

from dataclasses import dataclass, field
from typing import Literal

from opferry.exporter.diagnostics.origin import Site


class Restart(BaseException):
    """The plan has changed. It is no ``Exception``, so that the model does not catch it."""


class Refusal(BaseException):
    """The model does something that a graph cannot."""

    def __init__(self, message: str, advice: str, site: Site | None = None) -> None:
        super().__init__(message)
        self.advice, self.site = advice, site


#: - ``assume``: take the example's side of a branch on sizes, and enforce that.
#: - ``keep apart``: merge no tensors of different sizes, and no different numbers.
#: - ``keep aliases``: merge no tensor that another variable may hold too.
#: - ``enumerate``: trace a call once for each value of a number that has few.
#: - ``peel``: trace the first pass of a loop apart.
#: - ``unroll``: trace each pass of a loop.
Treatment = Literal["assume", "keep apart", "keep aliases", "enumerate", "peel", "unroll"]


@dataclass
class Plan:
    """How to capture a model."""

    branches_on_sizes: bool = True
    #: Whether the model differentiates, so that its operators are traced below autograd.
    has_gradients: bool = False
    #: Whether calls of NumPy on tensors are traced as PyTorch's.
    traces_numpy: bool = False
    #: Whether ``iter`` gives a ``Cursor``, since a branch or loop advances an iterator.
    carries_iterators: bool = False
    treated: set[tuple[Site, Treatment]] = field(default_factory=set)
    #: Whether a path changes what later calls read. No branch may then be given up, as a call
    #: that the file refuses would still change the model's later results.
    has_state: bool = False
    #: Weights and buffers, by their place among the inputs, that are no constants.
    changing: set[int] = field(default_factory=set)
    size_branches: set[Site] = field(default_factory=set)
    #: Why a branch takes the example's side, and why a loop is traced pass by pass.
    setbacks: dict[Site | None, str] = field(default_factory=dict)
    unrolled: dict[Site, str] = field(default_factory=dict)
    #: While it is a list, capture adds each blocker to it and goes on.
    blockers: list[BaseException] | None = None

    def has(self, site: Site | None, treatment: Treatment) -> bool:
        return (site, treatment) in self.treated

    def try_with(self, site: Site, treatment: Treatment) -> None:
        """Start again with the treatment, unless the line has had it."""
        if not self.has(site, treatment):
            self.treated.add((site, treatment))
            raise Restart

    def may_branch_at(self, site: Site) -> bool:
        """Whether a condition on sizes becomes a branch at this line."""
        return self.branches_on_sizes and not self.has(site, "assume")
