"""``verify`` on two ONNX files. They are built by hand, and spoilt by ONNX Runtime's own tools."""

import random
import re
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

import opferry
from opferry.comparing.layers import place_of

X = np.random.default_rng(1).normal(size=(2, 8, 32)).astype("f4")


def model_of(nodes, weights, inputs=("x",), outputs=("y",), opset=18):
    ends = [[helper.make_tensor_value_info(n, 1, None) for n in x] for x in (inputs, outputs)]
    ends[0][0] = helper.make_tensor_value_info(inputs[0], 1, ["batch", 8, 32])
    tensors = [numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items()]
    graph = helper.make_graph(nodes, "net", *ends, tensors)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])


def weights_with(outlier=None, bias=0.0):
    """An outlier in fc2 meets a channel that holds only ``bias``."""
    generator, weights = np.random.default_rng(0), {}
    for k in range(4):
        weights[f"fc{k}.weight"] = generator.normal(0, 0.25, (32, 32)).astype("f4")
        weights[f"fc{k}.bias"] = generator.normal(0, 0.1, 32).astype("f4")
    if outlier:
        weights["fc1.weight"][:, 0], weights["fc1.bias"][0] = 0, bias
        weights["fc2.weight"][0, 0] = outlier
    return weights


def network(weights, opset=18):
    nodes, x = [], "x"
    for k in range(4):
        y = "y" if k == 3 else f"relu{k}"
        nodes += [
            helper.make_node("MatMul", [x, f"fc{k}.weight"], [f"product{k}"], f"MatMul{k}"),
            helper.make_node("Add", [f"product{k}", f"fc{k}.bias"], [f"sum{k}"], f"Add{k}"),
            helper.make_node("Relu", [f"sum{k}"], [y], f"Relu{k}"),
        ]
        x = y
    model = model_of(nodes, weights, opset=opset)
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    return model


def in_numpy(weights, x=X):
    for k in range(4):
        x = np.maximum(x @ weights[f"fc{k}.weight"].astype(float) + weights[f"fc{k}.bias"], 0)
    return x


def shifted(weights, name="fc2.bias", by=0.1):
    return weights | {name: weights[name] + np.float32(by)}


def worst_of(report):
    assert report.steps, report
    return max(report.steps, key=lambda step: step.own_error)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": X}])

    def get_next(self):
        return next(self.batches, None)


def static(form, **options):
    return lambda source, target, **more: quantization.quantize_static(
        source, target, Calibration(), form, reduce_range=True, **options, **more
    )


QDQ, QOPERATOR = quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator
QUANTISERS = {
    "dynamic": lambda *paths, **more: quantization.quantize_dynamic(
        *paths, reduce_range=True, **more
    ),
    "QDQ": static(QDQ),
    "QDQ of products": static(QDQ, op_types_to_quantize=["MatMul"]),
    "QOperator": static(QOPERATOR, activation_type=quantization.QuantType.QUInt8),
}


def anonymous(model):
    """Every value and node has another name, and the nodes stand in no order."""
    result = ir.from_proto(model)
    for place, node in enumerate(result.graph):
        node.name = f"n{place}"
        for index, value in enumerate(node.outputs):
            value.name = f"v{place}_{index}"
    result.graph.inputs[0].name = "input"
    proto = ir.to_proto(result)
    nodes = random.Random(0).sample(list(proto.graph.node), len(proto.graph.node))
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    return proto


@pytest.mark.parametrize("renames", [False, True])
@pytest.mark.parametrize("name", QUANTISERS)
def test_the_layer_that_int8_spoilt_is_named(name, renames, tmp_path):
    weights, source, target = weights_with(100), tmp_path / "a.onnx", tmp_path / "b.onnx"
    onnx.save(network(weights), source)
    QUANTISERS[name](source, target)
    report = opferry.verify(source, anonymous(onnx.load(target)) if renames else target, (X,))
    worst = worst_of(report)
    assert (worst.module, worst.node, worst.operator) == ("fc2", "MatMul2", "MatMul")
    assert "own errors: fc2 at MatMul2" in report.findings[0].message

    QUANTISERS[name](source, target, nodes_to_exclude=[worst.node])
    (mended,) = onnxruntime.InferenceSession(target).run(None, {"x": X})
    assert np.abs(mended - in_numpy(weights)).mean() < 0.1 * in_numpy(weights).mean()
    assert worst_of(opferry.verify(source, target, X)).own_error < 0.1


@pytest.mark.parametrize("keeps_ends", [True, False])
def test_the_first_node_that_overflows_float16_is_named(keeps_ends):
    """A processor without float16 kernels may give the right outputs all the same."""
    for outlier, nodes in [(None, []), (1e4, ["MatMul2"]), (6e4, ["MatMul2"])]:
        weights = weights_with(outlier, bias=10)
        half = convert_float_to_float16(network(weights), keep_io_types=keeps_ends)
        report = opferry.verify(network(weights), half, X, rtol=1e-2, atol=1e-2)
        assert [step.node for step in report.steps if step.own_error == np.inf] == nodes
        said = "The first node that overflows or gives NaN: fc2 at MatMul2."
        assert said in " ".join(str(report).split()) if nodes else report.ok


def test_a_mask_that_float16_cannot_hold_is_not_blamed():
    mask = np.where(np.arange(32) < 20, 0, np.finfo("f4").min).astype("f4")
    nodes = [
        helper.make_node("Mul", ["x", "gain"], ["scores"], "Mul"),
        helper.make_node("Add", ["scores", "mask"], ["masked"], "Add"),
        helper.make_node("Softmax", ["masked"], ["y"], "Softmax"),
    ]
    weights = {"mask": mask, "gain": np.float32(20.1)}
    half = convert_float_to_float16(model_of(nodes, weights), keep_io_types=True)
    report = opferry.verify(model_of(nodes, weights), half, X)
    assert len(report.steps) == 3 and worst_of(report).own_error < 1e-3


@pytest.mark.parametrize("opset", [7, 11, 21])
def test_the_figures_are_numpys(opset):
    weights = weights_with()
    report = opferry.verify(network(weights, opset), network(shifted(weights)), X[:1], X[1:])
    got, expected = in_numpy(shifted(weights)), in_numpy(weights)
    norms = np.linalg.norm(got, axis=-1) * np.linalg.norm(expected, axis=-1)
    said = re.search(r"error is (\S+), and the worst cosine (\S+)\. ", report.findings[0].message)
    assert float(said[1]) == pytest.approx(np.abs(got - expected).max(), rel=1e-2)
    assert float(said[2]) == pytest.approx(((got * expected).sum(-1) / norms).min(), abs=1e-5)

    steps = opferry.verify(network(weights, opset), network(shifted(weights)), X).steps
    assert [step.node for step in steps if step.own_error > 1e-6] == ["Add2"]
    assert steps[-1].error == pytest.approx(np.abs(got - expected).sum() / expected.sum(), 1e-4)


def test_a_fused_file_is_judged_where_its_values_meet_the_references(tmp_path):
    weights, options = weights_with(), onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(fused := tmp_path / "fused.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    wrong = network(shifted(weights, "fc1.bias"))
    for end in (wrong.graph.input[0], wrong.graph.output[0]):
        end.type.tensor_type.shape.dim[0].dim_value = 2
    onnxruntime.InferenceSession(wrong.SerializeToString(), options)
    assert "Gemm" in " ".join(node.op_type for node in onnx.load(fused).graph.node)
    steps = opferry.verify(network(weights), fused, X).steps
    assert [step.module for step in steps if step.own_error > 1e-5] == ["fc1"]


def test_a_gemm_stays_in_float_under_the_name_that_the_advice_gives(tmp_path):
    nodes = [
        helper.make_node("Flatten", ["x"], ["rows"], axis=2),
        helper.make_node("Gemm", ["rows", "fc2.weight", "fc2.bias"], ["y"], "Gemm"),
    ]
    source, target = tmp_path / "a.onnx", tmp_path / "b.onnx"
    onnx.save(model_of(nodes, weights_with()), source)
    QUANTISERS["dynamic"](source, target)
    report = opferry.verify(source, target, X)
    assert "add _MatMul to the name of a Gemm" in report.findings[0].advice
    QUANTISERS["dynamic"](source, target, nodes_to_exclude=[worst_of(report).node + "_MatMul"])
    assert opferry.verify(source, target, X).ok


def test_a_name_that_means_another_value_does_not_mislead():
    weights = weights_with()
    other, swap = network(shifted(weights, "fc3.bias")), {"sum0": "sum1", "sum1": "sum0"}
    for node in other.graph.node:
        for names in (node.input, node.output):
            names[:] = [swap.get(name, name) for name in names]
    steps = opferry.verify(network(weights), other, X).steps
    assert [step.node for step in steps if step.own_error > 1e-6] == ["Add3"]


def test_each_output_blames_only_what_leads_to_it():
    def heads(first, second):
        nodes = [
            helper.make_node("Mul", ["x", "a.gain"], ["a"], "first"),
            helper.make_node("Mul", ["x", "b.gain"], ["b"], "second"),
            helper.make_node("Neg", ["x"], ["c"]),
        ]
        gains = {"a.gain": np.float32(first), "b.gain": np.float32(second)}
        return model_of(nodes, gains, outputs="abc")

    report = opferry.verify(heads(1, 1), heads(2, 1.1), {"x": X})
    blamed = [finding.message.rpartition(": ")[2] for finding in report.findings]
    assert blamed == ["a at first (1).", "b at second (0.1)."]
    assert report.notes[0].startswith("Output 'c' agrees")


def test_subgraphs_sequences_and_functions():
    def model(gain):
        text = f"""
            <ir_version: 8, opset_import: ["": 18, "mine": 1]>
            net (float[2, 8, 32] x) => (float[2, 8, 32] y, seq(float[1, 8, 32]) rows)
            <float gain = {{{gain}}}, bool yes = {{1}}, int64 one = {{1}}> {{
                rows = SplitToSequence(x, one)
                joined = ConcatFromSequence<axis = 0>(rows)
                waves = mine.Wave(joined)
                [choice] picked = If(yes) <
                    then_branch = a () => (float[2, 8, 32] p) {{ p = Mul(waves, gain) }},
                    else_branch = b () => (float[2, 8, 32] q) {{ q = Neg(joined) }}>
                y = Tanh(picked)
            }}
            <domain: "mine", opset_import: ["": 18]>
            Wave (a) => (b) {{ b = Sin(a) }}"""
        return onnx.parser.parse_model(text)

    assert opferry.verify(model(1.0), model(1.0), X).ok
    report = opferry.verify(model(1.0), model(1.2), X)
    assert len(report.steps) == 4, report
    assert [step.node for step in report.steps if step.own_error > 1e-6] == ["choice"]


def test_external_data_and_no_pytorch(tmp_path):
    (folder := tmp_path / "mes modèles").mkdir()
    for name, weights in {"a": weights_with(), "b": shifted(weights_with())}.items():
        options = {"location": f"{name} é.data", "size_threshold": 0}
        onnx.save(network(weights), folder / f"{name}.onnx", save_as_external_data=True, **options)
    code = """if True:
        import sys; sys.modules["torch"] = sys.modules["onnxscript"] = None
        import numpy, opferry
        report = opferry.verify(*sys.argv[1:], numpy.ones((1, 8, 32), "f4"))
        print(isinstance(report, opferry.Report), max(report.steps, key=lambda s: s.own_error).node)
    """
    command = [sys.executable, "-c", code, folder / "a.onnx", folder / "b.onnx"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.split() == ["True", "Add2"], done.stderr


def test_a_session_or_an_ort_file_has_its_outputs_compared(tmp_path):
    weights, options = weights_with(), onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.ort"), 4
    session = onnxruntime.InferenceSession(network(weights).SerializeToString(), options)
    for other in (session, tmp_path / "m.ort"):
        assert opferry.verify(other, network(weights), X).ok
        report = opferry.verify(network(shifted(weights)), other, X)
        assert not report.ok and "layers could not be compared" in report.notes[0]


@pytest.mark.parametrize(
    ("ours", "theirs", "is_ok"),
    [
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.00001], True),
        ([np.nan, 1.0], [0.0, 1.0], False),
        ([0.0, 1.0], [np.nan, 1.0], False),
        ([np.inf, 1.0], [-np.inf, 1.0], False),
        ([np.inf, 1.0], [3e38, 1.0], False),
        ([1e-12, 2e-12, -1e30], [1.1e-12, 2e-12, -1e30], False),
        ([2**60], [2**60 + 1], False),
        ([1], [1.0], False),
        ([1.0], [[1.0]], False),
        (1.0, 2.0, False),
        ([], [], True),
        ([True], [False], False),
        (["a"], ["a"], True),
        (["a"], ["b"], False),
    ],
)
def test_which_outputs_agree(ours, theirs, is_ok):
    def constant(values):
        array = np.array(values)
        array = array.astype({"f": "f4", "U": object}.get(array.dtype.kind, array.dtype))
        model = model_of([helper.make_node("Identity", ["c"], ["y"])], {"c": array})
        model.graph.output[0].type.tensor_type.elem_type = model.graph.initializer[0].data_type
        return model

    report = opferry.verify(constant(ours), constant(theirs), X)
    assert report.ok == is_ok and "could not" not in str(report), report


def test_a_file_that_does_not_load_or_run_is_a_finding():
    good, unknown, narrow = (network(weights_with()) for _ in range(3))
    unknown.graph.node[2].op_type = "Nonesuch"
    narrow.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    stages = [opferry.verify(good, bad, X).findings[0].stage for bad in (unknown, narrow)]
    assert stages == ["load", "run"]


def test_bad_arguments_get_a_clear_error(tmp_path):
    model = network(weights_with())
    for arguments, kind, said in [
        ((model, model), ValueError, "no example inputs"),
        ((model, model, (X, X)), ValueError, "takes x, but was given 2"),
        ((model, model, {"z": X}), ValueError, "takes x"),
        ((model, model, X[0]), ValueError, "cannot run the reference"),
        ((b"text", model, X), ValueError, "not an ONNX model"),
        ((model, b"text", X), ValueError, "not an ONNX model"),
        ((model, tmp_path / "absent.onnx", X), FileNotFoundError, "absent.onnx"),
        ((model, 3, X), TypeError, "not int"),
        ((3, model, X), TypeError, "not int"),
    ]:
        with pytest.raises(kind, match=said):
            opferry.verify(*arguments)
    with pytest.raises(ValueError, match="rtol"):
        opferry.verify(model, model, X, rtol=-1)


@pytest.mark.parametrize(
    ("name", "metadata", "module"),
    [
        ("n", {"pkg.torch.onnx.name_scopes": "['', 'a', 'a.0.b', 'linear']"}, "a.0.b"),
        ("n", {"namespace": ": Net/a: Block/a.b: Linear/linear: aten.linear.default"}, "a.b"),
        ("/encoder/layer.2/output/dense/MatMul", {}, "encoder.layer.2.output.dense"),
        ("/layer1/layer1.0/down/down.1/Conv", {}, "layer1.0.down.1"),
        ("MatMul_3", {}, ""),
    ],
)
def test_the_module_of_a_node(name, metadata, module):
    assert place_of(ir.node("Relu", [], name=name, metadata_props=metadata)) == (module, name)
