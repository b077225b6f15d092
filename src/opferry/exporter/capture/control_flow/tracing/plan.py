"""What one capture learns for the next: which functions to rewrite, and how to treat each line."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, Literal, NamedTuple

from opferry.exporter.diagnostics.origin import is_installed


class Site(NamedTuple):
    path: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.path)}:{self.line}"


class Function(NamedTuple):
    """A function's file and name, which its rewritten statements have too."""

    path: str
    name: str

    @classmethod
    def innermost(cls, stack: Sequence[CodeType]) -> "Function":
        """A comprehension counts as the function around it."""
        code = next((each for each in stack if each.co_name[0] != "<"), stack[0])
        return cls(code.co_filename, code.co_name)


class Assumption(NamedTuple):
    """Something about the input sizes that held for the example, and that the graph relies on."""

    condition: Any
    #: A ``check`` raises in PyTorch unless it holds, and so does a ``need`` of an operator. A
    #: ``decision`` is the model's, and could be a branch, and a ``forced`` one could not. A
    #: ``detail`` is an operator's own decision.
    kind: Literal["check", "need", "forced", "decision", "detail"]
    source: str
    stack: tuple[CodeType, ...] = ()
    #: The conditions under which the line is reached.
    path: tuple[Any, ...] = ()


class EmptyTest(NamedTuple):
    """A line of an installed package that tests for an empty axis, with the sizes that it reads."""

    symbols: set[Any]
    stack: set[CodeType]


class Restart(BaseException):
    """The plan has changed. It is no ``Exception``, so that the model does not catch it."""


class Refusal(BaseException):
    """The model does something that a graph cannot."""

    def __init__(self, message: str, advice: str, site: Site | None = None) -> None:
        super().__init__(message)
        self.advice, self.site = advice, site


Treatment = Literal["assume", "keep apart", "peel", "unroll"]


@dataclass
class Plan:
    #: Whether anything is done beyond a plain ``torch.export``.
    is_active: bool = False
    #: How far capture has backed off after failures: to no branch on a size, then to no rewriting.
    retreats: int = 0
    #: The code to rewrite, and that part of it whose functions have been looked for.
    wanted: set[CodeType] = field(default_factory=set)
    searched: set[CodeType] = field(default_factory=set)
    #: The new code by the old, or ``None`` if it cannot be rewritten; and each function's old code.
    rewritten: dict[CodeType, CodeType | None] = field(default_factory=dict)
    functions: dict[FunctionType, CodeType] = field(default_factory=dict)
    #: Functions of installed packages in which a condition on sizes becomes a branch.
    branching: set[Function] = field(default_factory=set)
    #: Lines of installed packages whose test for an empty axis becomes a branch.
    empty_branches: set[Site] = field(default_factory=set)
    treated: set[tuple[Site, Treatment]] = field(default_factory=set)
    #: Weights and buffers, by their place among the inputs, that are no constants.
    changing: set[int] = field(default_factory=set)
    size_branches: set[Site] = field(default_factory=set)
    #: Why something was captured less generally than it is written.
    setbacks: dict[Site | None, str] = field(default_factory=dict)
    #: While it is a list, capture adds each blocker to it and goes on.
    blockers: list[BaseException] | None = None

    def copy(self) -> "Plan":
        """With all that holds for any capture of these functions."""
        plan = Plan(self.is_active, self.retreats, set(self.wanted))
        plan.branching, plan.empty_branches = set(self.branching), set(self.empty_branches)
        return plan

    def with_branches_for(
        self, assumptions: list[Assumption], tests: dict[Site, EmptyTest]
    ) -> "Plan | None":
        """A plan in which the model's decisions and tests are branches, if that is a new one."""
        decisions = [each for each in assumptions if each.kind == "decision"]
        functions = {Function.innermost(each.stack) for each in decisions}
        new = [each for each in functions - self.branching if is_installed(each.path)]
        if self.retreats or not (new or tests.keys() - self.empty_branches):
            return None
        plan = self.copy()
        plan.is_active, plan.branching = True, plan.branching | functions
        plan.wanted.update(code for each in decisions for code in each.stack)
        plan.empty_branches.update(tests)
        plan.wanted.update(*(each.stack for each in tests.values()))
        return plan

    def for_survey(self) -> "Plan":
        plan = self.copy()
        plan.is_active, plan.retreats = True, 0
        plan.treated, plan.setbacks = set(self.treated), dict(self.setbacks)
        return plan

    def without_size_branches(self) -> "Plan | None":
        if self.retreats or not self.size_branches:
            return None
        plan = self.copy()
        plan.retreats = 1
        return plan

    def has(self, site: Site | None, treatment: Treatment) -> bool:
        return (site, treatment) in self.treated

    def try_with(self, site: Site, treatment: Treatment) -> None:
        """Start again with the treatment, unless the line has had it."""
        if not self.has(site, treatment):
            self.treated.add((site, treatment))
            raise Restart
