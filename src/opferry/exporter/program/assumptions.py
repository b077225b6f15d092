"""What a captured program assumes about its inputs, and the regions that it was traced in."""

import typing
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram

from opferry.compat import shapes
from opferry.compat.shapes import Formula, ShapeEnv
from opferry.exporter.diagnostics import origin
from opferry.exporter.diagnostics.origin import Site
from opferry.exporter.program.regions import Region

#: In the message of a node that fails for sizes which a warning has ruled out.
EXPORTED_FOR = "was exported for sizes where"
#: The same for an operator's question, whose formula would mean nothing to the reader.
USUAL_PATH = f"{EXPORTED_FOR} its operator takes the usual path, as for an axis that is not empty"
#: In the order in which one replaces another:
#:
#: - ``need``: an operator of PyTorch's rejects other sizes, so they have no right answer.
#: - ``broadcast``: tracing took two sizes for equal, of which one may also be 1.
#: - ``decision``: other sizes take another path, which the graph lacks. The export warns.
#: - ``check``: the model raises an error for other sizes, or the reader has ruled them out.
Kind = Literal["need", "broadcast", "decision", "check"]
_KINDS = typing.get_args(Kind)


class Assumption(NamedTuple):
    """Something about the input sizes that held for the example, and that the graph relies on."""

    condition: Formula
    kind: Kind
    source: str
    #: The conditions under which the line is reached.
    path: tuple[Formula, ...] = ()

    @property
    def formula(self) -> Formula:
        """The condition, made to hold wherever its line is not reached."""
        return sympy.Or(self.condition, *map(sympy.Not, self.path))


@dataclass(eq=False)
class Assumptions:
    """All that the later stages need to know of a capture."""

    regions: list[Region] = field(default_factory=lambda: [Region(0, None)])
    on_sizes: dict[tuple[Formula, ...], Assumption] = field(default_factory=dict)
    #: The guards of the reader's own program, with a symbol for each axis of each input.
    on_axes: list[Formula] = field(default_factory=list)
    #: What the reader declared about the sizes. It is enforced where it settles a question.
    declared: list[Formula] = field(default_factory=list)
    #: Answers to operators about sizes that depend on data, which still need a node.
    unenforced: list[tuple[torch.SymBool, bool]] = field(default_factory=list)
    #: The symbols of the sizes that the model has read as numbers.
    read_sizes: set[Formula] = field(default_factory=set)
    #: The lines of the branches in the graph.
    branches: dict[Site, None] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)
    #: Why capture took the example's side of a branch.
    setbacks: list[str] = field(default_factory=list)
    #: Whether a call changes anything that outlives it.
    changes_itself: bool = False

    def __post_init__(self) -> None:
        self.root = self.region = self.regions[0]

    def assume(self, env: ShapeEnv, condition: Formula, kind: Kind, source: str = "") -> None:
        """Note a condition on the input sizes that the present region relies on."""
        sizes, regions = shapes.example_sizes(env).keys(), list(self.region.outwards())[:-1]
        path = tuple(fact for each in regions for fact in each.facts if fact.free_symbols <= sizes)
        earlier = self.on_sizes.get((condition, *path))
        if earlier is None or _KINDS.index(kind) > _KINDS.index(earlier.kind):
            source = source or origin.present_source()
            self.on_sizes[condition, *path] = Assumption(condition, kind, source, path)

    def by_declaration(self, env: ShapeEnv, condition: Formula) -> bool | None:
        """The truth of a condition by the reader's declarations, which the file then enforces."""
        facts = [*self.region.all_facts(), *self.declared]
        answer = shapes.certain_value(env, condition, facts) if self.declared else None
        if answer is None:
            return None
        self.assume(env, condition if answer else sympy.Not(condition), "check")
        return bool(answer)


def env_of(program: ExportedProgram) -> ShapeEnv | None:
    """The algebra of the program's sizes."""
    values = (node.meta.get("val") for node in program.graph.nodes)
    return next((x.fake_mode.shape_env for x in values if hasattr(x, "fake_mode")), None)


def assumptions_of(program: ExportedProgram) -> Assumptions:
    """They are kept with the algebra, which every later form of the program shares."""
    env = env_of(program)
    return vars(env).setdefault("opferry_assumptions", Assumptions()) if env else Assumptions()


def attach(program: ExportedProgram, assumptions: Assumptions) -> None:
    """Make these the program's assumptions."""
    if env := env_of(program):
        vars(env)["opferry_assumptions"] = assumptions
