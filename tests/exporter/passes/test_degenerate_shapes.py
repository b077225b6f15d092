import torch
import torch.nn.functional as F
from exporting import assert_matches, export, plain_runner


def test_an_empty_batch_passes_through_operators_that_refuse_it():
    def model(x, other):
        normal = F.group_norm(x, 1)
        return normal, F.unfold(x, 2), F.pad(x, (1, 1, 0, 2), "circular"), normal.sum() + other

    inputs = torch.zeros(0, 2, 3, 3), torch.ones(2)
    assert_matches(plain_runner(export(model, inputs))(*inputs), model(*inputs))
