import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from exporting import assert_exports, assert_matches, export, mostly_slow, plain_runner

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]

ANY_TYPE = [
    lambda a, b: torch.where(a > b, a, b),
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: torch.maximum(a, b),
    lambda a, b: a.amin(0),
    lambda a, b: a.tril(),
    lambda a, b: F.pad(a, (1, 2)),
    lambda a, b: a[:1].expand(3, -1).repeat(2, 1),
    lambda a, b: F.pixel_shuffle(a.reshape(1, 4, 2, 2), 2),
    lambda a, b: a.nonzero(),
    lambda a, b: a.isnan(),
    lambda a, b: torch.eye(3, dtype=a.dtype) + b[:3, :3],
]
NUMBERS = [
    lambda a, b: a.relu(),
    lambda a, b: -a,
    lambda a, b: a @ b,
    lambda a, b: torch.addmm(a, a, b, beta=2, alpha=3),
    lambda a, b: F.linear(a, b),
    lambda a, b: a.clamp(1, 9),
    lambda a, b: a.argmax(1),
    lambda a, b: a.floor(),
    lambda a, b: a.cumsum(0, dtype=a.dtype),
    lambda a, b: torch.arange(4, dtype=a.dtype) + a,
]


def check(functions, dtype, a, b):
    """Casts inside the model, since NumPy has no bfloat16 to feed it with."""

    def every(a, b):
        results = [function(a.to(dtype), b.to(dtype)) for function in functions]
        return [result.to(a.dtype) for result in results]

    assert_matches(plain_runner(export(every, (a, b)))(a, b), every(a, b), rtol=0, atol=0)


@pytest.mark.parametrize(
    "dtype", mostly_slow([torch.bool, *INTEGERS], torch.bool, torch.int8), ids=str
)
def test_integers_give_the_same_bits_and_wrap_around(dtype):
    a, b = torch.randint(-120, 120, (2, 4, 4), generator=torch.Generator().manual_seed(0))
    a[0], b[:, 1] = 0, 0
    check(ANY_TYPE + ([] if dtype == torch.bool else NUMBERS), dtype, a, b)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_floats(dtype):
    a, b = torch.randint(-4, 5, (2, 4, 4), generator=torch.Generator().manual_seed(0)).float()
    check(ANY_TYPE + NUMBERS, dtype, a, b)


def test_int64_relu_keeps_every_digit():
    x = torch.tensor([2**62 + 1, -(2**62), 2**32, 2**31, -(2**31) - 1, -1, 0, 2**63 - 1])
    assert_matches(plain_runner(export(torch.relu, (x,)))(x), x.relu())


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_unsigned_values_with_the_top_bit_set(dtype):
    a = torch.tensor([[torch.iinfo(dtype).max, 1], [2, 3]], dtype=dtype)
    inputs = (torch.tensor([True, False]), a, torch.zeros(2, dtype=dtype))
    session = onnxruntime.InferenceSession(
        export(torch.where, inputs).model_proto.SerializeToString()
    )
    feeds = {i.name: x.numpy() for i, x in zip(session.get_inputs(), inputs, strict=True)}
    (got,) = session.run(None, feeds)
    assert got.tolist() == [[torch.iinfo(dtype).max, 0], [2, 0]]


def test_bfloat16_is_rounded_after_each_operator():
    def function(x):
        y = x.bfloat16()
        return (y * y + y).float()

    assert_exports(function, lambda n, g: (torch.randn(n, 8, generator=g),), rtol=0, atol=0)


def test_a_bfloat16_network():
    torch.manual_seed(0)
    layers = [torch.nn.Conv1d(2, 4, 3), torch.nn.GELU(), torch.nn.Linear(6, 8)]
    network = torch.nn.Sequential(*layers, torch.nn.LayerNorm(8), torch.nn.Softmax(-1))
    network.bfloat16().requires_grad_(False)
    assert_exports(
        lambda x: network(x.bfloat16()).float(),
        lambda n, g: (torch.randn(n, 2, 8, generator=g),),
        rtol=0.05,  # A few steps of bfloat16, which has 8 bits.
        atol=0.005,
    )


def test_inside_a_branch():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.relu(), lambda x: (-x).relu(), (x,))

    x = torch.tensor([5, -2, 1])
    run = plain_runner(export(function, (x,)))
    assert run(x)[0].tolist() == run(-x)[0].tolist() == [5, 0, 1]


def test_float64_is_never_narrowed():
    inputs = torch.ones(1, 1, 4, 4).double(), torch.ones(1, 1, 2, 2).double()
    proto = export(F.conv2d, inputs, fallback=True).model_proto
    casts = [node.attribute[0].i for node in proto.graph.node if node.op_type == "Cast"]
    assert onnx.TensorProto.FLOAT not in casts
    with pytest.raises(Exception, match="NOT_IMPLEMENTED"):
        onnxruntime.InferenceSession(proto.SerializeToString())
