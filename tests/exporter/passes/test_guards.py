"""Guards add no float64 or uint8, work in subgraphs and at opset 17, and go with exact=False."""

import math

import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from exporting import assert_matches, export, plain_runner

import opferry


def guarded(x):
    """Every kind of guard, on a tensor of (n, 4)."""
    counts = (x * 9).nan_to_num().long()
    sums = x.mean(0), x.abs().cumsum(0), x.std(0), x.norm(3, 0), counts.sum(0), x.logsumexp(0)
    return *sums, x.argmax(0), x.amin(1), F.instance_norm(x.T[None]), x * x.shape[0] ** -0.5


def samples():
    generator = torch.Generator().manual_seed(0)
    for length in (3, 1009, 8192):
        x = torch.randn(length, 4, generator=generator)
        yield x
        yield x.index_put((torch.tensor(2), torch.tensor(1)), torch.tensor(math.nan))


def nodes_of(program):
    return list(
        ir.from_proto(onnx.shape_inference.infer_shapes(program.model_proto)).graph.all_nodes()
    )


@pytest.mark.parametrize("opset", [17, 20])
def test_guards_hold_in_float32_and_int64_alone(opset):
    program = export(guarded, [torch.ones(5, 4)], [[0]], opset_version=opset)
    assert program.model.opset_imports[""] == opset
    types = {value.dtype.name for node in nodes_of(program) for value in node.outputs}
    assert [node.op_type for node in program.model.graph].count("If") == 1  # All that tract takes.
    assert types <= {"FLOAT", "INT64", "INT32", "BOOL"}
    run = plain_runner(program)
    for x in samples():
        assert_matches(run(x), guarded(x))


def test_exact_false_leaves_no_guard():
    program = export(guarded, [torch.ones(5, 4)], [[0]], exact=False)
    assert "If" not in {node.op_type for node in nodes_of(program)}
    x = next(samples())
    assert_matches(plain_runner(program)(x), guarded(x))


@pytest.mark.parametrize("exact", [True, False])
def test_guards_inside_a_branch(exact):
    def function(x):
        branches = (lambda y: (y.mean(0), y.amax(0))), (lambda y: (y.sum(0), y.amin(0)))
        return torch.cond(x[0, 0] > 0, *branches, (x,))

    program = export(function, [torch.ones(5, 4)], [[0]], exact=exact)
    assert (sum(node.op_type == "If" for node in nodes_of(program)) > 1) == exact
    x = torch.full((100_003 if exact else 9, 4), 100.1)
    x[2, 1] = math.nan if exact else 0
    for signed in (x, -x):
        expected = [each.float() for each in function(signed.double())]
        assert_matches(plain_runner(program)(signed), expected)


def test_infinities_of_both_signs_are_no_nan():
    x = torch.tensor([[1, math.inf, -math.inf], [3e38, 3e38, -math.inf], [2, 5, 0]])

    def function(x):
        return x.max(1), x.argmin(0), x.sort(stable=True), x.norm(math.inf, 1)

    assert_matches(plain_runner(export(function, [x]))(x), function(x))


def test_logsumexp_of_extreme_values():
    inf, nan, most = math.inf, math.nan, torch.finfo(torch.float32).max
    rows = [[-inf, -inf], [-inf, -500], [inf, 1], [inf, -inf], [nan, inf], [1, nan], [most, most]]
    x = torch.tensor([*rows, [-most, -most], [most, -most], [-1e4, -1e4], [inf, inf]])

    def function(x):
        return x.logsumexp(1), x.flip(1).logsumexp(-1, keepdim=True), x.logcumsumexp(1)

    assert_matches(plain_runner(export(function, [x], [[0, 1]]))(x), function(x))


def test_sizes_are_scaled_and_rounded_without_float64():
    def function(x):
        n = x.shape[0]
        sizes = math.ceil(n / 3), math.floor(n * 1.5), math.trunc(n / 2.5)
        return *(x.new_ones(size) for size in sizes), x / math.sqrt(n)

    program = export(function, [torch.ones(50)], [[0]])
    assert all(v.dtype != ir.DataType.DOUBLE for node in nodes_of(program) for v in node.outputs)
    run = plain_runner(program)
    for size in range(6, 60):
        assert_matches(run(torch.ones(size)), function(torch.ones(size)), rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [None, [[0]]], ids=["static", "dynamic"])
def test_native_kernels_see_through_blocks(dynamic):
    def function(x):
        by_hand = (x.cos() - x.cos().mean(0)).square().mean(0)
        return x.std(0), x.abs().var(), by_hand, (x + 1).mean(0)

    x = 1e2 + torch.randn(100_003, 4, generator=torch.Generator().manual_seed(0))
    model = opferry.use_native_kernels(export(function, [x], dynamic))
    assert [node.op_type for node in model.graph.node].count("Variance") == 3
    results = opferry.InferenceSession(model).run(None, {model.graph.input[0].name: x.numpy()})
    expected = [each.float() for each in function(x.double())]
    assert_matches(map(torch.as_tensor, results), expected, rtol=1e-6, atol=0)


def test_index_add_has_room_for_opencv_and_native_kernels_drop_it():
    def function(x, index):
        return x[:3].index_add(0, index, x)

    x, index = torch.arange(20.0).reshape(10, 2), torch.arange(10) % 3
    program = export(function, [x, index], [[0], [0]])
    run = plain_runner(program)
    assert_matches(run(x, index), function(x, index))
    with pytest.raises(Exception, match="out of data bounds"):
        run(x, index + 1)
    model = opferry.use_native_kernels(program)
    kinds = [node.op_type for node in model.graph.node]
    assert "Scatter" in kinds and "Range" not in kinds
    feeds = {each.name: v.numpy() for each, v in zip(model.graph.input, (x, index), strict=True)}
    (got,) = opferry.InferenceSession(model).run(None, feeds)
    assert_matches([torch.from_numpy(got)], function(x, index))
