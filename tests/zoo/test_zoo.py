"""The quick part of benchmarks/zoo, and the judge that the published table rests on."""

import csv
import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.zoo
ROOT = Path(__file__).parents[2]
ZOO = ROOT / "benchmarks" / "zoo"


@pytest.fixture
def from_zoo(monkeypatch):
    monkeypatch.syspath_prepend(ZOO)
    return importlib.import_module


def test_the_quick_models_are_right(from_zoo):
    command = [sys.executable, ZOO / "run.py", "--quick", "--jobs", "2"]
    run = subprocess.run(command, capture_output=True, text=True)
    lines = map(str.split, run.stdout.splitlines())
    verdicts = {words[0]: words[2] for words in lines if words[1:2] == ["opferry"]}
    quick = [name for name, entry in from_zoo("catalogue").load().items() if entry.quick]
    assert verdicts == dict.fromkeys(quick, "right"), run.stdout + run.stderr


def test_the_table_lists_every_model(from_zoo):
    with open(ROOT / "docs" / "models.csv", encoding="utf-8") as file:
        listed = [line["Model"] for line in csv.DictReader(file)]
    assert listed == list(from_zoo("catalogue").load())


@pytest.mark.filterwarnings("ignore")
def test_the_judge_notices_a_size_that_was_baked_in(from_zoo):
    catalogue = from_zoo("catalogue")

    def make():
        calls = catalogue.signals((2, 4), (3, 4))
        return catalogue.Case(torch.nn.Identity(), *calls, lambda _, x: x * int(x.shape[0]))

    verdict = from_zoo("judging").judge(catalogue.Entry("", "", False, make), "torchscript")
    assert verdict[:2] == ("wrong", "second size")
