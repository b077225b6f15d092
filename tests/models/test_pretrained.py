"""The check on real networks: no false alarm, and a planted fault is located."""

import pytest
from findings import only, stock_export
from pretrained import LOADERS, PLANTED, load

import opferry

pytestmark = pytest.mark.models


@pytest.fixture(scope="module", params=LOADERS)
def name(request):
    return request.param


@pytest.mark.parametrize("half", [False, True], ids=["float32", "float16"])
def test_no_false_alarm(name, half):
    model, args, sizes = load(name)
    if half:
        model, args = model.half(), [x.half() if x.is_floating_point() else x for x in args]
    report = opferry.diagnose(model, args, dynamic_shapes=None if half else sizes)
    assert report.ok, report
    assert half or not report.notes


@pytest.mark.parametrize("ours", [True, False], ids=["opferry", "stock"])
def test_a_planted_translation_is_located(name, ours):
    model, args, sizes = load(name)
    table, operator = PLANTED[name]
    options = {"custom_translation_table": table, "dynamic_shapes": sizes}
    if ours:
        report = opferry.diagnose(model, args, **options)
    else:
        report = opferry.verify(model, stock_export(model, args, **options))
    finding = only(report)
    assert finding.stage == "mismatch" and finding.operator.endswith(operator)
    assert finding.source
    first = next(step for step in report.steps if step.error > 1e-3)
    assert first.operator == finding.operator
