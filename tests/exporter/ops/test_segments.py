import pytest
import torch
import torch.nn.functional as F
from exporting import assert_exports, export, plain_runner
from opinfo import assert_opinfo

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "name, dtype",
    [
        ("bincount", torch.int64),
        ("repeat_interleave", torch.float32),
        *(
            pytest.param(name, dtype, marks=slow)
            for name in (
                "_segment_reduce.lengths",
                "_segment_reduce.offsets",
                "nn.functional.embedding_bag",
            )
            for dtype in (torch.float32, torch.float64)
        ),
    ],
    ids=str,
)
def test_opinfo(name, dtype):
    assert_opinfo(name, dtype)


def rows_and_offsets(n, generator):
    inner = torch.randint(n + 1, (n // 2 + 1,), generator=generator).sort().values
    offsets = torch.cat([torch.tensor([0]), inner, torch.tensor([n])])
    return torch.randn(n, 3, generator=generator), offsets


def test_segment_reduce_on_dynamic_sizes():
    def model(x, offsets):
        reductions = ("sum", "prod", "mean", "max", "min")
        return (
            [torch.segment_reduce(x, reduce, offsets=offsets) for reduce in reductions],
            torch.segment_reduce(x, "mean", lengths=offsets[1:] - offsets[:-1], initial=2),
        )

    assert_exports(model, rows_and_offsets, sizes=(0, 1, 2, 70))


def test_embedding_bag_on_dynamic_sizes():
    def model(table, words, offsets):
        return (
            F.embedding_bag(words, table, offsets[:-1], mode="mean", padding_idx=-3),
            F.embedding_bag(
                words.int(), table, offsets.int(), mode="max", include_last_offset=True
            ),
            F.embedding_bag(words, table, offsets, mode="sum", per_sample_weights=table[words, 0]),
        )

    def make_inputs(n, generator):
        table = torch.randn(4, 3, generator=generator, dtype=torch.float64)
        return table, torch.randint(4, (n,), generator=generator), rows_and_offsets(n, generator)[1]

    assert_exports(model, make_inputs, sizes=(0, 1, 2, 70), rtol=1e-12, atol=1e-12)


def test_repeats_need_no_table_of_positions_by_runs():
    def model(x, counts):
        return x.repeat_interleave(counts, 0), torch.repeat_interleave(counts.int())

    def make_inputs(n, generator):
        return torch.randn(n, 2, generator=generator), torch.randint(4, (n,), generator=generator)

    assert_exports(model, make_inputs, sizes=(0, 1, 2, 300_000))


def test_bincount_with_weights_on_dynamic_sizes():
    def model(x, weights):
        return x.bincount(), x.bincount(weights, minlength=4), x.int().bincount(weights.double())

    def make_inputs(n, generator):
        return torch.randint(n, (n,), generator=generator), torch.randn(n, generator=generator)

    assert_exports(model, make_inputs)


def test_bincount_refuses_a_negative_number():
    run = plain_runner(export(torch.bincount, [torch.tensor([1, 2])]))
    with pytest.raises(Exception, match="out of"):
        run(torch.tensor([-1, 2]))
