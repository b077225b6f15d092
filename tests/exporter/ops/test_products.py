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


def test_grouped_products_with_idle_groups():
    weights = torch.randn(4, 8, 4, generator=torch.Generator().manual_seed(0))

    def make_inputs(n, generator):
        groups = torch.randint(4, (n,), generator=generator)
        return torch.randn(n, 8, generator=generator), groups.bincount(minlength=4).cumsum(0).int()

    assert_exports(
        lambda x, ends: torch.nn.functional.grouped_mm(x, weights, offs=ends), make_inputs
    )
