"""What a saved file holds, and what it is called inside."""

import ast
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from exporting import assert_matches, export, mostly_slow, plain_runner
from torch import nn

import opferry
from opferry.graph.loading import all_nodes

X = torch.randn(2, 3, generator=torch.Generator().manual_seed(0))


class Private(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(3, 3), nn.Tanh())

    def forward(self, x):
        y = self.block(x) if x.sum() > 0 else x.cos()  # A remark for colleagues.
        return y.amax(0), y.var(0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param({name: value}, marks=pytest.mark.slow)
            for name, value in (
                *(("optimize", False), ("dynamo", False), ("opset_version", 17)),
                *(("native", True), ("fallback", True), ("verbose", True)),
            )
        ),
    ],
    ids=str,
)
def test_a_file_holds_module_names_and_neither_paths_nor_source(options, tmp_path):
    path = tmp_path / "model.onnx"
    program = opferry.export(Private().eval(), X, path, dynamic_shapes=({0: "n"},), **options)
    for content in (path.read_bytes(), program.model_proto.SerializeToString()):
        for text in (str(Path(__file__).parent), sys.prefix, ".py", "colleagues", "x.cos()"):
            assert text.encode() not in content
    modules = {}
    for node in all_nodes(onnx.load(path).graph.node):
        props = {entry.key: entry.value for entry in node.metadata_props}
        modules[node.op_type] = ast.literal_eval(props.get("pkg.torch.onnx.name_scopes", "[]"))
    assert "block.1" in modules["Tanh"] and "block.0" in modules["Gemm"]


SCRIPT = """
import torch, opferry
class Model(torch.nn.Sequential):
    def forward(self, x):
        for row in x:
            x = super().forward(x) + row if row.sum() > 0 else x.sort(stable=True)[0]
        return torch.where(x > 0, x, x.std(0)).atan2(x), x.mean(0)
torch.manual_seed(0)
model = Model(torch.nn.Linear(3, 3), torch.nn.GELU()).eval()
opferry.export(model, torch.ones(4, 3), "model.onnx", dynamic_shapes=({0: "n"},), check=False)
"""


@pytest.mark.slow
def test_the_same_model_gives_the_same_bytes_from_any_folder(tmp_path):
    contents = []
    for seed, folder in enumerate((tmp_path / "a", tmp_path / "another")):
        folder.mkdir()
        (folder / "script.py").write_text(SCRIPT)
        variables = os.environ | {"PYTHONHASHSEED": str(seed)}
        subprocess.run([sys.executable, "script.py"], cwd=folder, env=variables, check=True)
        contents.append((folder / "model.onnx").read_bytes())
    assert contents[0] == contents[1]


def test_a_finding_has_its_line_though_the_model_has_none():
    def function(x):
        return F.conv1d(x[None].double(), torch.ones(1, 2, 2, dtype=torch.float64))

    with pytest.raises(opferry.ExportError) as caught:
        export(function, [X], check=True)
    line = function.__code__.co_firstlineno + 1
    assert caught.value.report.findings[0].source == f"test_shipping.py:{line}"


@pytest.mark.parametrize("optimize", mostly_slow([True, False], True))
def test_the_readers_names_win(optimize):
    class Model(nn.Embedding):
        def forward(self, ids, scale):
            y = super().forward(ids).mean(1) * scale
            return y.exp(), y, y, ids

    model, inputs = Model(9, 4).eval(), (torch.tensor([[1, 2]]), torch.tensor(2.0))
    names = {
        "input_names": ["scale", "mul"],
        "output_names": ["embedding", "mean", "weight", "ids"],
    }
    program = opferry.export(model, inputs, optimize=optimize, **names)
    graph = program.model_proto.graph
    assert [[each.name for each in side] for side in (graph.input, graph.output)] == [
        *names.values()
    ]
    assert_matches(plain_runner(program)(*inputs), model(*inputs))


def test_one_name_for_two_values_is_refused():
    with pytest.raises(ValueError, match="'x' twice"):
        export(torch.sin, [X], input_names=["x"], output_names=["x"])


def test_an_exported_program_takes_names_for_its_axes():
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    captured = torch.export.export(nn.Linear(3, 3).eval(), (X,), dynamic_shapes=shapes)
    graph = opferry.export(captured, dynamic_shapes=({0: "batch"},)).model.graph
    assert str(graph.inputs[0].shape[0]) == str(graph.outputs[0].shape[0]) == "batch"


def test_an_old_script_passes_a_list_as_one_argument():
    class Images(nn.Module):
        def forward(self, images):
            return torch.stack([image.mean() for image in images])

    program = opferry.export(Images(), [X], dynamo=False)
    assert_matches(plain_runner(program)(X), X.mean()[None])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("option", mostly_slow(["inputs", "stored", "no weights"], "inputs"))
def test_an_old_script_names_the_weights_as_the_old_exporter_did(option):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()
    for tensor in (*model[1].parameters(), model[1].running_mean):
        nn.init.normal_(tensor)  # The old exporter merges equal weights.
    options = {"input_names": ["x", *"ABCDEFGHI"], "dynamo": False, "do_constant_folding": False}
    options |= {"keep_initializers_as_inputs": option == "inputs"}
    options |= {"export_params": option != "no weights"}
    graphs = []
    for exporter in (torch.onnx.export, opferry.export):
        exporter(model, (X,), stream := io.BytesIO(), **options)
        graphs.append(onnx.load_from_string(stream.getvalue()).graph)
    theirs, ours = ([each.name for each in graph.input] for graph in graphs)
    assert ours == theirs
    theirs, ours = ({t.name: t.raw_data for t in graph.initializer} for graph in graphs)
    assert ours == theirs


def test_a_stream_needs_no_name():
    with tempfile.TemporaryFile() as stream:
        export(torch.relu, [X], f=stream)
        stream.seek(0)
        onnx.checker.check_model(stream.read())


@pytest.mark.parametrize("opset", mostly_slow([21, 23, 25, 26], 26))
def test_a_recent_opset_comes_with_its_ir_version(opset):
    program = export(lambda x: F.gelu(x).mean(0), [X], [[0]], opset_version=opset)
    proto = program.model_proto
    assert program.model.opset_imports[""] == opset
    assert proto.ir_version >= onnx.helper.find_min_ir_version_for(proto.opset_import)
    assert_matches(plain_runner(program)(X), F.gelu(X).mean(0))


def test_an_opset_that_onnx_does_not_know_is_refused():
    with pytest.raises(opferry.ExportError, match="opset 99"):
        export(torch.relu, [X], opset_version=99)


def test_a_bfloat16_output_comes_with_a_warning_and_the_fix():
    with pytest.warns(UserWarning, match=r"session.run cannot pass y \(bfloat16\).*float32"):
        export(lambda x: x.bfloat16(), [X], output_names=["y"])


def test_a_transpose_is_not_cast_before_a_product():
    """ONNX Runtime would kill the process."""

    def function(x):
        return x.transpose(0, 1).float() @ X.T, x.half().permute(1, 0, 2).float() @ X.T

    x = torch.arange(24).reshape(2, 4, 3)
    assert_matches(plain_runner(export(function, [x], [[0]]))(x), function(x))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("optimize", [True, False])
def test_attention_in_half_types_runs_with_a_dynamic_batch(dtype, optimize):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    network = nn.Sequential(nn.Embedding(20, 8), layer).to(dtype).eval()
    example, ids = torch.randint(20, (3, 6)), torch.randint(20, (5, 6))
    program = export(lambda x: network(x).float(), [example], [[0]], check=True, optimize=optimize)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (got,) = session.run(None, {"inputs_0": ids.numpy()})
    np.testing.assert_allclose(got, network.float()(ids).detach(), atol=0.05)
