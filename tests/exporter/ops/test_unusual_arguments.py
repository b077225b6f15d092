import pytest
import torch
import torch.nn.functional as F
from exporting import assert_exports
from opinfo import assert_opinfo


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


def test_a_copy_broadcasts_its_source():
    def model(x, row):
        return (
            x.clone().copy_(row),
            x.long().copy_(row[0]),
            torch.logspace(row[0], 2, 1),
        )

    assert_exports(
        model, lambda n, g: (torch.randn(n, 3, generator=g), torch.randn(3, generator=g))
    )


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


def test_other_names_of_an_operator_promote_types():
    def model(x, whole):
        names = "divide true_divide multiply subtract greater less_equal not_equal"
        return [getattr(torch, name)(whole, other) for name in names.split() for other in (x, 1.5)]

    def make_inputs(n, generator):
        return torch.randn(n, generator=generator), torch.randint(3, (n,), generator=generator)

    assert_exports(model, make_inputs)


def test_attention_of_any_rank():
    def model(x):
        mask = x[0] @ x[0].T > 1  # Some rows may see nothing.
        return (
            F.scaled_dot_product_attention(x[0], x[1], x[0], scale=0.3),
            F.scaled_dot_product_attention(x, x, x, is_causal=True),
            F.scaled_dot_product_attention(x[:, None, None], x, x, mask),
        )

    assert_exports(model, lambda n, g: (torch.randn(2, n, 3, generator=g),))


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
