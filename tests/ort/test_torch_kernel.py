"""A model file is data: what a fallback node may and may not make PyTorch do."""

import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import opferry

X = np.array([3, 1, 2], np.float32)


def model_of(op_type, arguments, inputs=1, overload="default", outputs=(0,), **attributes):
    """A fallback node written from the specification, with no help from the exporter."""
    node = helper.make_node(
        op_type,
        ["x"] * inputs,
        ["y"],
        "call",
        domain="opferry.torch",
        opferry_overload=overload,
        opferry_outputs=outputs,
        **attributes,
    )
    kind = onnx.AttributeProto.STRINGS
    node.attribute.append(helper.make_attribute("opferry_arguments", arguments, attr_type=kind))
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    imports = [helper.make_opsetid("", 20), helper.make_opsetid("opferry.torch", 1)]
    graph = helper.make_graph([node], "g", [x], [y])
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def run(model):
    return opferry.InferenceSession(model, allow_torch=True).run(None, {"x": X})[0]


def test_runs_only_when_allowed_or_served():
    model = model_of("aten.sort", ["self:tensor", "descending:attribute"], descending=1)
    assert run(model).tolist() == [3, 2, 1]
    with pytest.raises(RuntimeError, match=r"'call' \(opferry.torch::aten.sort\).*allow_torch"):
        opferry.InferenceSession(model)
    kernels = {("opferry.torch", "aten.sort"): lambda node, x: -np.sort(-x)}
    for runner in (opferry.InferenceSession, opferry.Evaluator):
        assert runner(model, kernels=kernels).run(None, {"x": X})[0].tolist() == [3, 2, 1]


@pytest.mark.parametrize(
    ("op_type", "overload"),
    [
        ("aten.from_file", "default"),
        ("aten.from_file", "out"),
        ("aten.save", "default"),
        ("aten._print", "default"),
        ("aten.manual_seed", "default"),
        ("aten.set_grad_enabled", "default"),
        ("aten._cufft_set_plan_cache_max_size", "default"),
        ("aten._cufft_get_plan_cache_size", "default"),
        ("aten.set_", "source_Tensor"),
        ("aten.resize_", "default"),
        ("aten._backward", "default"),
        ("aten.record_stream", "default"),
        ("debugprims.load_tensor", "default"),
        ("c10d.allreduce_", "default"),
        ("_c10d_functional.all_reduce", "default"),
        ("_c10d_functional.wait_tensor", "default"),
        ("profiler._record_function_enter", "default"),
        ("inductor.resize_storage_bytes_", "default"),
        ("rngprims.philox_rand", "default"),
        ("export.access_subclass_inner_tensor", "default"),
        ("higher_order.cond", "default"),
        ("load_library.__call__", "default"),
        ("aten.sin", "__class__"),
        ("aten.__dict__", "default"),
        ("colorsys.rgb_to_hsv", "default"),
        ("aten", "default"),
        ("aten.sin.default", "default"),
    ],
)
def test_refused_at_load(op_type, overload):
    sys.modules.pop("colorsys", None)
    reason = "(it |.* is not a tensor operator)"
    with pytest.raises(RuntimeError, match=rf"refused for node 'call' \(.*\): {reason}"):
        opferry.InferenceSession(model_of(op_type, [], 0, overload), allow_torch=True)
    assert "colorsys" not in sys.modules


def test_a_random_operator_without_its_tag_leaves_the_global_generator_alone():
    constants = {"shape": [3], "low": 0.0, "high": 1.0, "dtype": "float32", "device": "cpu"}
    constants["stride"] = [1]
    model = model_of("prims.uniform", [f"{name}:attribute" for name in constants], 0, **constants)
    state = torch.get_rng_state()
    assert run(model).tolist() != run(model).tolist()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_later_version_of_the_format_is_refused():
    model = model_of("aten.sin", ["self:tensor"])
    model.opset_import[1].version = 2
    with pytest.raises(ValueError, match="have version 2"):
        run(model)


def test_a_readers_operator_may_take_text_only_beside_a_tensor():
    @torch.library.custom_op("policy_test::read", mutates_args=())
    def read(path: str) -> torch.Tensor:
        raise AssertionError("it must not run")

    @torch.library.custom_op("policy_test::scale", mutates_args=())
    def scale(x: torch.Tensor, how: str) -> torch.Tensor:
        return x * len(how)

    with pytest.raises(RuntimeError, match="may come from a file"):
        run(model_of("policy_test.read", ["path:attribute"], 0, path="a.bin"))
    model = model_of("policy_test.scale", ["x:tensor", "how:attribute"], how="1+1")
    assert run(model).tolist() == [9, 3, 6]


@pytest.mark.parametrize(
    ("arguments", "attributes", "message"),
    [
        (["self:tensor", "self:tensor"], {}, "names 2 inputs"),
        (["self:pickle"], {}, "no known kind"),
        (["self:tensor", "dtype:attribute"], {}, "lacks its attribute"),
        (["other:tensor"], {}, "no place for 'other'"),
        (["self:tensor", "dtype:attribute"], {"dtype": "load"}, "'load' is not a ScalarType"),
        (["self:tensor", "device:attribute"], {"device": "cuda"}, "'cuda' is not a Device"),
        (["self:tensor"], {"outputs": [0, 1]}, "has 1 outputs"),
        (["self:tensor"], {"outputs": [5]}, "'call'.*IndexError"),
        (["self:tensor"], {"overload": 3}, "lacks the STRING attribute"),
        (["self:complex"], {}, "'call'.*last axis of 2"),
    ],
)
def test_a_malformed_node_is_named(arguments, attributes, message):
    with pytest.raises(RuntimeError, match=message):
        run(model_of("aten._to_copy", arguments, **attributes))


@pytest.mark.parametrize("op_type", ["aten.rand_like", "aten._standard_gamma"])
def test_a_random_operator_leaves_the_global_generator_alone(op_type):
    state, model = torch.get_rng_state(), model_of(op_type, ["self:tensor"])
    assert run(model).tolist() != run(model).tolist()
    assert torch.equal(torch.get_rng_state(), state)
