import pytest
import torch
from exporting import assert_exports

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def edges_and_features(n, generator):
    """Some edges repeat, and their weights add up."""
    edges = torch.randint(n // 2 + 1, (2, 3 * n), generator=generator)
    weights = torch.randn(3 * n, generator=generator)
    return edges, weights, torch.randn(n + 1, 3, generator=generator)


def matrix(edges, weights, x):
    return torch.sparse_coo_tensor(edges, weights, (x.shape[0],) * 2, check_invariants=False)


def test_products_with_a_matrix_built_in_forward():
    def model(edges, weights, x):
        a = matrix(edges, weights, x)
        return (
            torch.sparse.mm(a, x),
            a.coalesce() @ x,
            torch.spmm(a.t(), x),
            x.T @ a,
            torch.mv(a, x[:, 0]),
            torch.sparse.addmm(x, a, x, beta=2, alpha=3),
        )

    assert_exports(model, edges_and_features, sizes=(0, 1, 2, 70), rtol=1e-5, atol=1e-5)


def test_a_product_never_builds_the_dense_matrix():
    """It would take 360 GB."""
    assert_exports(lambda *inputs: matrix(*inputs) @ inputs[2], edges_and_features, [300_000])


def test_other_operators_see_the_dense_matrix():
    def model(edges, weights, x):
        changed = matrix(edges, weights, x).mul_(2)
        unsized = torch.sparse_coo_tensor(edges, weights, check_invariants=False)
        return changed @ x, -changed @ x, unsized.to_dense(), x.relu().to_sparse() @ x.T

    assert_exports(model, edges_and_features, rtol=1e-5, atol=1e-4)


class Propagate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        dense = torch.randn(6, 6, generator=torch.Generator().manual_seed(0)).relu()
        self.register_buffer("buffer", dense.to_sparse())
        self.parameter = torch.nn.Parameter(dense.T.to_sparse())
        self.attribute = dense.to_sparse_csr()

    def forward(self, x):
        x = torch.sparse.mm(self.buffer.t(), self.buffer @ x)
        return self.parameter @ x, self.attribute @ x, self.buffer.to_dense()


def test_matrices_that_the_module_holds():
    model = Propagate()
    before = {name: id(tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
    assert_exports(model, lambda n, g: (torch.randn(6, n, generator=g),), rtol=1e-5, atol=1e-4)
    assert {name: id(t) for name, t in model.state_dict(keep_vars=True).items()} == before
