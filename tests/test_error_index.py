"""Each message in the error index is one that today's packages give."""

import error_causes
import error_index
import pytest
import torch
from exporting import export, plain_runner


@pytest.mark.parametrize("message", error_index.CURRENT)
def test_the_message_is_current(message):
    said = error_causes.output_with(message, frames=0)
    assert all(part in said for part in message.split(" ... ")), said


@pytest.mark.filterwarnings("ignore")
def test_an_encoder_differs_from_its_fast_path_only_at_padded_positions():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 1).eval()
    x, padding = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[4], [2]])
    (got,) = plain_runner(export(encoder, (x, None, padding)))(x, padding)
    torch.testing.assert_close(got, encoder(x, None, padding))
    with torch.no_grad():
        fast = encoder(x, None, padding)
        assert got[padding].all() and not fast[padding].any()
        torch.testing.assert_close(got[~padding], fast[~padding])
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            torch.testing.assert_close(got, encoder(x, None, padding))
        finally:
            torch.backends.mha.set_fastpath_enabled(True)
