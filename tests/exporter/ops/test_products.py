import torch
from exporting import assert_exports


def test_einsum_broadcasts_its_ellipses():
    def model(matrices, vector):
        return (
            torch.einsum("...ij,...j->...i", matrices, vector),
            torch.einsum("j..., ...ij", vector, matrices),
            torch.einsum("...ij, ...j -> i", matrices, matrices[0, :, 0]),
        )

    assert_exports(
        model, lambda n, g: (torch.randn(n, 2, 4, 3, generator=g), torch.randn(3, generator=g))
    )
