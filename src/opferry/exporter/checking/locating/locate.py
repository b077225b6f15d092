"""Once the outputs differ: find the operator that is to blame, or clear the model.

Every operator is judged alone, so that none is blamed for what it inherits. One that is off is
to blame only if its error reaches an output. If none is, the difference is rounding, a tie, a
free sign or chance.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from opferry.comparing.layers import place_of
from opferry.comparing.report import Caution, Finding, Report, Step
from opferry.exporter.checking.eager import SEED
from opferry.exporter.checking.locating.evidence import Evidence
from opferry.exporter.checking.locating.judge import CHOICES, ELEMENTWISE, SATURATION_ERROR, Verdict
from opferry.exporter.checking.locating.non_unique import fits_without_full_rank
from opferry.exporter.checking.locating.replay import Replay
from opferry.exporter.checking.subject import Subject
from opferry.exporter.checking.tolerance import (
    DEFAULT,
    NOTICEABLE,
    Tolerance,
    absolute_error,
    is_alike,
)
from opferry.exporter.diagnostics import advice
from opferry.exporter.diagnostics.origin import origin_of
from opferry.exporter.request.options import Inputs

_NOT_UNIQUE = "Random or not unique, so not compared value by value: {}."


class Mismatch(NamedTuple):
    """Outputs that differ. Whether that is a fault is for ``locate`` to say."""

    subject: Subject
    inputs: Inputs
    tolerance: Tolerance
    got: list[Tensor]
    expected: list[Tensor]
    random_state: Tensor | None  # After the run in PyTorch.


def locate(mismatch: Mismatch, captured: torch.export.ExportedProgram) -> Report:
    subject, inputs, tolerance, got, expected, _ = mismatch
    evidence = Evidence(Replay(captured, inputs), subject, inputs)
    evidence.judge_each()
    errors, followed = evidence.follow()
    culprit = _culprit(evidence, tolerance)

    if subject.program is None and (output := culprit or _unseen_factor(evidence)):
        return Report([_wrong_output(mismatch, evidence.outputs.index(output))])
    if culprit:
        report = Report([_blame(evidence, culprit)])
    elif misdrawn := evidence.misdrawn():
        node, how = misdrawn
        called = origin_of(node) if subject.program else ("", "")
        message = f"Its random values have another distribution: in ONNX Runtime they {how}."
        report = Report([Finding("mismatch", *called, message, advice.WRONG_NUMBERS)])
    elif not (followed and evidence.unjudged_outputs_hold(tolerance)):
        report = Report([unlocated(got, expected, tolerance)])
    else:
        report = _capture_differs(evidence, mismatch)
        if report.ok and not report.notes:
            cause = _other_cause(evidence, mismatch, followed)
            (report.findings if isinstance(cause, Finding) else report.notes).append(cause)  # type: ignore[arg-type]
    if subject.program is not None:
        at = {node: place_of(value.producer()) for node, value in evidence.aligned.items()}
        report.steps = [
            Step(*origin_of(node), errors.get(node, torch.inf), judged.error, *at.get(node, ()))
            for node, judged in evidence.judged.items()
        ]
    return report


def _culprit(evidence: Evidence, tolerance: Tolerance) -> Node | None:
    for node in evidence.having(Verdict.WRONG, Verdict.IMPRECISE):
        is_wrong = evidence.judged[node].verdict is Verdict.WRONG
        is_off = is_wrong or evidence.matters([node], Tolerance(rtol=1e-3), SATURATION_ERROR)
        if is_off and evidence.matters([node], tolerance):
            return node
    wrong = evidence.having(Verdict.WRONG)
    return wrong[0] if len(wrong) > 1 and evidence.matters(wrong, tolerance) else None


def _unseen_factor(evidence: Evidence) -> Node | None:
    """An output that differs after a free choice which the model does not show."""
    unknown = evidence.having(Verdict.UNKNOWN)
    return next((node for node in unknown if evidence.judged[node].expected is not None), None)


def _blame(evidence: Evidence, node: Node) -> Finding:
    got, (verdict, _, expected) = evidence.known[node], evidence.judged[node]
    assert expected is not None
    how = (ELEMENTWISE if verdict is Verdict.IMPRECISE else DEFAULT).describe(got, expected)
    # The optimiser may have merged it with the operators before it, and any may be at fault.
    merged = [
        each
        for each in evidence.replay.segment([node], evidence.known)
        if each is node
        or (evidence.depends_on_inputs(each) and not getattr(each.target, "is_view", True))
    ]
    names = dict.fromkeys(origin_of(each) for each in merged)
    if len(names) > 1:
        how += "; merged into one step: " + ", ".join(
            dict.fromkeys(n.source for n in names if n.source)
        )
    operator = " + ".join(dict.fromkeys(name.operator for name in names))
    message = f"The first wrong result: {how}."
    return Finding("mismatch", operator, next(iter(names)).source, message, advice.WRONG_NUMBERS)


def _capture_differs(evidence: Evidence, mismatch: Mismatch) -> Report:
    tolerance, expected = mismatch.tolerance, mismatch.expected
    captured = evidence.outputs_given({})
    # With the same seed, the captured graph draws what the model drew, if it draws as much.
    draws_alike = torch.equal(torch.get_rng_state(), mismatch.random_state)  # type: ignore[arg-type]
    again = evidence.outputs_given({}, seed=SEED + 1) if evidence.having(Verdict.RANDOM) else []
    for place, (node, ours, theirs) in enumerate(
        zip(evidence.outputs, captured, expected, strict=False)
    ):
        is_chance = evidence.follows_from(node, Verdict.RANDOM) and not (
            draws_alike and again and _is_beyond_chance(ours, again[place], theirs)
        )
        if is_chance or evidence.follows_from(node, Verdict.UNKNOWN):
            captured[place] = theirs
    if not captured or tolerance.accepts_all(captured, expected):
        return Report()
    if fits_without_full_rank(evidence.replay):
        return Report(notes=[_NOT_UNIQUE.format("torch.linalg.lstsq")])
    difference = _first_difference(captured, expected, tolerance).replace(
        "ONNX Runtime", "captured"
    )
    message = f"The captured graph differs from the model before any translation. {difference}"
    return Report([Finding("mismatch", "", "", message, advice.CAPTURED_DIFFERS)])


def _is_beyond_chance(draw: Tensor, another: Tensor, expected: Tensor) -> bool:
    """Equal draws can still be laid out differently, which makes them another draw."""
    if not is_alike(draw, another) or not is_alike(draw, expected):
        return False
    return bool(
        absolute_error(draw, expected).mean() > 4 * absolute_error(draw, another).mean() > 0
    )


def _other_cause(evidence: Evidence, mismatch: Mismatch, followed: list[Tensor]) -> Finding | str:
    """No operator is wrong, and neither is the capture. A note says that nothing else is."""
    subject, _, tolerance, got, expected, _ = mismatch
    choices = evidence.having(*CHOICES)
    unfused_is_right = DEFAULT.accepts_all(evidence.probed, followed)
    floats = [pair for pair in zip(got, followed, strict=False) if pair[0].is_floating_point()]
    if not choices and unfused_is_right and not all(NOTICEABLE.accepts(*pair) for pair in floats):
        return unlocated(got, followed, NOTICEABLE, advice.ORT_OPTIMISER)
    ours = evidence.probed if choices else got
    if tolerance != DEFAULT and not tolerance.accepts_all(ours, followed):
        worst = max(evidence.judged, key=lambda node: evidence.judged[node].error, default=None)
        called = origin_of(worst) if worst and subject.program else ("", "")
        message = (
            f"{_first_difference(ours, followed, tolerance)} "
            "No operator is off by more than rounding; this one is off the most."
        )
        return Finding("mismatch", *called, message, advice.TOO_STRICT)
    if choices:
        names = ", ".join(dict.fromkeys(origin_of(node).operator for node in choices))
        return _NOT_UNIQUE.format(names)
    if not unfused_is_right and not any(each.error for each in evidence.judged.values()):
        return unlocated(got, expected, tolerance)  # There is no rounding to amplify.
    note = "Every operator is right to rounding, but the model amplifies that rounding. "
    note += _first_difference(got, expected, DEFAULT).replace("is wrong", "differs")
    return note if NOTICEABLE.accepts_all(got, expected) else Caution(note)


def _wrong_output(mismatch: Mismatch, place: int) -> Finding:
    only_that = list(mismatch.expected)
    only_that[place] = mismatch.got[place]
    return unlocated(only_that, mismatch.expected, mismatch.tolerance)


def unlocated(
    got: list[Tensor], expected: list[Tensor], tolerance: Tolerance, fix: str = advice.NOT_LOCATED
) -> Finding:
    return Finding("mismatch", "", "", _first_difference(got, expected, tolerance), fix)


def _first_difference(got: list[Tensor], expected: list[Tensor], tolerance: Tolerance) -> str:
    for place, (ours, theirs) in enumerate(zip(got, expected, strict=False)):
        if not tolerance.accepts(ours, theirs):
            return f"Output {place} is wrong: {tolerance.describe(ours, theirs)}."
    return f"ONNX Runtime gives {len(got)} outputs, and PyTorch {len(expected)}."
