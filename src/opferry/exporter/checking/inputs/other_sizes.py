"""Try an export on other sizes, and settle what capture assumed about them.

An assumption that turns out to matter becomes a branch in another capture, or is enforced.
"""

import itertools
from collections.abc import Callable
from typing import Any

import sympy
import torch

from opferry.compat import shapes
from opferry.exporter.capture.control_flow.syntax import swapping
from opferry.exporter.capture.control_flow.tracing import branches
from opferry.exporter.capture.control_flow.tracing.capturing import recording_of
from opferry.exporter.capture.control_flow.tracing.plan import Assumption, EmptyTest, Site
from opferry.exporter.capture.control_flow.tracing.recording import EXPORTED_FOR
from opferry.exporter.checking.eager import run_eager
from opferry.exporter.checking.inputs.resize import Resizer, formula_of
from opferry.exporter.diagnostics import advice
from opferry.exporter.diagnostics.report import Caution, Finding, Report
from opferry.exporter.passes.conditions import can_enforce, enforce
from opferry.exporter.program.solving import Sizes, holds
from opferry.exporter.request.options import Inputs, Request

#: The report on some inputs, or ``None`` if PyTorch refuses them.
Check = Callable[[Inputs], Report | None]
Attempt = Callable[[Sizes], Report | None]
_MOST_DETAILS, _MOST_SIDES = 4, 8


def _is_refused(report: Report) -> bool:
    """By a condition that the file enforces, and that a warning has stated."""
    return any(EXPORTED_FOR in str(finding.exception) for finding in report.findings)


class OtherSizes:
    def __init__(self, request: Request, program: torch.onnx.ONNXProgram) -> None:
        exported: Any = program.exported_program
        self.request, self.model = request, program.model
        self.resizer, self.recording = Resizer(exported, request), recording_of(exported)
        self._tried: list[Sizes] = [self.resizer.example]
        #: The assumptions without which the file is wrong, or may be.
        self.doubts = [
            each
            for each in self.resizer.assumptions
            if each.kind in ("decision", "forced") and self.resizer.can_fail(each)
        ]
        #: The tests for an empty axis without which the file is wrong on one.
        self.empty_tests: dict[Site, EmptyTest] = {}

    def check(self, check: Check, report: Report) -> None:
        if not self.resizer.example:
            return

        def attempt(sizes: Sizes) -> Report | None:
            inputs = self.resizer.inputs_at(sizes)
            result = check(inputs)
            if self.recording.is_narrowed and result is not None and _is_refused(result):
                return None
            if result is not None:
                self._tried.append(sizes)
                prefix = f"With input sizes {inputs.sizes()}: "
                result.findings = [finding.prefixed(prefix) for finding in result.findings]
            return result

        def first(candidates: Any) -> Report | None:
            return next((r for r in map(attempt, candidates) if r is not None), None)

        result = first(self.resizer.others())
        if result is None:
            note = "No other size was checked, as PyTorch refused each. Give one in examples=."
            report.notes += [] if self.request.examples else [Caution(note)]
        sides = (path for path in self._size_paths() if not self._was_tried(path))
        for path in itertools.islice(sides, _MOST_SIDES):
            if result is None or result.ok:
                candidates = self.resizer.where(path, self.resizer.assumptions)
                result = first(each for each in candidates if not self.resizer.broken_at(each))
        if result is not None and not result.ok:
            report.findings += result.findings
            report.steps = result.steps
        else:
            self._check_assumptions(attempt, report)
            self._check_empty_axes(attempt, report)

    def _check_empty_axes(self, attempt: Attempt, report: Report) -> None:
        """Only those that the model tests for, since it is meant for no other."""
        tests = self.recording.empty_tests
        for sizes in self.resizer.with_empty({s for each in tests.values() for s in each.symbols}):
            result = attempt(sizes)
            # A file that fails to run there gives no wrong number, and keeps its graph.
            if result is not None and any(each.stage == "mismatch" for each in result.findings):
                empty = {symbol for symbol, size in sizes.items() if not size}
                for site, test in tests.items():
                    if any(self.resizer.free(s).free_symbols & empty for s in test.symbols):
                        self.empty_tests[site] = test
        if lines := ", ".join(map(str, self.empty_tests)):
            note = f"The file gives wrong results on an empty axis, which {lines} tests for."
            report.notes.append(Caution(note))

    def _size_paths(self) -> list[list[Any]]:
        """For each side of a branch on sizes, what leads there."""
        symbols = self.resizer.example.keys()
        regions = (
            r for r in self.recording.regions[1:] if not any(x.is_discarded for x in r.outwards())
        )
        paths = ([self.resizer.free(fact) for fact in region.all_facts()] for region in regions)
        return [[fact for fact in path if fact.free_symbols <= symbols] for path in paths]

    def _was_tried(self, conditions: list[Any]) -> bool:
        return any(all(holds(each, sizes) for each in conditions) for sizes in self._tried)

    def _check_assumptions(self, attempt: Attempt, report: Report) -> None:
        resizer, details = self.resizer, _MOST_DETAILS
        decisions = [each for each in self.doubts if each.kind == "decision"]
        rest = [each for each in resizer.assumptions if each.kind in ("detail", "need")]
        settled = {each for each in self.doubts if each.kind == "forced"}
        harmful = list(settled)
        for assumption in (*decisions, *sorted(rest, key=lambda each: each.kind)):
            if assumption in settled or (assumption not in decisions and details <= 0):
                continue
            broken = [*assumption.path, sympy.Not(assumption.condition), *map(formula_of, harmful)]
            others = [each for each in resizer.assumptions if each is not assumption]
            for sizes in itertools.islice(
                resizer.where(broken, others), 3 if assumption in decisions else 1
            ):
                if (result := attempt(sizes)) is None:
                    continue
                details -= assumption not in decisions
                failed = resizer.broken_at(sizes)
                if result.ok:
                    settled.update(failed)
                    self.doubts = [each for each in self.doubts if each not in failed]
                    break
                blamed = [each for each in failed if each in decisions] or [assumption]
                if not all(can_enforce(formula_of(each)) for each in blamed):
                    report.findings += [
                        f.prefixed("", advice.SIZE_IN_PYTHON) for f in result.findings
                    ]
                    return
                settled.update(blamed)
                harmful += blamed
                self.doubts += [each for each in blamed if each not in self.doubts]
                break

    def note_unreached(self, report: Report) -> None:
        """The file's other sides were captured like the rest, but never compared with PyTorch."""
        if not self.recording.sites:
            return
        taken: set[Any] = set()
        token = branches.TAKEN.set(taken)
        try:
            with swapping.swapped(self.recording.plan):
                for inputs in (*map(self.resizer.inputs_at, self._tried), *self.request.examples):
                    run_eager(self.request.model, inputs)
        finally:
            branches.TAKEN.reset(token)
        missed = [
            f"the {str(side).lower()} side of the branch at {site}"
            for site in self.recording.sites
            for side in (True, False)
            if (site, side) not in taken
        ]
        if missed:
            report.notes.append(
                f"No input reached {', '.join(missed)}. To check that too, pass inputs that "
                "reach it in examples=."
            )

    def enforce(self, report: Report) -> None:
        """Make the file refuse the sizes that it is not right for, and those that PyTorch does."""
        resizer = self.resizer
        checks = [
            each for each in resizer.assumptions if each.kind == "check" and resizer.can_fail(each)
        ]
        if not checks and not self.doubts:
            return
        axes = self._axes()
        inputs = list(self.model.graph.inputs)
        names = {
            s: resizer.name_of(s) or f"{inputs[i].name}.shape[{axis}]"
            for s, (i, axis) in axes.items()
        }

        def text(assumption: Assumption) -> str:
            source = f" ({assumption.source})" if assumption.source else ""
            return shapes.as_python(formula_of(assumption), names) + source

        def is_enforceable(assumption: Assumption) -> bool:
            formula = formula_of(assumption)
            return can_enforce(formula) and formula.free_symbols <= axes.keys()

        for each in itertools.filterfalse(is_enforceable, self.doubts):
            message = (
                f"The model is exported for sizes where {text(each)}, which no file can enforce."
            )
            report.findings.append(
                Finding("capture", "", each.source, message, advice.SIZE_IN_PYTHON)
            )
        enforced = filter(is_enforceable, (*checks, *self.doubts))
        if conditions := {
            f"opferry: the model needs {text(each)}": formula_of(each) for each in enforced
        }:
            enforce(self.model, conditions, axes)
        if self.doubts:
            sizes = " and ".join(dict.fromkeys(map(text, self.doubts)))
            reasons = "".join(f" {each}" for each in self._setbacks())
            note = (
                f"The file supports only input sizes where {sizes}, and raises an error on others."
            )
            report.notes.append(Caution(note + reasons))

    def _setbacks(self) -> list[str]:
        """Why capture took the example's side, unless another warning says so."""
        reasons = self.recording.plan.setbacks.values()
        return [each for each in reasons if "is unrolled" not in each][-1:]

    def _axes(self) -> dict[Any, tuple[int, int]]:
        """For each symbol, an input and an axis that has it as its length."""
        axes: dict[Any, tuple[int, int]] = {}
        for place, value in enumerate(self.model.graph.inputs):
            traced = value.meta["node"].meta.get("val") if "node" in value.meta else None
            for axis, size in enumerate(getattr(traced, "shape", ())):
                axes.setdefault(self.resizer.free(shapes.first_expression(size)), (place, axis))
        return axes
