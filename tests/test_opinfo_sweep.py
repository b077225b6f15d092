"""The sweep behind docs/coverage.rst: it judges rightly, and the exporter meets its targets."""

import importlib.util
import os
import random
import time
from pathlib import Path

import opinfo
import pytest
import torch
from opinfo_verdicts import Verdict, judge, pick_samples, unseeded

from opferry.exporter import registry

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="module")
def script():
    spec = importlib.util.spec_from_file_location("sweep", ROOT / "benchmarks" / "coverage.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name, mode, expected",
    [
        ("scatter_reduce.mean", "stock", "wrong"),
        ("scatter_reduce.mean", "standard", "right"),
        ("special.airy_ai", "standard", "refused (translate)"),
        ("special.airy_ai", "fallback", "right"),
    ],
)
def test_verdicts(name, mode, expected):
    assert expected in map(str, judge(pick_samples(name, 0, 3), mode))


def test_random_and_uninitialised_operators_are_left_out():
    with unseeded():
        assert not any(pick_samples(name, 0, 3) for name in ("randn", "bernoulli", "empty"))


def test_a_crash_or_a_hang_costs_one_verdict(script):
    def verdict_of(name, mode, options):
        if name == "crashes":
            os._exit(1)
        time.sleep(60 * (name == "hangs"))
        return Verdict("right")

    options = script.read_options(["--modes", "stock", "--timeout", "3"])
    rows = script.sweep(["crashes", "hangs", "works"], options, verdict_of)
    verdicts = [str(row["stock"]) for row in rows.values()]
    assert verdicts == ["refused (crash)", "refused (timeout)", "right"]


def test_an_update_keeps_the_other_verdicts(script, tmp_path):
    right, refused = Verdict("right"), Verdict("refused", "load")
    rows = {name: {"stock": refused, "standard": refused} for name in ("abs", "zero_")}
    arguments = ["--output", str(tmp_path)]
    script.write(rows, script.read_options(arguments))
    script.write({"zero_": {"standard": right}}, script.read_options([*arguments, "--update"]))
    assert script.read_rows(tmp_path) == rows | {"zero_": {"stock": refused, "standard": right}}
    with pytest.raises(SystemExit):
        script.read_options([*arguments, "--update", "--seed", "1"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_fresh_sweep_of_every_tenth_operator_meets_the_targets(script):
    options = script.read_options([])

    def results(names, mode):
        verdicts = {name: script.worst_verdict(name, mode, options) for name in names}
        return {name: verdict.result for name, verdict in verdicts.items() if verdict}

    with unseeded():
        standard = results(sorted(opinfo.table())[::10], "standard")
        fallback = results([name for name in standard if standard[name] != "right"], "fallback")
    for found, target in ((standard, 0.90), (standard | fallback, 0.97)):
        missed = {name: result for name, result in found.items() if result != "right"}
        assert "wrong" not in missed.values() and len(missed) <= (1 - target) * len(found), missed


def lost(script, names):
    """Sweep again, and list what the published table calls right and no longer is."""
    published = script.read_rows(ROOT / "docs")
    options = script.read_options([])
    with unseeded():
        return [
            f"{name} ({mode}): {verdict}"
            for name in names
            for mode in ("standard", "fallback")
            if published[name][mode].result == "right"
            if (verdict := script.worst_verdict(name, mode, options)).result != "right"
        ]


@pytest.mark.filterwarnings("ignore")
def test_an_operator_that_stops_being_right_is_noticed(script, monkeypatch):
    assert lost(script, ["cummax"]) == []
    monkeypatch.delitem(registry.TRANSLATIONS, (torch.ops.aten.cummax.default, False))
    assert lost(script, ["cummax"]) == ["cummax (standard): refused (translate)"]


def test_a_sweep_that_loses_an_operator_fails(script):
    right, refused = Verdict("right"), Verdict("refused", "load")
    before = {"abs": {"stock": right, "standard": right}, "neg": {"standard": refused}}
    after = {name: {"stock": refused, "standard": refused} for name in ("abs", "neg", "new")}
    assert script.regressions(after, before) == ["abs"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(4))
def test_what_the_table_calls_right_still_is(script, part):
    names = random.Random(0).sample(sorted(script.read_rows(ROOT / "docs")), 32)
    assert lost(script, names[part::4]) == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_other_samples_are_right_and_never_wrong():
    results = []
    with unseeded():
        for name in random.Random(1).sample(sorted(opinfo.table()), 30):
            if chosen := pick_samples(name, 1, 3):
                results += [each.result for each in judge(chosen, "fallback")]
                assert "wrong" not in results, name
    assert results.count("right") >= 0.95 * len(results)
