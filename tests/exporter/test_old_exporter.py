"""A script for the TorchScript exporter gives a file that is used as that exporter's is."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.onnx import OperatorExportTypes, TrainingMode

import opferry

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = torch.randn(4, 30, generator=torch.Generator().manual_seed(0))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(30, 30), nn.BatchNorm1d(30), nn.Dropout())

    def forward(self, x, temperature, normalise, unused, mask=None, bias=None):
        y = self.layers(x) / temperature + bias
        return y.softmax(1) if normalise else y, y[y > 0]


def interface(session):
    ends = (*session.get_inputs(), *session.get_outputs())
    return [(end.name, end.type, end.shape) for end in ends]


def test_only_the_import_changes(tmp_path):
    model = Classifier()
    model.layers[0].eval()

    def script(export, path):
        export(
            model,
            (X, 2.0, True, X + 1, {"bias": X[0]}),
            path,
            export_params=True,
            do_constant_folding=True,
            opset_version=17,
            input_names=["x", "temperature", "normalise", "unused", "bias"],
            output_names=["y", "kept"],
            dynamic_axes={"kept": {0: "count"}, "y": {0: "batch"}, "x": {0: "batch"}},
            dynamo=False,
        )
        return onnxruntime.InferenceSession(path)

    ours = script(opferry.export, tmp_path / "ours.onnx")
    assert [file.name for file in tmp_path.iterdir()] == ["ours.onnx"]
    assert [layer.training for layer in (model, *model.layers)] == [True, False, True, True]
    with warnings.catch_warnings(action="ignore"):
        theirs = script(torch.onnx.export, tmp_path / "theirs.onnx")
    assert interface(ours) == interface(theirs)
    feeds = {"x": X[:3].numpy(), "temperature": np.array(0.5), "bias": X[1].numpy()}
    torch.testing.assert_close(ours.run(None, feeds), theirs.run(None, feeds))


def test_options_by_position(tmp_path):
    path = tmp_path / "model.onnx"
    options = True, False, TrainingMode.EVAL, ["x"], ["y"], OperatorExportTypes.ONNX, 14
    opferry.export(nn.Dropout(), X, path, *options, dynamic_axes={"x": [0]})
    assert onnx.load(path).opset_import[0].version == 14
    (y,) = onnxruntime.InferenceSession(path).run(["y"], {"x": X[:1].numpy()})
    np.testing.assert_array_equal(y, X[:1])
    with pytest.raises(TypeError, match="export_params is given twice"):
        opferry.export(nn.ReLU(), X, path, True, export_params=True)


def test_training_mode_on_request():
    model = nn.Dropout().eval()
    program = opferry.export(model, X, dynamo=False, training=TrainingMode.TRAINING)
    assert 0.25 < (program(X)[0] == 0).float().mean() < 0.75 and not model.training
