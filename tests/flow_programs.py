"""Random programs with control flow, containers, aliases and state, held against eager PyTorch.

An export must give PyTorch's answer, fail when it runs, or be refused. Each program is exported as
the reader's code and as an installed package, and both must come to the same file.

``python tests/flow_programs.py FIRST COUNT`` prints what became of a range of seeds.
"""

import collections
import functools
import gc
import importlib.util
import random
import sys
import tempfile
import warnings
from pathlib import Path

import onnxruntime
import torch

import opferry

HEAD = """import functools, itertools, math, torch
SETTINGS = {"gain": 1.0}
def helper(t, n):
    if n > 5 and isinstance(n, int):
        return t * 0.5
    return t
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.last, self.table = 0, None, None
        self.register_buffer("peak", torch.tensor(2.0))
    def forward(self, x, y):
        a, b, k, f = x + 1, x * 2, 1, 0.5
        items, box, numbers = [x.sum()], {"t": a, "n": 2}, iter([3, 1, 4])
"""
RESULT = "return a + 2 * b + box['t'] + k + f + box['n'] + torch.stack(items).sum()"

# The tensors a and b have the shape of x. Each list has weights by how often an entry stands in it.
SIZES = "len(x); x.shape[0]; a.size(0); y.shape[0]; x.numel(); len(x[1:]); x[::2].shape[0]"
INTEGERS = """k; k + 1; SIZE; SIZE // 2; SIZE % 3; -SIZE // 4; len(items); box['n']; min(SIZE, 3)
    max(SIZE, 1); int(TENSOR.sum()); (TENSOR > 0).sum().item(); k * 3 % 7; round(k * 7, -1)
    len(TENSOR[TENSOR > 0]); int(f > 1); abs(k - 4); math.ceil(SIZE / 3); len(str(3))
    2 ** (k % 4)"""
FLOATS = """f * 0.5; f + 0.25; TENSOR.sum().item(); float(y.sum()); SIZE / 4; max(f, 0.75); f % 2
    abs(f) ** 0.5; 1 / (INTEGER + 0.5); SETTINGS['gain']; math.floor(f) + 0.5; -f"""
TENSORS = "a; a; b; b; x; box['t']"
VALUES = """TENSOR; TENSOR; TENSOR + 1; -TENSOR; TENSOR * 0.5; TENSOR.clamp(-1, 1); TENSOR.flip(0)
    TENSOR + INTEGER; TENSOR * FLOAT; TENSOR + y.sum(0); helper(TENSOR, SIZE); TENSOR.clone()
    TENSOR + TENSOR[:2].sum(0); TENSOR[:]; TENSOR + (TENSOR * y).sum() / len(y)
    TENSOR if TEST else TENSOR * 2; TENSOR + sum(r.sum() for r in y)
    TENSOR + torch.ones(SIZE).sum()"""
TESTS = """TENSOR.sum() > 0; TENSOR.sum() < 4; (TENSOR > 2).any(); y.sum() > 0; SIZE > 4; SIZE == 1
    SIZE == 0; SIZE % 2; SIZE >= 16; SIZE * len(y) == 49; len(x) == len(y); k > 2; f > 0.5; f != f
    0 in x.shape; a is b; a is box['t']; isinstance(SIZE, int); SIZE in (3, 7); not items[1:]
    str(SIZE) == '7'; (SIZE, 3) == x.shape; TEST and TEST; TEST or TEST; not (TEST); 1 < SIZE < 7"""
STATEMENTS = """a = VALUE; a = VALUE; b = VALUE; b = VALUE; a, b = b, a; b = a; box['t'] = VALUE
    k = INTEGER; k = INTEGER; k += 1; f = FLOAT; f = FLOAT; box['n'] = INTEGER; box = dict(box)
    a += 1; b *= 0.5; a[:1] = 0; box['t'].clamp_(-2, 2); items.append(TENSOR.sum())
    items.append(y.sum()); items = items + [b.sum()]; items = [t * 2 for t in items]
    assert TEST; torch._check(SIZE < 12); k = {3: 5, 7: 1}.get(SIZE, 2); self.last = VALUE
    k = [4, 2, 9][INTEGER % 3]; print(end='')
    k = sum(itertools.accumulate((y > 0).sum(1).tolist()))
    a = functools.reduce(torch.maximum, itertools.chain(items, itertools.islice(y.sum(1), 2)), a)
    k += next(numbers, 7); k = sum(len(r) for r in [row[row > 0].tolist() for row in y])
    b = torch.nn.functional.avg_pool1d(x.T, 2, padding=[SIZE % 2]).sum() + b"""
STATE = """self.calls += 1; k += self.calls % 3; self.peak.add_(y.sum()); a = a + self.peak
    SETTINGS['gain'] = FLOAT; self.calls = max(self.calls, SIZE)
    f = f if self.last is None else self.last.sum().item()"""
RISKS = """f = 1 / (INTEGER); k = 7 // (INTEGER); f = math.sqrt(FLOAT); b = b + y[2]
    a = a + TENSOR[TENSOR > 1].max(); a = a + y; k = [1, 2][INTEGER]
    a = a + x.view(2, -1).sum(); f = float(y.numpy().sum())"""
CHOICES = {
    name: [each.strip() for line in text.splitlines() for each in line.split(";")]
    for name, text in {
        **{"VALUE": VALUES, "TEST": TESTS, "INTEGER": INTEGERS, "FLOAT": FLOATS, "SIZE": SIZES},
        **{"TENSOR": TENSORS, "STATEMENT": STATEMENTS, "STATE": STATE, "RISK": RISKS},
    }.items()
}
#: The numbers of rows of x and y. The first are the example's.
ROWS = [(4, 4), (1, 1), (2, 2), (3, 1), (7, 7), (0, 0), (5, 3), (6, 6), (16, 16), (8, 2), (1, 5)]


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.has_state = self.random.random() < 0.15

    def spell(self, text):
        while found := [name for name in CHOICES if name in text]:
            choices = CHOICES[found[0]]
            choices = (
                choices if len(text) < 90 else [each for each in choices if "TEST" not in each]
            )
            choice = self.random.choice(choices)
            is_part = found[0] in ("TEST", "INTEGER", "FLOAT") and " " in choice
            text = text.replace(found[0], f"({choice})" if is_part else choice, 1)
        return text

    def block(self, depth, in_loop=False):
        count = self.random.randint(1, 2) + (not depth)
        return [line for _ in range(count) for line in self.statement(depth, in_loop)]

    def under(self, header, depth, in_loop, *more):
        body = [*map(self.spell, more), *self.block(depth + 1, in_loop)]
        return [self.spell(header), *(f"    {line}" for line in body)]

    def statement(self, depth, in_loop):
        chance = self.random.random() + 0.25 * depth
        if chance < 0.28:
            lines = self.under("if TEST:", depth, in_loop)
            if self.random.random() < 0.25:
                exits = ["break", "continue"] * in_loop + [RESULT]
                return [*lines, f"    {self.random.choice(exits)}"]
            return lines + (self.under("else:", depth, in_loop) if chance < 0.12 else [])
        if chance < 0.40:
            over = "range(SIZE % 5)", "range(2)", "y", "enumerate(y)", "x.split(3)", "list(items)"
            return self.under(f"for _ in {self.random.choice(over)}:", depth, True)
        if chance < 0.45:
            count = f"n{depth}"
            header = f"while {count} < 3 and TEST:"
            return [f"{count} = 0", *self.under(header, depth, True, f"{count} += 1")]
        if chance < 0.50:
            lines = self.under("try:", depth, in_loop, "RISK")
            return lines + self.under("except Exception:", depth + 1, in_loop)
        is_state = self.has_state and self.random.random() < 0.4
        return [self.spell("STATE" if is_state else "STATEMENT")]


def source_of(seed):
    return HEAD + "".join(f"        {line}\n" for line in (*Writer(seed).block(0), RESULT))


def model_in(folder, source):
    """Each model has a module of its own, and so its own globals."""
    path = Path(folder, "program.py")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)
    spec = importlib.util.spec_from_file_location("program", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Net().eval()


def inputs_of(seed):
    """Multiples of a half, so that no rounding decides a branch."""
    generator = torch.Generator().manual_seed(seed)
    for shift in (0, 2, -2):
        for rows in ROWS:
            yield [torch.randint(-4, 5, (n, 3), generator=generator) / 2 + shift for n in rows]


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return error


def judge(program, new_model, seed):
    """``right``, ``raises`` if it does so on some inputs that PyTorch takes, or what is wrong."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    verdict, reference = "right", new_model()
    for x, y in inputs_of(seed):
        got = attempt(session.run, None, {"x": x.numpy(), "y": y.numpy()})
        # A call on which the file raises counts as not made, so the reference must not remember it.
        model = new_model() if isinstance(got, Exception) else reference
        expected = attempt(model, x.clone(), y.clone())
        sizes = f"{len(x)} and {len(y)} rows"
        if isinstance(got, Exception):
            verdict = verdict if isinstance(expected, Exception) else "raises"
        elif isinstance(expected, AssertionError):
            return f"wrong: with {sizes}, the file ignores an assertion"
        elif not isinstance(expected, Exception):
            got, scale = torch.from_numpy(got[0]), expected.nan_to_num(0, 0, 0).abs().sum()
            is_alike = got.shape == expected.shape
            if not is_alike or not torch.allclose(got, expected, 1e-4, 1e-6 * scale + 1e-4, True):
                return f"wrong: with {sizes}, {got.flatten()[:2]} for {expected.flatten()[:2]}"
    return verdict


def outcome(seed, check=False):
    """Without ``check``, nothing but capture stands between a program and a wrong file."""
    source, example = source_of(seed), tuple(next(inputs_of(seed)))
    shapes, verdicts = ({0: torch.export.Dim.DYNAMIC},) * 2, {}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for place in (Path(folder, "project"), Path(folder, "site-packages")):
            if isinstance(attempt(model_in(place, source), *map(torch.clone, example)), Exception):
                return "invalid"
            try:
                model = model_in(place, source)
                program = opferry.export(
                    model, example, dynamic_shapes=shapes, check=check, verbose=False
                )
            except opferry.ExportError as error:
                verdicts[None] = f"refused: {error.report.findings[0].message}"
                continue
            nodes = tuple(node.op_type for node in program.model.graph.all_nodes())
            verdicts[nodes] = judge(program, functools.partial(model_in, place, source), seed)
    if len(verdicts) > 1:
        return "wrong: it depends on where the code lives"
    return verdicts.popitem()[1]


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.set_threshold(100_000, 10, 20)
    first, count = map(int, sys.argv[1:])
    totals = collections.Counter()
    for seed in range(first, first + count):
        verdict = attempt(outcome, seed)
        verdict = f"wrong: {verdict!r}" if isinstance(verdict, Exception) else verdict
        totals[verdict.partition(":")[0]] += 1
        print(seed, verdict[:200], flush=True)
    print(dict(totals))
