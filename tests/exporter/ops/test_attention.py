import pytest
import torch
import torch.nn.functional as F
from exporting import assert_matches, export, plain_runner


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
