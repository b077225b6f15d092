import torch
from exporting import export, plain_runner


def test_multinomial_without_replacement_never_repeats():
    weights = torch.tensor([0.6, 0.0, 0.3, 0.1]).repeat(20_000, 1)
    (drawn,) = plain_runner(export(lambda w: w.multinomial(3), [weights[:2]], [[0]]))(weights)
    assert (drawn.sort().values == torch.tensor([0, 2, 3])).all()
    shares = drawn[:, 0].bincount() / len(drawn)
    torch.testing.assert_close(shares, weights[0], rtol=0, atol=0.03)  # Over 8 deviations.
