import pytest
import torch
import torch.nn.functional as F
from exporting import assert_matches, export, mostly_slow, plain_runner
from torch import nn

import opferry


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU6(), nn.MaxPool2d(2)),
            *(nn.ReflectionPad2d(1), nn.Hardswish(), nn.GroupNorm(2, 4), nn.Mish()),
            nn.BatchNorm2d(4),  # No convolution takes this one in.
        )
        self.head = nn.Linear(4, 5, bias=False)

    def forward(self, x):
        y = self.features(x)
        large = F.interpolate(y, size=x.shape[2:], mode="bilinear").softmax(1)
        logits = self.head(F.interpolate(y, scale_factor=2).mean((2, 3)))
        return large, large.argmax(1), logits.log_softmax(0), logits.topk(2), y.chunk(3, 1)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, activation="gelu", batch_first=True)
        self.lstm = nn.LSTM(8, 4, batch_first=True)

    def forward(self, x):
        length = x.shape[1]
        y = self.layer(x, torch.ones(length, length, dtype=torch.bool).triu(1), is_causal=False)
        y = self.lstm(y)[0]
        steps = torch.arange(length).clamp(1, 3) ** 2
        pieces = y.split([1, length - 1], 1)
        return y.amax(1), y.sum(1), y.var(-1), y.tril(-1), steps >= 4, pieces


@pytest.mark.parametrize("opset", mostly_slow([11, 12, 13, 14, 16, 17], 17))
@pytest.mark.parametrize(
    ("kind", "example", "other", "axes"),
    [(Vision, (2, 3, 10, 12), (3, 3, 15, 9), [0, 2, 3]), (Text, (2, 5, 8), (3, 9, 8), [0, 1])],
)
def test_ordinary_networks_reach_an_old_opset(kind, example, other, axes, opset):
    torch.manual_seed(0)
    model = kind().eval()
    program = export(model, [randn(*example)], [axes], opset_version=opset)
    assert program.model.opset_imports[""] == opset and program.model.ir_version <= 8
    x = randn(*other)
    assert_matches(plain_runner(program)(x), model(x), rtol=1e-4, atol=1e-5)


def test_stacks_a_lone_batch_norm_and_a_join_of_nothing_reach_opset_11():
    def function(x, w):
        stacks = torch.hstack([x, x]), torch.vstack([x, w]), torch.dstack([w, w])
        return *stacks, F.batch_norm(x, w, w.exp()), torch.cat([w[:0], w[:0].double()])

    inputs = randn(2, 3), randn(3)
    program = export(function, inputs, opset_version=11)
    assert_matches(plain_runner(program)(*inputs), function(*inputs))


def test_a_plain_network_reaches_opset_9():
    layers = nn.Conv2d(3, 4, 3), nn.ReLU6(), nn.ZeroPad2d(1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model, x = nn.Sequential(*layers, nn.Linear(4, 2, bias=False)).eval(), randn(2, 3, 6, 6)
    program = export(lambda x: model(x[:, :, 1:]), [x], opset_version=9)
    assert program.model.opset_imports[""] == 9
    assert_matches(plain_runner(program)(x), model(x[:, :, 1:]))


def test_an_opset_that_is_too_old_is_refused_or_for_an_old_script_raised():
    inputs = randn(1, 2, 4, 4), randn(1, 3, 3, 2)
    sample = nn.functional.grid_sample
    with pytest.raises(opferry.ExportError, match="opset 11, which has no GridSample"):
        export(lambda x, grid: sample(x, grid, align_corners=True), inputs, opset_version=11)
    with pytest.warns(UserWarning, match="no GridSample.*at opset 16 instead"):
        program = export(
            lambda x, grid: sample(x, grid, align_corners=True),
            inputs,
            opset_version=11,
            dynamo=False,
        )
    assert_matches(plain_runner(program)(*inputs), sample(*inputs, align_corners=True))
