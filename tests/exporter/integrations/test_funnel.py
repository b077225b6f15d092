"""A model of transformers whose pooling makes lengths that tracing knows only as symbols."""

import pytest
import torch
import transformers
from soundness import RIGHT, outcome


class Encoder(transformers.FunnelModel):
    def forward(self, ids):
        return super().forward(ids, torch.ones_like(ids))[0]


@pytest.mark.slow
def test_funnel_writes_to_slices_of_unknown_size():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "n_head": 2, "d_head": 8, "d_inner": 24, "num_decoder_layers": 1}
    config = transformers.FunnelConfig(vocab_size=60, block_sizes=[1, 1], **sizes)
    model = Encoder(config).eval()
    calls = (torch.randint(3, 60, size) for size in ((2, 9), (3, 14), (1, 6)))
    assert outcome(model, *calls) == RIGHT
