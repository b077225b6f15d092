"""Short random programs on a matrix with dynamic sizes, and their comparison with eager PyTorch.

``python tests/random_programs.py FIRST COUNT [LENGTH]`` prints the failures of a range of seeds.
"""

import random
import sys

import torch
import torch.nn.functional as F
from exporting import export, flat_tensors, plain_runner

import opferry

# Each step maps two float32 matrices of the shape (n, m) to a third.
STEPS = """
a + b; a - 2.5 * b; a * b; a / (b.abs() + 0.5); a + 1e-7; a * 1; 0 - a; a.maximum(b); a.lerp(b, 0.3)
a.relu(); a.sigmoid(); a.tanh(); a.abs().sqrt(); a.abs().log1p(); a.clamp(-9, 9).expm1(); a.erf()
a.clamp(min=-0.5); a.clamp(b - 1, b + 1); a.clamp(1, -1); a.hypot(b); a.logaddexp(b); a.atan()
F.gelu(a); F.silu(a); F.softplus(a, 2); F.elu(a, 0.5); F.hardswish(a); F.logsigmoid(a); F.mish(a)
F.leaky_relu(a, -0.2); F.hardtanh(a, -2, 0.5); F.softshrink(a); a.square(); a.abs() ** 1.5
a.floor(); a.round(); a.trunc(); a.sign(); a.frac(); a % 1.5; a.fmod(-1.5); a // 0.5
a.where(a > b, b); a.masked_fill(b <= 0, 3); (a == b).float(); ((a > 0) ^ (b > 0)) * a
a.long().float(); (a.long() // 3).float(); (a.long() % -3).float(); a.long().relu().float()
(a.int() & 6) + b; a.long().abs().clamp(max=4) ** 2 + b; a.bool() + b; (a.long() / 2)
a.long().div(2, rounding_mode="trunc") + b; (a > 0).cumsum(D) + b; a.double().mul(0.1).float()
a - b.mean(D, True); a + b.sum(D, True); a - b.amax(D, True); a - b.min(D, True)[0]; a * b.mean()
a + b.var(D, False, True); a + b.norm(dim=D, keepdim=True); a - b.logsumexp(D, True); a + b.max()
a + b.tanh().prod(D, True); a + b.median(D, True)[0]; a + b.argmax(D, True); a + b.argmin()
a * (b > 0).any(D, True); a * (b > -1).all(D, True); a + b.count_nonzero(); a + b.quantile(0.3)
a.softmax(D); a.log_softmax(D); a.cumsum(D); a.cummax(D)[0]; a.tanh().cumprod(D); a.logcumsumexp(D)
F.normalize(a, dim=D); a.sort(D)[0]; a.gather(D, b.argsort(dim=D, stable=True))
a + b.topk(1, D)[0]; a.flip(D); a.roll(2, D); a.roll(-1); a.tril(1); a.triu(-1)
a.T.reshape(a.shape)
a.diff(dim=D, prepend=b.narrow(D, 0, 1)); torch.cat([a, b], D).chunk(2, D)[1]; a + b[-1]
a + b[:, :1]
torch.stack([a, b], -1).flatten(1)[:, 1::2]; a.repeat(2, 1)[::2]; a.repeat_interleave(2, 1)[:, ::2]
F.pad(a, (1, 0, 0, 2))[2:, :-1]; F.pad(a[None], (2, 0), "replicate")[0, :, :-2]; a + b[1:].sum(0)
a + b[:3].sum(0); a + b[:, -2:].sum(1, True); a + b.diagonal().sum(); a + b[b > 0].sum()
a + b[b[:, 0] > 0].sum(0); a + b.nonzero().sum(); a + b.round().unique().sum()
a @ (b.T @ b).tanh(); (a @ b.T).softmax(1) @ b; a + torch.outer(a[:, 0], b[0])
a + torch.einsum("ij,ij->j", a, b); a + torch.eye(*a.shape); a + torch.arange(a.shape[1])
a / a.shape[0]; a * a.shape[1] ** -0.5; a + (a.shape[0] - 4) // 3; a + a.numel() % 4
a - -a.shape[1] // 4; a + (2 - a.shape[0]) % 3; a + 7 // (a.shape[0] - 50)
a + round(a.shape[0] / 2)
a + torch.linspace(0, 1, a.shape[1]); a[groups(b)]; a.index_add(0, groups(b), b)
a.index_put((groups(b),), b, accumulate=True); a.index_fill(0, groups(b), 2)
a.scatter_reduce(0, groups(b)[:, None].expand_as(b), b, "amax", include_self=False)
a.scatter_reduce(0, groups(b)[:, None].expand_as(b), b, "mean")
opferry.scatter_max(a, groups(b), 0, dim_size=a.shape[0])[0]
a + torch.searchsorted(b.sort()[0], a); a + torch.bucketize(b, torch.tensor([-1.0, 0, 2]))
written(a, 0, b[-1]); written(a, (..., slice(1, None)), b[:, :-1]); written(a, b > 0, -1.0)
written(a, slice(None, None, 2), 0.5); a.clone().T.mul_(2).T; a.clone().addcmul_(a, b)
F.avg_pool1d(a[None], 3, 1, 1)[0]; F.max_pool2d(a[None], 3, 1, 1)[0]
F.conv2d(a[None, None], torch.arange(6.0).view(1, 1, 2, 3), padding=(1, 1))[0, 0, 1:]
F.interpolate(a[None], scale_factor=2, mode="linear")[0, :, ::2]
a + F.adaptive_avg_pool2d(b[None], 2).sum()
F.scaled_dot_product_attention(a[None, None], b[None, None], b[None, None], (b[:, :1] > 0).T)[0, 0]
F.scaled_dot_product_attention(a[None], b[None], a[None], is_causal=True)[0]
torch.fft.irfft(torch.fft.rfft(a), a.shape[1] * 2)[:, ::2]; a + F.smooth_l1_loss(a, b)
"""
CHOICES = [step.strip() for line in STEPS.strip().splitlines() for step in line.split(";")]
SHAPES = [(5, 7), (1, 1), (1, 6), (9, 1), (4, 4), (2, 13), (19, 3)]


def groups(x):
    return x[:, 0].abs().clamp(max=1000).long() % x.shape[0]


def written(x, where, value):
    x = x.clone()
    x[where] = value
    return x


def draw_program(seed, length=6):
    """A list of ``(step, a, b)``, where ``a`` and ``b`` number the inputs and earlier results."""
    choose = random.Random(seed)
    # Seeds in a row deal out one shuffled deck, so that a few of them cover every step.
    deck, start = divmod(seed * length, len(CHOICES))
    steps = (random.Random(deck).sample(CHOICES, len(CHOICES)) * 2)[start : start + length]
    axes = ["0", "1", "-1"]
    return [
        (step.replace("D", choose.choice(axes)), place + 1, choose.randrange(place + 2))
        for place, step in enumerate(steps)
    ]


def apply(step, a, b):
    names = {"torch": torch, "F": F, "opferry": opferry, "groups": groups, "written": written}
    return eval(step, {**names, "a": a, "b": b})


def run_program(program, *inputs):
    values = list(inputs)
    for step, a, b in program:
        values.append(apply(step, values[a], values[b]))
    return values[2:]


def draw_inputs(shape, kind, generator):
    """Ordinary values, halves with many ties and zeros, or large ones."""
    x, y = torch.randn(2, *shape, generator=generator)
    return [(x, y), ((x * 2).round() / 2, y.round()), (x * 20, y * 5 - 10)][kind]


def failures(seed, length=6):
    """Each step is held against PyTorch on the values that ONNX Runtime gave the steps before it.

    So a rounding error that a later step amplifies is no failure, and needs no loose tolerance.
    """
    program, generator = draw_program(seed, length), torch.Generator().manual_seed(seed)
    example = draw_inputs(SHAPES[0], 0, generator)
    run = plain_runner(export(lambda *x: run_program(program, *x), example, [[0, 1]] * 2))
    for shape in SHAPES:
        for kind in range(3):
            inputs = draw_inputs(shape, kind, generator)
            values = [*inputs, *run(*inputs)]
            for got, (step, a, b) in zip(values[2:], program, strict=True):
                (expected,) = flat_tensors(apply(step, values[a], values[b]))
                scale = max(1.0, values[a].abs().max(), values[b].abs().max())
                if not scale < 1e5:
                    break
                is_alike = (got.shape, got.dtype) == (expected.shape, expected.dtype)
                if not (
                    is_alike and torch.allclose(got, expected, 1e-4, 1e-4 * float(scale), True)
                ):
                    yield f"seed {seed}, shape {shape}, values of kind {kind}: {step}"


if __name__ == "__main__":
    first, count, length = [*map(int, sys.argv[1:]), 6][:3]
    for seed in range(first, first + count):
        try:
            for failure in {
                each.split(": ", 1)[1]: each for each in failures(seed, length)
            }.values():
                print(failure, flush=True)
        except Exception as error:
            print(f"seed {seed}: {str(error)[:500]}\n  {draw_program(seed, length)}", flush=True)
