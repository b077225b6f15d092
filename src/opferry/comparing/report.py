"""What the reader is told: findings, a report of them, and the error that carries it."""

import html
import textwrap
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

Stage = Literal["capture", "translate", "load", "run", "mismatch"]

_WIDTH = 100


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong, where, and what to do about it."""

    #: ``capture``, ``translate``, ``load``, ``run`` or ``mismatch``.
    stage: Stage
    #: The operator as the model calls it, such as ``torch.linalg.eig``; empty if there is none.
    operator: str
    #: ``file.py:LINE`` in the model's own code; empty if it is not known.
    source: str
    #: What went wrong.
    message: str
    #: The call to make, and the tutorial to read.
    advice: str
    #: The underlying exception, if there was one.
    exception: BaseException | None = field(default=None, repr=False, compare=False)

    def prefixed(self, text: str, advice: str | None = None) -> "Finding":
        return replace(self, message=text + self.message, advice=advice or self.advice)

    def __str__(self) -> str:
        place = f"at {self.source}" if self.source else ""
        heading = " ".join(filter(None, (f"[{self.stage}]", self.operator, place)))
        return "\n".join([heading, *_two_lines(self.message), *_two_lines(f"Fix: {self.advice}")])


def _two_lines(text: str) -> list[str]:
    """Wrap once: a finding stays within five lines, and loses no word."""
    lines = textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False)
    return [f"  {line}" for line in (*lines[:1], " ".join(lines[1:])) if line]


class Caution(str):
    """A note that ``export``, which returns no report, turns into a warning."""


class Step(NamedTuple):
    """How far ONNX Runtime is from the reference after one operator, relative to the values."""

    operator: str
    source: str
    #: With all that the operator inherits from those before it.
    error: float
    #: With both given the same inputs.
    own_error: float
    #: Such as ``encoder.layer.2.output.dense``; empty if it is not known.
    module: str = ""
    #: The name of the ONNX node: in the reference, if that is a file.
    node: str = ""


@dataclass(repr=False)
class Report:
    """The outcome of :func:`opferry.diagnose` or :func:`opferry.verify`."""

    #: Every :class:`opferry.Finding`.
    findings: list[Finding] = field(default_factory=list)
    #: Remarks that are no fault, such as a comparison that could not be made.
    notes: list[str] = field(default_factory=list)
    #: After a mismatch, ``(operator, source, error, own_error, module, node)`` for each operator.
    steps: list[Step] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether there are no findings."""
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def _heading(self) -> str:
        count = len(self.findings)
        return f"{count or 'No'} finding{'' if count == 1 else 's'}."

    def __repr__(self) -> str:
        notes = (f"Note: {note}" for note in self.notes)
        return "\n".join([self._heading(), *map(str, self.findings), *notes])

    def _repr_html_(self) -> str:
        items = "".join(
            f"<li><b>{finding.stage}</b> <code>{html.escape(finding.operator)}</code> "
            f"{html.escape(finding.source)}<br>{html.escape(finding.message)}"
            f"<br><i>Fix:</i> {html.escape(finding.advice)}</li>"
            for finding in self.findings
        )
        notes = "".join(f"<p>Note: {html.escape(note)}</p>" for note in self.notes)
        return f"<div><p><b>{self._heading()}</b></p><ol>{items}</ol>{notes}</div>"


class ExportError(RuntimeError):
    """Raised by :func:`opferry.export` instead of returning a model that fails or is wrong."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        #: The :class:`opferry.Report`.
        self.report = report


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def one_line(error: BaseException) -> str:
    """The first line of what an exception says."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return textwrap.shorten(lines[0], 3 * _WIDTH, placeholder=" ...")


def summary(error: BaseException) -> str:
    """Its type and its first line."""
    return f"{type(error).__name__}: {one_line(error)}"
