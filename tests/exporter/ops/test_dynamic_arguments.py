import operator

import pytest
import torch
import torch.nn.functional as F
from exporting import Function, assert_exports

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


@pytest.mark.parametrize("example", [5, 6])
@pytest.mark.parametrize("name", CALLS)
def test_other_lengths(name, example):
    def make_inputs(n, generator):
        return (torch.randn(n, 3, generator=generator),)

    assert_exports(CALLS[name], make_inputs, sizes=(3, 4, 9, 70), example=example)


def test_the_check_accepts_two_halves_of_a_batch():
    def guided(x):
        plain, prompted = x.chunk(2)
        return plain + 3 * (prompted - plain)

    sizes = (({0: torch.export.Dim.DYNAMIC},),)
    assert opferry.diagnose(Function(guided), (torch.randn(4, 3),), dynamic_shapes=sizes).ok
