"""From opset 21 on, the stock exporter writes single nodes that are right for only some calls."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from exporting import assert_matches, export, mostly_slow, plain_runner

attend = F.scaled_dot_product_attention
grouped = partial(attend, enable_gqa=True)
QUERY, KEY = (2, 2, 3, 8), (2, 2, 5, 8)
STEP = [(1, 4, 3, 8), (1, 2, 3, 8), (1, 2, 3, 8), (1, 2, 5, 8), (1, 2, 5, 8)]


def rms(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def rotate(x, angles):
    both = torch.cat([angles, angles], -1)
    turned = torch.cat([-x[..., 4:], x[..., :4]], -1)
    return x * both.cos().unsqueeze(1) + turned * both.sin().unsqueeze(1)


def with_past(query, key, value, old_key, old_value, is_causal=False):
    cache = torch.cat([old_key, key], -2), torch.cat([old_value, value], -2)
    repeated = (x.unsqueeze(2).expand(1, 2, 2, 8, 8).reshape(1, 4, 8, 8) for x in cache)
    return attend(query, *repeated, is_causal=is_causal), *cache


def exported(function, shapes, dtype=torch.float32, **options):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    return export(function, inputs, opset_version=23, **options), inputs


# A function, the shapes of its inputs, and its node.
FUSED = {
    "attention": (attend, [QUERY, KEY, KEY, (2, 1, 3, 5)], "Attention"),
    "groups": (grouped, [(2, 6, 3, 8), KEY, KEY], "Attention"),
    "rms_norm": (lambda x: F.rms_norm(x / 1e4, (8,)), [(3, 8)], "RMSNormalization"),
    "rms by hand": (rms, [(3, 8), (8,)], "RMSNormalization"),
    "rotary": (rotate, [KEY, (2, 5, 4)], "RotaryEmbedding"),
    "shared angles": (rotate, [KEY, (1, 5, 4)], "RotaryEmbedding"),
}
UNFUSED = {
    "a mask of keys": (attend, [QUERY, KEY, KEY, (2, 1, 1, 5)]),
    "a mask of queries": (attend, [QUERY, KEY, KEY, (3, 1)]),
    "shared keys": (attend, [QUERY, (1, 2, 5, 8), (1, 2, 5, 8)]),
    "shared queries": (attend, [(1, 2, 3, 8), KEY, KEY]),
    "one head of keys": (attend, [QUERY, (2, 1, 5, 8), (2, 1, 5, 8)]),
    "groups of one": (grouped, [QUERY, KEY, KEY]),
    "a scale of zero": (partial(attend, scale=0.0), [QUERY, KEY, KEY]),
    "causal with a past": (partial(with_past, is_causal=True), STEP),
    "weights of more axes": (rms, [(1, 8), (3, 4, 8)]),
}


@pytest.mark.parametrize("name", FUSED)
def test_ordinary_calls_keep_their_node(name):
    function, shapes, op_type = FUSED[name]
    program, inputs = exported(function, shapes)
    assert_matches(plain_runner(program)(*inputs), function(*inputs))
    written = {node.op_type for node in program.model.graph}
    assert op_type in written and not written & {"Softmax", "Sqrt", "Neg"}


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-13), (torch.bfloat16, 4e-2)])
@pytest.mark.parametrize("name", mostly_slow(FUSED, "groups", "rms_norm"))
@pytest.mark.filterwarnings("ignore:.*cannot pass")
def test_other_types_keep_their_digits(name, dtype, error):
    function, shapes, _ = FUSED[name]
    program, inputs = exported(function, shapes, dtype)
    assert_matches(plain_runner(program)(*inputs), function(*inputs), error, error)


@pytest.mark.parametrize("name", mostly_slow(UNFUSED, "a mask of keys", "shared keys"))
def test_calls_that_the_node_would_get_wrong(name):
    function, shapes = UNFUSED[name]
    program, inputs = exported(function, shapes)
    assert_matches(plain_runner(program)(*inputs), function(*inputs))


def test_group_norm_is_one_node_only_without_guards():
    def function(x):
        return F.group_norm(x + 100, 2)

    program, (x,) = exported(function, [(2, 4, 64)])
    assert_matches(plain_runner(program)(x), function(x.double()).float(), rtol=0, atol=1e-4)
    program, _ = exported(function, [(2, 4, 64)], exact=False)
    assert "GroupNormalization" in {node.op_type for node in program.model.graph}
