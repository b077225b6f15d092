"""A program written against a release keeps working: add to these lists, and change nothing."""

import inspect
import operator
import re
import subprocess
import sys
from pathlib import Path

import pytest

import opferry
import opferry.gallery

ROOT = Path(__file__).parents[1]
SIGNATURES = {
    "custom_op": "(name, shape=None, onnx=None)",
    "scatter_max": "(src, index, dim=-1, out=None, dim_size=None)",
    "scatter_min": "(src, index, dim=-1, out=None, dim_size=None)",
    "export": "(model, args=(), f=None, *old_exporter_options, fallback=False, native=False, "
    "check=True, rtol=None, atol=None, examples=(), exact=True, stateful=False, "
    "**torch_onnx_export_options)",
    "diagnose": "(model, args=(), **export_options)",
    "verify": "(model, exported, *more_args, rtol=None, atol=None)",
    "Report": "(findings=<factory>, notes=<factory>, steps=<factory>)",
    "Finding": "(stage, operator, source, message, advice, exception=None)",
    "ExportError": "(report)",
    "Evaluator": "(model, kernels=None)",
    "Evaluator.run": "(self, output_names, feeds)",
    "Evaluator.register_custom_kernel": "(self, domain, op_type, kernel)",
    "Evaluator.unregister_custom_kernel": "(self, domain, op_type)",
    "Evaluator.kernel_name": "(self, domain, op_type)",
    "library_path": "()",
    "get_include": "()",
    "use_native_kernels": "(model)",
    "InferenceSession": "(model=None, sess_options=None, providers=None, provider_options=None, "
    "*, kernels=None, allow_torch=False, path_or_bytes=None, **ort_options)",
    "gallery.compare": "(expected, results, *, title, x=None, xlabel='element', ylabel='value', "
    "reference='NumPy')",
    "gallery.draw_graphs": "(models, *, title='')",
    "gallery.expect_error": "(text)",
    "gallery.plot_errors": "(report, *, title='Error by layer')",
    "gallery.plot_speed": "(sizes, timings, *, title, xlabel='elements')",
    "gallery.time_calls": "(calls, seconds=0.2)",
}
TARGETS = """
    help html tutorial serve test test-slow test-models test-zoo test-site test-package wheel lint
    extensions coverage models runtimes benchmarks clean
"""


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_is_unchanged(name):
    parameters = inspect.signature(operator.attrgetter(name)(opferry)).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare) == SIGNATURES[name]


def test_the_public_names_are_those_held_here_and_in_the_reference():
    public = {*opferry.__all__, *(f"gallery.{name}" for name in opferry.gallery.__all__)}
    assert public == {name for name in SIGNATURES if not name.startswith("Evaluator.")}
    assert public == set(re.findall(r"^   ([\w.]+)$", (ROOT / "docs/api.rst").read_text(), re.M))


def test_make_help_lists_every_target():
    listed = subprocess.run(["make", "help"], cwd=ROOT, capture_output=True, text=True).stdout
    assert re.findall(r"^  make (\S+)", listed, re.M) == TARGETS.split()


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("opferry.library_path(), opferry.get_include()", {"torch", "onnx", "onnxruntime"}),
        ("opferry.Evaluator", {"torch", "onnxruntime"}),
        ("opferry.InferenceSession, opferry.use_native_kernels", {"torch", "onnxscript"}),
        ("opferry.verify, opferry.Report", {"torch", "onnxscript"}),
    ],
)
def test_imports_go_one_way(code, absent):
    command = [sys.executable, "-c", f"import sys, opferry; {code}; print(*sys.modules)"]
    loaded = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert absent.isdisjoint(loaded)


@pytest.mark.parametrize("name", [name for name in opferry.__all__ if name.islower()])
def test_a_function_documents_what_it_returns_and_raises(name):
    text = getattr(opferry, name).__doc__
    assert ":return:" in text and ":raises " in text
