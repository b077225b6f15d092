"""How much faster standard files run than a peer, for loops that collect rows and for resizing."""

import logging
import warnings

import numpy as np
import torch
from run_cost import Model, runner
from timing import speeds, write_table
from torch import nn
from torch.nn import functional

import opferry

EAGER, STOCK = "eager PyTorch", "the stock export"


def appends(x):
    state, rows = torch.zeros(x.shape[1]), []
    for i in range(x.shape[0]):
        state = torch.tanh(state * 0.5 + x[i])
        rows.append(state)
    return torch.stack(rows)


def fills(x):
    state, rows = torch.zeros(x.shape[1]), torch.empty_like(x)
    for i in range(x.shape[0]):
        rows[i] = state = torch.tanh(state * 0.5 + x[i])
    return rows


def shrinks(x):
    return functional.interpolate(x, (256, 341), mode="bilinear", antialias=True)


def pyramid(x, *layers):
    skips = []
    for layer in layers[:4]:
        skips.append(x := layer(x).relu())
    for layer, skip in zip(layers[4:], reversed(skips[:-1]), strict=True):
        x = layer(functional.interpolate(x, size=skip.shape[2:]) + skip).relu()
    return x


def cases():
    """Each one's name, model, input, dynamic axes, peer and target."""
    for count in (5_000, 20_000):
        rows = torch.randn(count, 256)
        yield f"A loop that appends {count:,} rows of 256", Model(appends), rows, [0], EAGER, 1
        yield f"A loop that fills {count:,} rows of 256", Model(fills), rows, [0], EAGER, 1
    photo = torch.randint(256, (1, 3, 960, 1280), dtype=torch.uint8)
    yield "Antialiased resize of 960 × 1280 bytes", Model(shrinks), photo, [2, 3], EAGER, 0.2
    down = [nn.Conv2d(16 if k else 3, 16, 3, stride=2 if k else 1, padding=1) for k in range(4)]
    net = Model(pyramid, *down, *(nn.Conv2d(16, 16, 3, padding=1) for _ in range(3)))
    yield "A U-Net on 256 × 256 pixels", net, torch.randn(1, 3, 256, 256), [2, 3], STOCK, 0.95


def speed(model, x, axes, peer):
    sizes = {"dynamic_shapes": (dict.fromkeys(axes, torch.export.Dim.DYNAMIC),), "verbose": False}
    ours = runner(opferry.export(model, (x,), check=False, **sizes), x)
    np.testing.assert_allclose(ours(), model(x), rtol=1e-4, atol=1e-4)
    theirs = (
        (lambda: model(x)) if peer == EAGER else runner(torch.onnx.export(model, (x,), **sizes), x)
    )
    return speeds(theirs, ours, seconds=2)[1]


def main():
    warnings.simplefilter("ignore")
    logging.disable()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    rows = [("Work", "Peer", "Speed", "Target")]
    with torch.no_grad():
        for name, model, x, axes, peer, target in cases():
            rows.append((name, peer, f"{speed(model.eval(), x, axes, peer):.2f}", target))
    write_table("loops_and_resizing", rows)


if __name__ == "__main__":
    main()
