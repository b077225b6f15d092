import pytest
import torch
from exporting import assert_exports, export, plain_runner
from opinfo import assert_opinfo

DTYPES = [torch.float32, torch.float64, torch.int64]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["diagonal_scatter", "as_strided_scatter", "narrow"])
def test_opinfo(name, dtype):
    assert_opinfo(name, dtype)


def test_writes_to_diagonals_of_any_size():
    def model(x):
        y, z = x.clone(), x.mT.clone()
        y.diagonal(dim1=-2, dim2=-1).add_(1)
        z.diagonal(-1, 2, 1).zero_()
        return y.view(-1), z.mT.view(-1)

    assert_exports(model, lambda n, g: (torch.randn(2, n, n + 1, generator=g),))


def test_narrow_from_a_position_in_a_tensor_is_a_view():
    def model(x, start):
        y = x.clone()
        y.narrow(0, start, 2).zero_()
        return y, x.narrow(0, start, 2)

    x = torch.arange(1.0, 7)
    run = plain_runner(export(model, [x, torch.tensor(1)]))
    for start in torch.tensor([0, 4, -3]):
        torch.testing.assert_close(run(x, start), list(model(x, start)))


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


def test_a_view_of_attention_with_a_learnt_bias():
    """As in T5. With such a bias, PyTorch lays the result out otherwise than capture expects."""
    slope = torch.nn.Linear(1, 2)

    def function(x):
        heads = x.transpose(1, 2)
        bias = slope(x[:, :, :1, 0]).transpose(1, 2).unsqueeze(2)
        mixed = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, bias)
        return mixed.transpose(1, 2).contiguous().view(x.shape[0], -1, 8)

    assert_exports(function, lambda n, g: (torch.randn(2, n, 2, 4, generator=g),), sizes=(9,))
