"""Try an export on other sizes. That may show a fault, and it proves nothing."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from torch.export import ExportedProgram

from opferry.comparing.report import Caution, Report
from opferry.compat.shapes import Formula
from opferry.exporter.checking.inputs.resize import Resizer
from opferry.exporter.program.assumptions import assumptions_of
from opferry.exporter.program.solving import Sizes, holds
from opferry.exporter.request.options import Inputs, Request

#: The report on some inputs, or ``None`` if they cannot be compared.
Check = Callable[[Inputs], Report | None]
_MOST_SIDES = 8


class OtherSizes:
    """Tries one other size, and sizes that reach each side of a branch on sizes."""

    def __init__(self, request: Request, program: ExportedProgram) -> None:
        self.request, self.resizer = request, Resizer(program, request)
        self.regions = assumptions_of(program).regions
        self.tried: list[Sizes] = [self.resizer.example]

    def check(self, check: Check) -> Report:
        """The report on the first sizes that show a fault."""
        if not self.resizer.example:
            return Report()
        report = self._first(check, self.resizer.others())
        if report is None:
            note = "No other size could be compared with PyTorch. Give one in examples=."
            report = Report(notes=[] if self.request.examples else [Caution(note)])
        for path in itertools.islice(self._untried_paths(), _MOST_SIDES):
            if report.ok and (other := self._first(check, self.resizer.where(path))) is not None:
                report = report if other.ok else other
        return report if not report.ok else Report(notes=report.notes[:1] * (len(self.tried) < 2))

    def _first(self, check: Check, candidates: Iterable[Sizes]) -> Report | None:
        for sizes in candidates:
            inputs = self.resizer.inputs_at(sizes)
            if (report := check(inputs)) is not None:
                self.tried.append(sizes)
                prefix = f"With input sizes {inputs.sizes()}: "
                report.findings = [finding.prefixed(prefix) for finding in report.findings]
                return report
        return None

    def _untried_paths(self) -> Iterator[list[Formula]]:
        """For each side of a branch on sizes, what leads there."""
        for region in self.regions[1:]:
            if not any(each.is_discarded for each in region.outwards()):
                path = self.resizer.changeable(region.all_facts())
                if not any(all(holds(each, sizes) for each in path) for sizes in self.tried):
                    yield path

    def inputs(self) -> list[Inputs]:
        """The example, and all that were made from it."""
        return [self.resizer.inputs_at(sizes) for sizes in self.tried]
