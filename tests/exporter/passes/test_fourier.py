import numpy as np
import onnx_ir as ir
import torch
from exporting import export, plain_runner


def test_transforms_of_any_size_keep_float32s_digits():
    def model(x):
        frames = torch.stft(
            x, 1000, 1000, window=torch.ones(1000), center=False, return_complex=True
        )
        return torch.fft.rfft(x), frames

    run = plain_runner(export(model, [torch.zeros(2000)], [[0]]))
    for size in (1000, 44_000):
        x = np.random.default_rng(0).normal(size=size).astype(np.float32)
        expected = np.fft.rfft(x.astype(float)), np.fft.rfft(x.astype(float).reshape(-1, 1000)).T
        for got, wanted in zip(run(torch.from_numpy(x)), expected, strict=True):
            error = np.abs(torch.view_as_complex(got).numpy() - wanted)
            assert error.max() < 2e-7 * np.abs(wanted).max()


def test_a_power_of_two_stays_in_float32():
    def model(x):
        return torch.fft.rfft(x), torch.stft(x, 16, window=torch.ones(16), return_complex=True)

    graph = export(model, [torch.zeros(3, 64)], [[0]]).model.graph
    transforms = [node for node in graph if node.op_type in ("DFT", "STFT")]
    assert [node.inputs[0].dtype for node in transforms] == [ir.DataType.FLOAT] * 2


def test_a_small_transform_needs_no_float64():
    def transforms(fft, x):
        z = fft.fft(x, None, 0)
        return z, fft.ifft(z, 9, 1), fft.rfft(x), fft.rfft(x, 450), fft.irfft(z), fft.irfft(z, 15)

    def model(x):
        frames = torch.stft(x, 400, 200, window=torch.ones(400), center=False, return_complex=True)
        return *transforms(torch.fft, x), frames

    x = np.random.default_rng(0).normal(size=(6, 400)).astype(np.float32)
    program = export(model, [torch.from_numpy(x)])
    assert all(v.dtype != ir.DataType.DOUBLE for node in program.model.graph for v in node.outputs)
    expected = *transforms(np.fft, x.astype(float)), np.fft.rfft(x.astype(float))[..., None]
    for got, wanted in zip(plain_runner(program)(torch.from_numpy(x)), expected, strict=True):
        got = torch.view_as_complex(got) if np.iscomplexobj(wanted) else got
        assert np.abs(got.numpy() - wanted).max() < 1e-6 * np.abs(wanted).max()
