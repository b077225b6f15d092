"""Version 1 of the fallback format, held by a saved file. Never regenerate it: readers have such
files too. A change of format needs a new version, and a new folder beside this one.
"""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from exporting import export

import opferry

FOLDER = Path(__file__).parents[1] / "saved_models" / "fallback_v1"
SCHEMA = (
    "(Tensor?[] parts, Tensor z, SymInt n, Tensor? absent, float exact, float[] weights,"
    " int shift, bool negate, str how, ScalarType dtype) -> (Tensor, Tensor?, Tensor[])"
)


def blend(parts, z, n, absent, exact, weights, shift, negate, how, dtype):
    assert parts[1] is None and absent is None and negate is True and how == "sum"
    total = weights[0] * parts[0] + weights[1] * parts[2]
    return total.to(dtype) * exact, None, [-z, total + n + shift]


def shift_in_place(x, by):
    x += by


for name, schema, function in (
    ("blend", SCHEMA, blend),
    ("shift_", "(Tensor(a!) x, float by) -> ()", shift_in_place),
):
    torch.library.define(f"saved_v1::{name}", schema)
    torch.library.impl(f"saved_v1::{name}", "default", function)
    torch.library.register_fake(f"saved_v1::{name}", function)


def every_kind(x):
    z = torch.view_as_complex(torch.stack([x, x], -1))
    constants = 0.1, [0.5, 2.0], 3, True, "sum", torch.float64
    wide, _, (negated, counted) = torch.ops.saved_v1.blend(
        [x, None, x * x], z, x.shape[0], None, *constants
    )
    torch.ops.saved_v1.shift_(counted, 0.25)
    is_positive = torch._standard_gamma(x * x + 1) > 0
    return wide, negated, counted, torch.special.airy_ai(x), is_positive


def export_every_kind(**options):
    return export(every_kind, [torch.ones(3)], [[0]], fallback=True, input_names=["x"], **options)


def fallback_nodes(model):
    return [
        (node.op_type, len(node.input), len(node.output), {a.name: a for a in node.attribute})
        for node in model.graph.node
        if node.domain == "opferry.torch"
    ]


def test_the_saved_file_still_runs():
    saved = dict(np.load(FOLDER / "expected.npz"))  # Computed with NumPy and SciPy.
    session = opferry.InferenceSession(FOLDER / "model.onnx", allow_torch=True)
    results = session.run(None, {"x": saved.pop("x")})
    for got, (name, expected) in zip(results, saved.items(), strict=True):
        rtol = {"wide": 1e-15, "airy": 1e-5}.get(name, 0)
        np.testing.assert_allclose(got, expected, rtol=rtol, strict=True)
    assert session.kernel_calls.total() == 4


@pytest.mark.filterwarnings("ignore:.*fall")
def test_the_exporter_still_writes_the_same_nodes():
    saved, new = onnx.load(FOLDER / "model.onnx"), export_every_kind().model_proto
    assert fallback_nodes(new) == fallback_nodes(saved)
    assert onnx.helper.make_opsetid("opferry.torch", 1) in new.opset_import
    assert {entry.key: entry.value for entry in new.metadata_props}["opferry.fallback"] == "1"
