"""How fast our file runs in ONNX Runtime: the time of the stock exporter's file, divided by ours.

It needs torchvision: ``benchmarks/zoo/python benchmarks/run_cost.py``.
"""

import argparse
import logging
import warnings

import numpy as np
import onnxruntime
import torch
from timing import speeds, write_table
from torch import nn

import opferry

WHOLE, SMALL, SINGLE = 1 / 1.05, 1 / 1.15, 1 / 2


class Model(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def vision(name, function=lambda x, network: network(x), **options):
    from torchvision import models

    return Model(function, models.get_model(name, weights=None, **options))


def encoder():
    layer = nn.TransformerEncoderLayer(384, 6, 1536, batch_first=True)
    return Model(lambda x, layers: layers(x).mean(1), nn.TransformerEncoder(layer, 4))


def segmentation():
    options = {"weights_backbone": None}
    return vision("lraspp_mobilenet_v3_large", lambda x, net: net(x)["out"].argmax(1), **options)


def diffusion_block():
    layers = []
    for _ in range(2):
        layers += [nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 128, 3, padding=1)]
    return Model(lambda x, block: x + block(x), nn.Sequential(*layers))


def spectrogram(x):
    return torch.stft(x, 400, 160, window=torch.hann_window(400), return_complex=True).abs()


def pooled(pool):
    return lambda: Model(lambda x, head: head(pool(x)), nn.Linear(512, 10))


def single(function):
    return lambda: Model(function)


IMAGE, TOKENS, LONG, ROWS = (1, 3, 224, 224), (8, 384, 512), (8, 2048, 128), (64, 16384)
# Each case's model, the shape of its input, its dynamic axes and its target.
CASES = {
    "ResNet-18": (lambda: vision("resnet18"), IMAGE, [2, 3], WHOLE),
    "MobileNetV3": (lambda: vision("mobilenet_v3_large"), IMAGE, [2, 3], WHOLE),
    "Transformer encoder with mean pooling": (encoder, (2, 128, 384), [1], WHOLE),
    "LR-ASPP segmentation with argmax": (segmentation, (1, 3, 320, 320), [], WHOLE),
    "A diffusion block with GroupNorm": (diffusion_block, (1, 128, 64, 64), [], WHOLE),
    "mean, then Linear": (pooled(lambda x: x.mean(1)), TOKENS, [0, 1], SMALL),
    "amax, then Linear": (pooled(lambda x: x.amax(1)), TOKENS, [0, 1], SMALL),
    "1x1 Conv, then argmax": (
        lambda: Model(lambda x, head: head(x).argmax(1), nn.Conv2d(32, 21, 1)),
        (1, 32, 256, 256),
        [2, 3],
        SMALL,
    ),
    "mean": (single(lambda x: x.mean(1)), TOKENS, [1], SINGLE),
    "mean of a long axis": (single(lambda x: x.mean(1)), LONG, [1], SINGLE),
    "mean of a long prime length": (single(lambda x: x.mean(1)), (8, 2053, 128), [1], SINGLE),
    "sum of long rows": (single(lambda x: x.sum(1)), ROWS, [1], SINGLE),
    "sum of int64": (single(lambda x: (x * 9).long().sum(1)), ROWS, [1], SINGLE),
    "norm of a long axis": (single(lambda x: x.norm(dim=1)), LONG, [1], SINGLE),
    "var": (single(lambda x: x.var(1)), TOKENS, [1], SINGLE),
    "std of long rows": (single(lambda x: x.std(1)), ROWS, [1], SINGLE),
    "cumsum of long rows": (single(lambda x: x.cumsum(1)), ROWS, [1], SINGLE),
    "cumsum of a long middle axis": (single(lambda x: x.cumsum(1)), LONG, [1], SINGLE),
    "logsumexp": (single(lambda x: x.logsumexp(1)), ROWS, [1], SINGLE),
    "layer_norm of long rows": (lambda: nn.LayerNorm(16384), ROWS, [0], SINGLE),
    "group_norm": (lambda: nn.GroupNorm(32, 128), (1, 128, 96, 96), [2, 3], SINGLE),
    "instance_norm": (lambda: nn.InstanceNorm2d(64), (1, 64, 128, 128), [2, 3], SINGLE),
    "amax of rows": (single(lambda x: x.amax(2)), TOKENS, [1], SINGLE),
    "argmax of rows": (single(lambda x: x.argmax(2)), TOKENS, [1], SINGLE),
    "sigmoid, then argmax": (single(lambda x: x.sigmoid().argmax(2)), TOKENS, [1], SINGLE),
    "erfc": (single(torch.erfc), ROWS, [1], SINGLE),
    "stft of 400 points": (single(spectrogram), (1, 48000), [1], SINGLE),
}


def runner(program, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    feeds = {session.get_inputs()[0].name: x.numpy()}
    return lambda: session.run(None, feeds)[0]


def measure(name, seconds):
    build, shape, axes, target = CASES[name]
    torch.manual_seed(0)
    model, x = build().eval(), torch.randn(shape)
    sizes = {"dynamic_shapes": (dict.fromkeys(axes, torch.export.Dim.DYNAMIC),)}
    programs = [torch.onnx.export(model, (x,), verbose=False, **sizes)]
    programs += [opferry.export(model, (x,), check=False, exact=e, **sizes) for e in (True, False)]
    calls = [runner(program, x) for program in programs]
    with torch.no_grad():
        expected = model(x).numpy()
    for call in calls:
        close = np.isclose(call(), expected, rtol=1e-3, atol=1e-3 * np.abs(expected).mean())
        # Rounding may turn an argmax over nearly equal scores.
        assert close.mean() > (0.999 if expected.dtype == np.int64 else 0.99999), name
    stock, ours, inexact = speeds(*calls, seconds=seconds)
    described = " × ".join(f"{n}*" if axis in axes else str(n) for axis, n in enumerate(shape))
    figures = f"{1e3 * stock:.3g}", f"{ours:.2f}", f"{inexact:.2f}"
    return name, described, *figures, f"{target:.2f}", "yes" if ours >= target else "NO"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="CASE", help="write no table")
    parser.add_argument("--seconds", type=float, default=2, help="for timing each case")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    rows = [("Model", "Input", "Stock, ms", "Speed", "With exact=False", "Target", "Met")]
    for name in arguments.only or CASES:
        rows.append(measure(name, arguments.seconds))
        print(f"{name:40}", *(f"{cell:>7}" for cell in rows[-1][2:]), flush=True)
    if not arguments.only:
        write_table("run_cost", rows)


if __name__ == "__main__":
    main()
