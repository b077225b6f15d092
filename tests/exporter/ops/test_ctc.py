import pytest
import torch
from exporting import assert_exports
from torch.nn import functional


def utterances(n, generator):
    """Three letters, so that many repeat; some texts are empty, and some too long to align."""
    frames, letters = (
        torch.randint(a, n + b, (n,), generator=generator) for a, b in [(1, 4), (0, 2)]
    )
    scores = torch.randn(n + 3, n, 4, generator=generator).log_softmax(-1)
    return scores, torch.randint(1, 4, (n, n + 1), generator=generator), frames, letters


@pytest.mark.parametrize(
    "options", [{"reduction": "none"}, {"zero_infinity": True}], ids=["each", "mean"]
)
def test_padded_targets(options):
    assert_exports(lambda *x: functional.ctc_loss(*x, **options), utterances, sizes=(1, 30))


def test_joined_targets_and_another_blank():
    def function(scores, targets, frames, letters):
        joined = targets[torch.arange(targets.shape[1]) < letters[:, None]] - 1
        return torch.nn.CTCLoss(3, "sum", True)(scores, joined, frames, letters)

    assert_exports(function, utterances, sizes=(1, 30))
