"""The sweep behind docs/coverage.rst: it judges rightly, and its tables meet the targets."""

import importlib.util
import os
import random
import time
from pathlib import Path

import opinfo
import pytest
from opinfo_verdicts import Verdict, judge, pick_samples, unseeded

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


@pytest.mark.parametrize("mode, target", [("standard", 0.90), ("fallback", 0.97)])
def test_the_published_table_meets_its_target(script, mode, target):
    results = [row[mode].result for row in script.read_rows(ROOT / "docs").values()]
    assert results.count("right") >= target * len(results)
    assert "wrong" not in results


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_other_samples_are_never_wrong():
    with unseeded():
        for name in random.Random(1).sample(sorted(opinfo.table()), 30):
            if chosen := pick_samples(name, 1, 3):
                assert "wrong" not in [each.result for each in judge(chosen, "fallback")], name
