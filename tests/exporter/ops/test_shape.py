import operator

import pytest
import torch
import torch.nn.functional as F
from exporting import Function, assert_exports
from opinfo import assert_opinfo

import opferry

CALLS = {
    "chunk": lambda x: (x.chunk(2), x.T.chunk(2, -1)[1] * 2, torch.cat(x.chunk(3)[::-1])),
    "split": lambda x: x.split(x.shape[0] // 2 + 1),
    "tensor_split": lambda x: (x.tensor_split(2), x.T.tensor_split(4, 1)),
    "roll": lambda x: (x.roll(x.shape[0] // 3), x.roll((1, -2 * x.shape[0] - 1), (1, 0))),
    "fftshift": lambda x: (torch.fft.fftshift(x), torch.fft.ifftshift(x, 0)),
    "remainder": lambda x: [
        (y % x.shape[0], y.fmod(x.shape[0]), y // x.shape[0]) for y in (x * 99, (x * 99).long())
    ],
    "powers": lambda x: (x.sin() ** x.shape[0], x.shape[0] ** x.abs().long(), x.shape[0] % x.exp()),
    "bits": lambda x: [
        function((x * 99).long(), x.shape[0] // 2)
        for function in (
            operator.and_,
            operator.or_,
            operator.xor,
            operator.lshift,
            operator.rshift,
        )
    ],
    "repeat_interleave": lambda x: [x.repeat_interleave(x.shape[0], dim) for dim in (0, -1, None)],
    "one_hot": lambda x: F.one_hot(x.argmax(0), x.shape[0]),
}


@pytest.mark.slow
@pytest.mark.parametrize("example", [5, 6])
@pytest.mark.parametrize("name", CALLS)
def test_other_lengths(name, example):
    def make_inputs(n, generator):
        return (torch.randn(n, 3, generator=generator),)

    assert_exports(CALLS[name], make_inputs, sizes=(3, 4, 9, 70), example=example)


def test_an_empty_axis_rolls_by_a_dynamic_shift():
    assert_exports(CALLS["roll"], lambda n, g: (torch.randn(n, 3, generator=g),), sizes=(0, 1))


def test_the_check_accepts_two_halves_of_a_batch():
    def guided(x):
        plain, prompted = x.chunk(2)
        return plain + 3 * (prompted - plain)

    sizes = (({0: torch.export.Dim.DYNAMIC},),)
    assert opferry.diagnose(Function(guided), (torch.randn(4, 3),), dynamic_shapes=sizes).ok


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("topk", "squeeze", "squeeze.multiple", "squeeze_copy", "all", "any", "nonzero", "take"),
        *("nn.functional.pad.replicate_negative", "arange", "einsum"),
        *(f"nn.functional.conv_transpose{axes}d" for axes in (1, 2, 3)),
    ],
)
def test_opinfo(name):
    assert_opinfo(name, rtol=1e-4, atol=1e-3)  # Hundreds of products of up to 81 cancel in a sum.


def test_scalars_and_settings_that_do_nothing():
    def model(x):
        scalar = x[0, 0, 0]
        return (
            (torch.topk(scalar, 1), scalar.any(0), scalar.all(-1, True), scalar.nonzero()),
            (scalar.amax(0, True), scalar.amin(-1), scalar.prod(0)),
            (x.squeeze(-1), x.squeeze((1, 2)), scalar.squeeze((0,))),
            (F.rrelu(x), F.dropout(x, 1.0)),
        )

    assert_exports(model, lambda n, g: (torch.randn(n, 1, 3, generator=g),))


def test_padding_that_crops():
    def model(x, weight):
        return (
            F.pad(x, (3, -2), "reflect"),
            F.pad(x, (-1, 2, 1, -1), "replicate"),
            F.conv_transpose1d(x, weight, weight[0, :, 0], 2, 1, output_padding=2, dilation=3),
        )

    def make_inputs(n, generator):
        x = torch.randn(2, 3, n + 3, generator=generator)
        return x, torch.randn(3, 2, 2, generator=generator)

    assert_exports(model, make_inputs)
