"""A saved file keeps its meaning. Never write one again: new operators get a new folder.

Together they use every operator, attribute and optional input of version 1. Their outputs come
from NumPy and from plain loops, not from the library.
"""

from pathlib import Path

import numpy as np
import onnx
import pytest
from native_cases import SIMD_PATHS, session

FOLDERS = sorted((Path(__file__).parents[1] / "saved_models").glob("native_*"))
MODELS = {folder: onnx.load(folder / "model.onnx") for folder in FOLDERS}


def assert_gives_saved_outputs(runner, folder):
    with np.load(folder / "inputs.npz") as inputs, np.load(folder / "outputs.npz") as outputs:
        names = [value.name for value in MODELS[folder].graph.output]
        for name, result in zip(names, runner.run(None, dict(inputs)), strict=True):
            assert (result.shape, result.dtype) == (outputs[name].shape, outputs[name].dtype)
            np.testing.assert_allclose(result, outputs[name], rtol=2e-7, err_msg=name)


@pytest.mark.parametrize("simd", SIMD_PATHS)
def test_library_runs_them(simd):
    for folder, model in MODELS.items():
        assert_gives_saved_outputs(session(model, simd), folder)


def test_evaluator_runs_them_and_has_no_other_operator():
    opferry = pytest.importorskip("opferry", reason="an old ONNX Runtime gets only the library")
    from opferry.evaluator.native_kernels import KERNELS

    for folder in FOLDERS:
        assert_gives_saved_outputs(opferry.Evaluator(folder / "model.onnx"), folder)
    nodes = [node for model in MODELS.values() for node in model.graph.node]
    assert {(node.domain, node.op_type) for node in nodes} == set(KERNELS)
