import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exporting import assert_matches, export, mostly_slow, plain_runner
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
from onnxscript.rewriter.ort_fusions import optimize_for_ort

import opferry


def two_layers(x, keep):
    length = keep.shape[1]
    allowed = keep[:, None, None] & torch.ones(length, length, dtype=torch.bool).tril()
    bias = torch.zeros_like(allowed, dtype=x.dtype).masked_fill(~allowed, -torch.inf)
    first = F.scaled_dot_product_attention(x, x.cos(), x.sin(), bias)
    second = F.scaled_dot_product_attention(first, first[:, :1], x[:, :1], allowed, enable_gqa=True)
    return first, second, F.scaled_dot_product_attention(x[:, 0], x[:, 1], x[:, 1], allowed[:, 0])


@pytest.mark.parametrize(
    ("dtype", "opset"), [(torch.float32, 20), (torch.float16, 20), (torch.float32, 23)]
)
def test_a_query_that_sees_no_key_gives_zeros(dtype, opset):
    x = torch.randn(3, 2, 7, 4, generator=torch.Generator().manual_seed(0)).to(dtype)
    example = x[:2, :, :5].clone(), torch.ones(2, 5, dtype=torch.bool)
    program = export(two_layers, example, [[0, 2], [0, 1]], opset_version=opset)
    keep = torch.arange(7) >= torch.tensor([[0], [3], [7]])
    tolerance = 1e-5 if dtype == torch.float32 else 5e-3
    assert_matches(plain_runner(program)(x, keep), two_layers(x, keep), tolerance, tolerance)
    assert ("Attention" in {node.op_type for node in program.model.graph}) == (opset == 23)


def test_the_width_of_a_head_may_be_dynamic():
    def function(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    x = torch.randn(2, 5, 7, generator=torch.Generator().manual_seed(0))
    run = plain_runner(export(function, [x[..., :4].clone()], [[2]]))
    assert_matches(run(x), function(x))


@pytest.mark.parametrize(
    "shape", mostly_slow([(5, 5), (2, 1, 1, 5), (3, 5, 5), (2, 3, 5, 5)], (3, 5, 5)), ids=str
)
def test_a_mask_of_any_shape_may_hide_a_row_and_a_nan_stays(shape):
    def function(x, bias):
        attend = F.scaled_dot_product_attention
        joined = attend(x, x.cos(), x.sin(), bias).transpose(1, 2).flatten(2)
        return joined, attend(x, x, x[..., :2], bias > 0)

    generator = torch.Generator().manual_seed(0)
    x, bias = torch.randn(2, 3, 5, 4, generator=generator), torch.randn(shape, generator=generator)
    run = plain_runner(export(function, [x, bias], [[1, 3] if len(shape) == 2 else [], []]))
    bias[(0,) * (len(shape) - 1)] = -torch.inf
    assert_matches(run(x, bias), function(x, bias))
    x[1, 1, 2, 0] = torch.nan
    assert run(x, bias)[0][1].isnan().any()


class Encoder(torch.nn.Linear):
    def forward(self, x, keep):
        heads = [y.unflatten(2, (2, 4)).transpose(1, 2) for y in (x, x.cos(), super().forward(x))]
        mask = keep[:, None, None] & keep[:, None, :, None]
        return F.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2).logsumexp(1)


def test_attention_fuses_and_has_shapes_and_hidden_rows_stay_zero():
    model, keep = Encoder(8, 8).eval(), torch.arange(5) < torch.tensor([[5], [2], [0]])
    inputs = torch.randn(3, 5, 8, generator=torch.Generator().manual_seed(0)), keep
    sizes = {0: "batch", 1: "length"}
    program = opferry.export(model, inputs, dynamic_shapes=(sizes, sizes), check=False)
    SymbolicShapeInference.infer_shapes(program.model_proto)
    weights = program.model.graph.initializers.values()
    assert all(np.isfinite(x.const_value.numpy()).all() for x in weights)  # For quantize_static.
    assert optimize_for_ort(program.model)[1]["sdpa_via_mha"] == 0
    assert "MultiHeadAttention" in {node.op_type for node in program.model.graph}
    assert_matches(program(*inputs), model(*inputs))
