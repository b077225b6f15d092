"""A saved file keeps its meaning. Never write it again: a new format gets a new folder.

It uses every operator, attribute and optional input of version 1. Its outputs come from NumPy and
the plain loops of native_cases.
"""

from pathlib import Path

import numpy as np
import onnx
import pytest
from native_cases import SIMD_PATHS, session

FOLDER = Path(__file__).parents[1] / "saved_models" / "native_v1"
MODEL = onnx.load(FOLDER / "model.onnx")


def assert_gives_saved_outputs(runner):
    with np.load(FOLDER / "inputs.npz") as inputs, np.load(FOLDER / "outputs.npz") as outputs:
        names = [value.name for value in MODEL.graph.output]
        for name, result in zip(names, runner.run(None, dict(inputs)), strict=True):
            assert (result.shape, result.dtype) == (outputs[name].shape, outputs[name].dtype)
            np.testing.assert_allclose(result, outputs[name], rtol=2e-7, err_msg=name)


@pytest.mark.parametrize("simd", SIMD_PATHS)
def test_library_runs_it(simd):
    assert_gives_saved_outputs(session(MODEL, simd))


def test_evaluator_runs_it_and_has_no_other_operator():
    opferry = pytest.importorskip("opferry", reason="an old ONNX Runtime gets only the library")
    from opferry.evaluator.native_kernels import KERNELS

    assert_gives_saved_outputs(opferry.Evaluator(FOLDER / "model.onnx"))
    assert {(node.domain, node.op_type) for node in MODEL.graph.node} == set(KERNELS)
