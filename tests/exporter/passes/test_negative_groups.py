import pytest
import torch
from exporting import assert_matches, export, plain_runner

import opferry

X, INDEX = torch.arange(8.0).view(4, 2), torch.tensor([0, 1, 1, 2])
GROUPINGS = {
    "scatter_max": lambda x, i: opferry.scatter_max(x, i, 0),
    "index_add": lambda x, i: x.new_zeros(3, 2).index_add(0, i, x),
    "mean": lambda x, i: x[:3].scatter_reduce(0, i[:, None].expand_as(x), x, "mean"),
}


@pytest.mark.parametrize("name", GROUPINGS)
def test_a_negative_group_fails_as_in_pytorch(name):
    function, negative = GROUPINGS[name], torch.tensor([0, 1, 2, -1])
    run = plain_runner(export(function, [X, INDEX]))
    assert_matches(run(X, INDEX.flip(0)), function(X, INDEX.flip(0)))
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        function(X, negative)
    with pytest.raises(Exception, match="out of data bounds"):
        run(X, negative)


def test_operators_that_count_from_the_end_still_do():
    def function(x, i):
        return x.put(i, x[:, 0], accumulate=True), x.index_put((i,), x, accumulate=True)

    assert_matches(plain_runner(export(function, [X, INDEX]))(X, -INDEX), function(X, -INDEX))


def test_the_native_kernels_refuse_it_too():
    program = export(GROUPINGS["scatter_max"], [X, INDEX], native=True)
    assert_matches(program(X, INDEX), GROUPINGS["scatter_max"](X, INDEX))
    with pytest.raises(Exception, match="out of range"):
        program(X, torch.tensor([0, 1, 2, -1]))
