import pytest
import torch
from exporting import assert_exports, assert_matches, export, mostly_slow, plain_runner

torch_scatter = pytest.importorskip("torch_scatter", reason="make extensions builds it")

REDUCTIONS = ("sum", "mean", "min", "max")
SIZES = (0, 1, 2, 40)
DTYPES = mostly_slow([torch.float32, torch.int64, torch.float64], torch.float32)


def function(name):
    return getattr(torch_scatter, name)


def values(generator, dtype, *shape):
    """Few distinct values, so that ties are common."""
    return torch.randint(-3, 4, shape, generator=generator).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("given", ["nothing", "dim_size", "out"])
def test_scatter_and_segment_coo(given, dtype):
    def model(src, index, out):
        def options():
            return {"nothing": {}, "dim_size": {given: out.shape[0]}, "out": {given: out + 0}}[
                given
            ]

        results = [function(f"scatter_{r}")(src, index, 0, **options()) for r in ("mul", "mean")]
        for reduce in REDUCTIONS:
            results.append(torch_scatter.segment_coo(src, index, reduce=reduce, **options()))
        if not torch.compiler.is_exporting() and not len(index):
            return results, out[:0]  # The real gather_coo divides by the index's length.
        return results, torch_scatter.gather_coo(out, index)

    def make_inputs(n, generator):
        index = torch.randint(n // 2 + 1, (n,), generator=generator).sort().values
        return values(generator, dtype, n, 3), index, values(generator, dtype, n // 2 + 2, 3)

    assert_exports(model, make_inputs, SIZES)


@pytest.mark.slow
def test_composites_count_their_groups_at_run_time():
    def model(src, index):
        names = ("add", "softmax", "log_softmax", "logsumexp", "std")
        return [function(f"scatter_{name}")(src, index, dim=1) for name in names]

    def make_inputs(n, generator):
        index = torch.randint(n // 2 + 1, (n,), generator=generator)
        return torch.randn(2, n, 3, generator=generator), index

    assert_exports(model, make_inputs, (1, 2, 40))


@pytest.mark.slow
def test_composites_with_a_size_and_an_index_for_each_element():
    def model(src, index, out):
        names, size = ("mean", "softmax", "log_softmax", "logsumexp", "std"), out.shape[1]
        return (
            [function(f"scatter_{name}")(src, index, dim_size=size) for name in names],
            torch_scatter.scatter_logsumexp(src, index, out=out + 0),
            torch_scatter.scatter_std(src, index, out=out.abs(), unbiased=False),
            torch.ops.torch_scatter.scatter_mean(src, index, 1, None, size),
        )

    def make_inputs(n, generator):
        src, out = (torch.randn(2, size, generator=generator) for size in (n, n + 1))
        return src, torch.randint(n + 1, (2, n), generator=generator), out

    assert_exports(model, make_inputs, SIZES)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("batch", [(), pytest.param((2,), marks=pytest.mark.slow)], ids=str)
def test_segment_csr(batch, dtype):
    def model(src, indptr):
        results = [function(f"segment_{reduce}_csr")(src, indptr) for reduce in REDUCTIONS]
        again = torch_scatter.segment_csr(src, indptr, out=results[0] + 1, reduce="max")
        return results, again, torch_scatter.gather_csr(results[0], indptr, out=src + 0)

    def make_inputs(n, generator):
        """The segments may be empty, and need not reach either end."""
        indptr = torch.randint(n + 1, (*batch, n // 2 + 2), generator=generator).sort().values
        return values(generator, dtype, *batch, n, 3), indptr

    assert_exports(model, make_inputs, (1, 2, 40))


@pytest.mark.slow
def test_segment_coo_with_an_index_for_each_batch():
    def model(src, index):
        results = [function(f"segment_{reduce}_coo")(src, index) for reduce in REDUCTIONS]
        return results, torch_scatter.gather_coo(results[0], index)

    def make_inputs(n, generator):
        index = torch.randint(n // 2 + 1, (2, n), generator=generator).sort().values
        return torch.randn(2, n, 3, generator=generator), index

    assert_exports(model, make_inputs, SIZES)


def test_gather_csr_takes_its_length_from_the_pointers():
    def make_inputs(n, generator):
        counts = torch.randint(3, (n + 1,), generator=generator).index_fill(0, torch.tensor(0), 0)
        return torch.randn(n, 3, generator=generator), counts.cumsum(0)

    assert_exports(torch_scatter.gather_csr, make_inputs, SIZES)


def test_segments_of_nan_and_infinities():
    def model(src, indptr, index):
        return [
            function(name)(src, groups, reduce=reduce)
            for name, groups in (("segment_csr", indptr), ("segment_coo", index))
            for reduce in REDUCTIONS
        ]

    src = torch.tensor([torch.nan, 1, torch.nan, -torch.inf, torch.inf])
    inputs = src, torch.tensor([0, 2, 3, 3, 4, 5]), torch.tensor([0, 0, 1, 3, 4])
    assert_matches(plain_runner(export(model, inputs))(*inputs), model(*inputs))


class Pool(torch.nn.Module):
    def forward(self, x, batch):
        kept = x[:, 0] > 0
        return (
            torch_scatter.scatter_max(x, batch, 0, dim_size=int(batch.max()) + 2),
            torch_scatter.scatter_mean(x[kept], batch[kept], 0),
        )


def test_the_models_own_count_and_an_index_whose_length_depends_on_data():
    def make_inputs(n, generator):
        return torch.randn(n, 3, generator=generator), torch.randint(n, (n,), generator=generator)

    assert_exports(Pool(), make_inputs, (1, 1, 1, 2, 40))
    assert "int" not in globals() and "int" not in torch_scatter.scatter_sum.__globals__


def test_segment_csr_without_any_pointer():
    def model(src, indptr):
        return [torch_scatter.segment_csr(src, indptr, reduce=reduce) for reduce in REDUCTIONS]

    inputs = torch.ones(4, 3), torch.zeros(0, dtype=torch.int64)
    assert_matches(plain_runner(export(model, inputs))(*inputs), [torch.empty(0, 3)] * 4)
