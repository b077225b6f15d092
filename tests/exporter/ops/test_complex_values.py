import numpy as np
import pytest
import torch
from exporting import Function, assert_exports, assert_matches, export, plain_runner
from opinfo import assert_opinfo

import opferry


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fft.fftn", "fft.ifft2", "fft.ihfftn"])
def test_opinfo(name):
    assert_opinfo(name, rtol=1e-4, atol=1e-4)  # Sums of hundreds of values up to 9.


def test_what_models_do_to_a_spectrum():
    def model(real, imag, mask):
        z = torch.complex(real, imag)
        return (
            (z * mask, mask[0].double() * z, z / (z.abs() + 1), z * 2, z.conj() * mask),
            (mask * torch.exp(1j * z.angle()), z.exp(), z.conj_physical()),
            (z[:, None], z[..., -1], z.unsqueeze(-1).expand(-1, -1, 2)),
            torch.nn.functional.pad(z, (1, 2, 0, 1), value=3),
        )

    assert_exports(model, lambda n, g: tuple(torch.randn(3, n, 3, generator=g)))


def noise(*shape, generator=None):
    return torch.randn(*shape, dtype=torch.complex64, generator=generator)


def as_numpy(pairs):
    return torch.view_as_complex(pairs).numpy()


@pytest.mark.slow
def test_a_fourier_neural_operator_with_complex_weights():
    class Spectral(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.low = torch.nn.Parameter(noise(2, 2, 3, 3))
            self.register_buffer("high", noise(2, 2, 3, 3).conj())  # Only flagged as conjugated.

        def forward(self, x):
            spectrum, mix = torch.fft.rfft2(x), "bihw,iohw->bohw"
            kept = torch.zeros(spectrum.shape, dtype=torch.complex64)
            kept[:, :, :3, :3] = torch.einsum(mix, spectrum[:, :, :3, :3], self.low)
            kept[:, :, -3:, :3] = torch.einsum(mix, spectrum[:, :, -3:, :3], self.high)
            return torch.fft.irfft2(kept, s=x.shape[-2:])

    model, shapes = Spectral(), ({0: "batch", 2: "height", 3: "width"},)
    run = plain_runner(opferry.export(model, (torch.randn(2, 2, 8, 10),), dynamic_shapes=shapes))
    x = torch.randn(3, 2, 12, 15)
    assert_matches(run(x), model(x), rtol=1e-4, atol=1e-5)


def test_a_beamformer_with_complex_inputs_and_outputs():
    def mvdr(spectrum, steering):
        covariance = spectrum @ spectrum.mH / spectrum.shape[-1] + 0.1 * torch.eye(3)
        towards = torch.linalg.solve(covariance, steering)
        weights = towards / (steering.conj() * towards).sum(-1, keepdim=True)
        return torch.einsum("fc,fct->ft", weights.conj(), spectrum)

    def inputs(n, generator):
        return noise(4, 3, n, generator=generator), noise(4, 3, generator=generator)

    assert_exports(mvdr, inputs, sizes=(9,), rtol=1e-3, atol=1e-4)


def test_writes_through_the_parts_and_through_views():
    def model(x):
        z = torch.complex(x, x.cos())
        z.imag.mul_(2)
        z[:, 0] = 1 - 2j
        z[:, 1].add_(1j)
        z[x > 1] = 0
        return z, z.conj().imag, torch.view_as_real(z).sum(-1)

    assert_exports(model, lambda n, g: (torch.randn(n, 3, generator=g),), sizes=(9,))


def test_extreme_sizes_and_both_sides_of_a_branch_cut():
    z = np.array([3e30 + 4e30j, 3e-30 - 4e-30j, complex(-4, 0.0), complex(-4, -0.0)], np.complex64)
    run = plain_runner(export(lambda z: (z.abs(), z / (2 * z), z.sqrt(), z.log()), [noise(4)]))
    size, *others = run(torch.from_numpy(z))
    np.testing.assert_allclose(size, np.abs(z), rtol=1e-6)
    for got, expected in zip(others, (0.5, np.sqrt(z), np.log(z)), strict=True):
        np.testing.assert_allclose(as_numpy(got), expected, rtol=1e-6)


def test_eigenvectors_of_a_repeated_eigenvalue_and_determinants():
    q = torch.linalg.qr(noise(2, 4, 4, generator=torch.Generator().manual_seed(0)))[0]
    a = q * torch.tensor([1.0, 1.0, 1.0, 3.0]) @ q.mH
    a[1] = torch.eye(4)
    program = export(lambda a, q: (*torch.linalg.eigh(a), torch.linalg.det(q)), [a, q])
    values, vectors, determinants = plain_runner(program)(a, q)
    vectors = torch.view_as_complex(vectors)
    torch.testing.assert_close(vectors * values[:, None] @ vectors.mH, a)
    torch.testing.assert_close(vectors.mH @ vectors, torch.eye(4, dtype=a.dtype).expand_as(a))
    np.testing.assert_allclose(as_numpy(determinants), np.linalg.det(q.numpy()), atol=1e-5)


def test_a_wrong_operator_among_complex_ones_is_located():
    table = {torch.ops.aten.erf.default: lambda x: x + x}
    model = Function(lambda z: (z * z).real.erf() * z)
    report = opferry.diagnose(model, (noise(3),), custom_translation_table=table)
    assert "erf" in report.findings[0].operator


def test_operators_that_pytorchs_decompositions_serve():
    def model(z):
        signal, window = z.flatten(), z[0, :1].expand(5)
        return (
            (torch.nn.functional.silu(20 * z), (z * z.real.relu()).sinc()),
            (2j - z.real, torch.rsub(z, z * z, alpha=2), z.take(z.real.argmax(1) - 2)),
            ((100 * z).logsumexp(0).real, z.logsumexp([0, 1], keepdim=True)),
            torch.stft(signal, 8, win_length=5, window=window, normalized=True),
        )

    assert_exports(model, lambda n, g: (noise(n, 3, generator=g),), (31,), rtol=1e-4, atol=1e-4)
