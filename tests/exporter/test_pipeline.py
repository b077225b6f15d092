import dataclasses
import gc
import threading

import numpy as np
import pytest
import torch
from exporting import Function
from findings import line_of, only
from onnxscript import opset18 as op

import opferry
from opferry.exporter import registry
from opferry.exporter.ops.shape import splitting
from opferry.exporter.passes import degenerate_shapes

aten = torch.ops.aten
X = torch.rand(4, 3, generator=torch.Generator().manual_seed(0))


def broken(*args, **kwargs):
    return 1 / 0


def break_rule(monkeypatch, table, overload):
    registry.load_rules()
    rule = dataclasses.replace(table[overload, False], function=broken)
    monkeypatch.setitem(table, (overload, False), rule)


@pytest.mark.parametrize(
    ("table", "overload", "function"),
    [
        (registry.DECOMPOSITIONS, aten.histc.default, lambda x: x.histc(3)),
        (registry.TRANSLATIONS, aten.cummax.default, lambda x: x.cummax(0)),
    ],
)
def test_an_exception_in_a_rule_is_reported_as_our_bug(monkeypatch, table, overload, function):
    break_rule(monkeypatch, table, overload)
    said = str(opferry.diagnose(Function(function), (X,)))
    assert "bug in opferry" in said and "ZeroDivisionError" in said
    assert line_of(function, "lambda") in said


def test_our_bug_is_reported_though_the_stock_translation_takes_over(monkeypatch):
    break_rule(monkeypatch, registry.DECOMPOSITIONS, aten.clamp.default)
    with pytest.warns(UserWarning, match="(?s)own rule for aten.clamp.*bug in opferry"):
        opferry.export(Function(lambda x: x.clamp(0.2, 0.7)), (X,))


def test_an_exception_in_a_capture_patch_is_reported_as_our_bug(monkeypatch):
    monkeypatch.setattr(splitting, "_pieces", None)
    model, sizes = Function(lambda x: x.tensor_split(2)), (({0: torch.export.Dim.DYNAMIC},),)
    finding = only(opferry.diagnose(model, (X,), dynamic_shapes=sizes, check=False))
    assert "capture patch raised TypeError" in finding.message
    assert "bug in opferry" in finding.advice


def test_an_exception_in_a_graph_pass_is_reported_as_our_bug(monkeypatch):
    monkeypatch.setattr(degenerate_shapes, "insert", None)
    finding = only(opferry.diagnose(Function(lambda x: x[:0].sin()), (X,)))
    assert "graph pass raised TypeError" in finding.message and "bug in opferry" in finding.advice


def test_a_rule_that_refuses_a_call_is_no_bug():
    model = Function(lambda x: torch.linalg.lu(x, pivot=False))
    finding = only(opferry.diagnose(model, (X,), check=False))
    assert "pivoting" in finding.message and "bug" not in finding.advice


def test_two_threads_may_export_at_once():
    def state():
        return torch.backends.mkldnn.enabled, torch.compiler.is_exporting(), max

    model, before, results = torch.nn.Linear(3, 3).eval(), state(), []
    threads = [
        threading.Thread(target=lambda: results.append(opferry.export(model, (X,))(X)[0]))
        for _ in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert state() == before
    torch.testing.assert_close(results, [model(X)] * 2)


def test_a_custom_op_survives_the_collection_of_its_old_definition():
    def define(translation):
        @opferry.custom_op("test_pipeline::again", onnx=translation)
        def sine(x: np.ndarray) -> np.ndarray:
            return np.sin(x)

        return sine

    gc.disable()
    try:
        first, second = define(lambda x: op.Cos(x)), define(lambda x: op.Sin(x))
    finally:
        gc.enable()
    gc.collect()
    vars(torch.ops.test_pipeline).pop("again", None)  # As the old library does when it is freed.
    for function in (first, second):
        assert opferry.diagnose(Function(function), (X,)).ok


@pytest.mark.parametrize("verbose", [None, False])
def test_a_long_export_shows_its_progress_unless_told_not_to(verbose, capsys, monkeypatch):
    monkeypatch.setattr("opferry.exporter.diagnostics.progress._PATIENCE", 0.01)
    opferry.export(Function(torch.sin), (X,), verbose=verbose)
    out, err = capsys.readouterr()
    assert not out and ("Checking" in err and "Done." in err if verbose is None else not err)


def test_verbose_shows_the_stages(capsys):
    opferry.export(Function(torch.sin), (X,), verbose=True)
    stages = [line.split("] ")[1].split()[0] for line in capsys.readouterr().out.splitlines()]
    assert stages == ["Capturing", "Converting", "Running", "Checking", "Done."]
