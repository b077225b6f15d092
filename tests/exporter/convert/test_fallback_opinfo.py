"""Operators that the stock exporter cannot translate and we leave to PyTorch, on all samples."""

import opinfo
import pytest
import torch

import opferry

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

POLYNOMIALS = [
    *(f"{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"),
    *("hermite_polynomial_h", "hermite_polynomial_he"),
    *("laguerre_polynomial_l", "legendre_polynomial_p"),
]
BESSEL = """bessel_j0 bessel_j1 bessel_y0 bessel_y1 modified_bessel_k0 modified_bessel_k1
    scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0 airy_ai"""
OTHERS = """hash_tensor linalg.eig linalg.eigvals linalg.ldl_factor linalg.ldl_factor_ex
    linalg.ldl_solve nextafter nn.functional.linear_cross_entropy.chunked_none"""


@pytest.mark.parametrize(
    "name", [*OTHERS.split(), *(f"special.{name}" for name in (*POLYNOMIALS, *BESSEL.split()))]
)
def test_every_sample_gives_eagers_result(name):
    # Without the warning, the operator has gained a translation and no longer tests the fallback.
    with pytest.warns(UserWarning, match="fall back to PyTorch"):
        opinfo.assert_opinfo(name, torch.float32, fallback=True)


def test_a_type_that_onnx_lacks_is_named():
    for sample in opinfo.samples("chalf"):
        with pytest.raises(opferry.ExportError, match="ONNX has no type for torch.complex32"):
            opinfo.assert_samples_export([sample], fallback=True)
