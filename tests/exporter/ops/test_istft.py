import pytest
import torch
from exporting import assert_exports, assert_matches, export, plain_runner
from opinfo import assert_opinfo

import opferry

pytestmark = pytest.mark.filterwarnings("ignore:A window was not", "ignore:The length of signal")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_opinfo(dtype):
    assert_opinfo("istft", dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype, atol", [(torch.float32, 1e-5), (torch.float64, 1e-12)], ids=str)
def test_every_option_on_dynamic_frames_and_length(dtype, atol):
    def model(parts, window, like):
        full, length = torch.view_as_complex(parts), like.shape[0]
        half = torch.view_as_complex(parts[:, :8].contiguous())
        return (
            torch.istft(half, 14, 3, 11, window, length=length),
            torch.istft(half, 15, 11, 11, window, normalized=True),
            half.istft(14, 1, center=False, length=length),
            torch.istft(torch.view_as_complex(parts[0]), 15, win_length=11, window=window),
            torch.istft(full, 15, 4, onesided=False, center=False, return_complex=True),
        )

    def make_inputs(n, generator):
        parts = torch.randn(n % 4 + 1, 15, n + 1, 2, generator=generator, dtype=dtype)
        window = torch.rand(11, generator=generator, dtype=dtype) + 0.5
        return parts, window, torch.zeros(2 * n)

    assert_exports(model, make_inputs, sizes=(1, 2, 3, 40), rtol=0, atol=atol)


@pytest.mark.parametrize("n_fft", [400, 512])
def test_a_round_trip_gives_the_signal_back(n_fft):
    def model(x):
        window = torch.hann_window(n_fft)
        spectrum = torch.stft(x, n_fft, 160, window=window, return_complex=True)
        return torch.istft(spectrum, n_fft, 160, window=window, length=x.shape[-1])

    def make_inputs(n, generator):
        return (torch.randn(2, 600 + 37 * n, generator=generator),)

    assert_exports(model, make_inputs, rtol=0, atol=1e-5)


def test_opset_17():
    def model(parts):
        return torch.istft(torch.view_as_complex(parts), 14, 3)

    parts = torch.randn(2, 8, 9, 2, generator=torch.Generator().manual_seed(0))
    run = plain_runner(export(model, [parts], [[2]], opset_version=17))
    assert_matches(run(parts[:, :, 2:]), model(parts[:, :, 2:]))


def test_a_program_that_the_reader_captured():
    class Decoder(torch.nn.Module):
        def forward(self, real, imag):
            return torch.istft(torch.complex(real, imag), 32, 8, window=torch.hann_window(32))

    inputs = tuple(torch.randn(2, 17, 9, generator=torch.Generator().manual_seed(0)))
    program = opferry.export(torch.export.export(Decoder(), inputs), inputs)
    assert_matches(plain_runner(program)(*inputs), Decoder()(*inputs))
