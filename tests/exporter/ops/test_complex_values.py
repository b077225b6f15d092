import pytest
import torch
from exporting import assert_exports
from opinfo import assert_opinfo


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
