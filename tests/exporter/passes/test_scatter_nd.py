import onnxscript
import pytest
import torch
from exporting import assert_exports, assert_matches, export, plain_runner


def messages(n, generator):
    """Small integers, so that a sum is exact in any order."""
    rows = torch.randint(0, 50, (n, 64), generator=generator).float()
    return rows, torch.randint(-50, 50, (n,), generator=generator)


def op_types(program):
    return [node.op_type for node in program.model.graph.all_nodes()]


def put(shape, indices, values):
    return torch.ops.aten.index_put(values.new_ones(shape), indices, values, True)


def test_every_accumulating_write_is_exact_on_two_threads():
    def model(rows, index):
        return (
            rows.new_zeros(50, 64).index_add(0, index.abs() % 50, rows),
            rows.new_zeros(64, 50).index_add(-1, index.abs().int() % 50, rows.T, alpha=2),
            put((50, 64), [index], rows),
            put((64, 50), [None, index], rows.T),
            put((50, 3, 64), [index, index % 3 - 3], rows),
            put((50, 64), [index[:, None], rows.long()], rows),
            rows.new_zeros(50).put(index, rows[:, 0], accumulate=True),
        )

    program = assert_exports(model, messages, sizes=(0, 1, 20_000), threads=2, rtol=0, atol=0)
    assert "ScatterND" not in op_types(program)


def test_index_add_is_one_scatter_on_an_expanded_index():
    inputs = torch.zeros(4, 3), torch.tensor([1, 1]), torch.ones(2, 3)
    program = export(lambda x, i, rows: x.index_add(0, i, rows), inputs, [[0], [0], [0]])
    (scatter,) = (node for node in program.model.graph if node.op_type.startswith("Scatter"))
    assert (scatter.op_type, scatter.inputs[1].producer().op_type) == ("ScatterElements", "Expand")


@torch.library.custom_op("test_scatter_nd::combine", mutates_args=())
def combine(x: torch.Tensor, index: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return x.scatter_reduce(0, index.expand_as(rows), rows, "amax")


combine.register_fake(lambda x, index, rows: torch.empty_like(x))


@pytest.mark.parametrize("optimize", [True, False])
def test_a_readers_own_translation_is_mended_inside_a_branch(optimize):
    def model(x, index, rows):
        return torch.cond(x.sum() < 1, combine, lambda x, *_: x + 1, (x, index, rows))

    def translation(x, index, rows):
        return onnxscript.opset18.ScatterND(x, index, rows, reduction="max")

    torch.manual_seed(0)
    inputs = torch.zeros(50, 64), torch.randint(0, 50, (4000, 1)), torch.randn(4000, 64)
    table = {torch.ops.test_scatter_nd.combine.default: translation}
    program = export(model, inputs, custom_translation_table=table, optimize=optimize)
    assert "ScatterND" not in op_types(program)
    assert_matches(plain_runner(program, threads=2)(*inputs), combine(*inputs))


def test_an_index_out_of_range_on_one_axis_is_an_error():
    inputs = torch.tensor([0]), torch.tensor([1]), torch.ones(1)
    run = plain_runner(export(lambda i, j, values: put((3, 4), [i, j], values), inputs))
    with pytest.raises(Exception, match="index"):
        run(torch.tensor([0]), torch.tensor([4]), torch.ones(1))


def test_the_last_of_repeated_plain_writes_wins_on_two_threads():
    def model(rows, index):
        table = rows.new_zeros(50, 64)
        return table.index_put((index,), rows), table.view(10, 5, 64).index_put(
            (index // 5, index % 5), rows
        )

    generator = torch.Generator().manual_seed(0)
    run = plain_runner(export(model, messages(5, generator), [[0], [0]]), threads=2)
    for n in (0, 1, 20_000):
        rows, index = messages(n, generator)
        expected = torch.zeros(50, 64).numpy()
        expected[index.numpy()] = rows.numpy()
        assert_matches(run(rows, index), [expected, expected.reshape(10, 5, 64)])


def test_writes_to_a_slice_or_a_mask_are_left_alone():
    def model(x):
        y = x.clone()
        y[1:] = x[:-1]
        return y.masked_scatter(x > 0, x)

    program = assert_exports(model, lambda n, g: (torch.randn(n, 3, generator=g),))
    assert "ScatterElements" not in op_types(program)
