"""Models that remember: what is state, what is not, and that an export leaves all of it alone."""

import collections
import copy
import functools
import types

import onnx
import onnxruntime
import pytest
import torch
from findings import only
from torch import nn

import opferry

pytestmark = pytest.mark.filterwarnings("ignore:The model is in training mode")


class Holding(nn.Module):
    """``step(self, *inputs)``, with the given attributes and buffers."""

    def __init__(self, step, buffers=(), **attributes):
        super().__init__()
        self.step = step
        for name, value in dict(buffers).items():
            self.register_buffer(name, value)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


def chunks(*sizes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(size, 3, generator=generator) for size in sizes]


def plain_session(program):
    onnx.checker.check_model(program.model_proto, full_check=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)


def assert_streams(model, program, inputs):
    """Returns the names of the state."""
    session, state = plain_session(program), {}
    names = [output.name for output in session.get_outputs()]
    for x in inputs:
        results = dict(zip(names, session.run(None, {"x": x.numpy(), **state}), strict=True))
        state = {n.removeprefix("next_"): v for n, v in results.items() if n.startswith("next_")}
        torch.testing.assert_close(torch.from_numpy(results[names[0]]), model(x).detach())
    assert [each.name for each in session.get_inputs()] == ["x"]
    return [name.removeprefix("state.") for name in state]


def left_context(m, x):
    joined = torch.cat([m.context, x])
    m.context.copy_(joined[-2:].detach())
    return m.conv(joined.T).T


def growing_keys(m, x):
    m.keys = x if m.keys is None else torch.cat([m.keys, x])
    return (x @ m.keys.T).softmax(-1) @ m.keys


def recurrent(m, x):
    y, m.hidden = m.lstm(x, m.hidden)
    return y


def moving_average(m, x):
    m.inner.levels["mean"] = 0.9 * m.inner.levels["mean"] + 0.1 * x.mean(0)
    return x - m.inner.levels["mean"]


def position(m, x):
    y = x + torch.arange(x.shape[0])[:, None] + m.offset
    m.offset, m.calls = m.offset + x.shape[0], m.calls + 1
    return y


def long_delay(m, x):
    y = x + m.line[0]
    m.line.data = torch.cat([m.line[1:], x[:1]])
    return y


def through_data(m, x):
    m.total.data.add_(x.sum(0))
    return m.total


def oscillator(m, x):
    m.phase = m.phase * torch.polar(torch.ones(3), x[0])
    return x * m.phase.real


def slots_chosen_by_the_input(m, x):
    place = x[:1, 0].abs().long()
    m.table[place] = x[:1]
    return x + m.table[:4].sum(0)


def counted(m, x):
    m.count += 1
    return x * (m.count > 3)


STATEFUL = {
    "context": lambda: Holding(
        left_context, {"context": torch.ones(2, 3)}, conv=nn.Conv1d(3, 3, 3)
    ),
    "keys": lambda: Holding(growing_keys, keys=None),
    "keys ": lambda: Holding(growing_keys, {"keys": torch.empty(0, 3)}),
    "hidden.0 hidden.1": lambda: Holding(recurrent, lstm=nn.LSTM(3, 2), hidden=None),
    "inner.levels.mean": lambda: Holding(
        moving_average, inner=types.SimpleNamespace(levels={"mean": torch.zeros(3)})
    ),
    "offset": lambda: Holding(position, offset=0, calls=0),
    "line": lambda: Holding(long_delay, {"line": torch.zeros(4, 3)}),
    "total": lambda: Holding(through_data, {"total": torch.zeros(3)}),
    "phase": lambda: Holding(oscillator, phase=torch.ones(3, dtype=torch.cfloat)),
    "table": lambda: Holding(slots_chosen_by_the_input, {"table": torch.zeros(9, 3)}),
    "count": lambda: Holding(counted, count=torch.tensor(0)),
}


@pytest.mark.parametrize("names", STATEFUL)
def test_state_becomes_inputs_and_outputs(names):
    model, inputs = STATEFUL[names]().eval(), chunks(5, 5, 5, 5, 5, 5)
    shapes = None
    if not names.startswith("hidden"):
        shapes, inputs = ({0: "n"},), chunks(5, 2, 7, 1, 5, 3)
    twin = copy.deepcopy(model)
    program = opferry.export(model, inputs[0], dynamic_shapes=shapes, stateful=True)
    assert assert_streams(twin, program, inputs) == names.split()
    assert_streams(model, program, inputs)


@pytest.mark.parametrize("names", ["context", "keys", "offset", "line", "total", "count"])
def test_state_is_a_finding_by_default(names):
    finding = only(opferry.diagnose(STATEFUL[names]().eval(), chunks(5), check=False))
    assert f"changes {names}," in finding.message and "stateful=True" in finding.advice


def test_the_default_is_the_present_value_and_the_file_can_be_verified(tmp_path):
    model, path = STATEFUL["keys"]().eval(), tmp_path / "model.onnx"
    model(chunks(4)[0])
    x, y = chunks(5, 5)
    program = opferry.export(model, x, path, stateful=True, output_names=["y"])
    assert [value.name for value in program.model.graph.outputs] == ["y", "next_state.keys"]
    assert opferry.verify(model, program).ok and opferry.verify(model, path, (x,), (y,)).ok
    result, keys = opferry.InferenceSession(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(program(x)[0], model(x))
    assert keys.shape == (9, 3)
    model.step = lambda m, x: growing_keys(m, x) + (len(m.keys) > 15)
    assert "In step 2" in only(opferry.verify(model, path, (x,))).message


def test_a_wrong_next_state_is_found():
    def step(m, x):
        y, m.last = x + m.last, x.tanh()
        return y

    table = {torch.ops.aten.tanh.default: lambda x: x + x}
    model = Holding(step, last=torch.zeros(5, 3))
    report = opferry.diagnose(model, chunks(5), stateful=True, custom_translation_table=table)
    assert only(report).operator == "torch.Tensor.tanh"


def filled_once(m, x):
    if "table" not in m.cache:
        m.cache["table"] = torch.arange(3.0).to(x).sin() + torch.zeros_like(x[0])
    return x + m.cache["table"]


def filled_by_numpy(m, x):
    if m.inverse is None:
        m.inverse = torch.from_numpy(m.matrix.numpy() ** 2)
    return x @ m.inverse


def scratch(m, x):
    m.cache[: x.shape[0]] = x
    return x @ m.cache[: x.shape[0]].T


def only_written(m, x):
    m.last, m.calls, m.total = x.sin(), m.calls + 1, m.total + x.sum()
    m.seen.append(x)
    return m.last * 2


def masked_weight(m, x):
    m.linear.weight.data *= m.mask
    return m.linear(x)


STATELESS = {
    "cache": lambda: Holding(filled_once, cache=collections.OrderedDict()),
    "cache from NumPy": lambda: Holding(
        filled_by_numpy, {"matrix": torch.randn(3, 3), "inverse": None}
    ),
    "scratch": lambda: Holding(scratch, cache=torch.zeros(64, 3)),
    "scratch buffer": lambda: Holding(scratch, {"cache": torch.zeros(64, 3)}),
    "records": lambda: Holding(only_written, {"total": torch.zeros(())}, calls=0, seen=[]),
    "masked weight": lambda: Holding(masked_weight, {"mask": torch.eye(3)}, linear=nn.Linear(3, 3)),
    "running mean": lambda: Holding(
        lambda m, x: x + m.norm(torch.stack([x[0], x[-1]]))[0], norm=nn.BatchNorm1d(3)
    ),
}


@pytest.mark.parametrize("name", STATELESS)
def test_what_is_no_state_needs_no_option(name):
    model, inputs = STATELESS[name](), chunks(5, 9, 2)
    program = opferry.export(model, inputs[0], dynamic_shapes=({0: "n"},))
    assert assert_streams(model, program, inputs) == []


def test_padding_that_no_call_writes_is_constant():
    def step(m, x):
        m.padded[1:-1] = x
        return m.padded[2:] - m.padded[:-2]

    model, inputs = Holding(step, {"padded": torch.ones(7, 3)}), chunks(5, 5)
    assert assert_streams(model, opferry.export(model, inputs[0], stateful=True), inputs) == []


def test_a_random_cache_is_drawn_once():
    def step(m, x):
        m.noise = torch.randn(3) if m.noise is None else m.noise
        return x + m.noise

    x = chunks(5)[0]
    program = opferry.export(Holding(step, noise=None), x)
    assert torch.equal(program(x)[0], program(x)[0])


def test_a_first_call_that_no_state_imitates_is_refused_and_the_advice_works():
    def step(m, x):
        m.mean = x if m.mean is None else 0.9 * m.mean + 0.1 * x
        return m.mean * 2

    model, inputs = Holding(step, mean=None), chunks(5, 5, 5)
    assert "once before" in only(opferry.diagnose(model, inputs[0], stateful=True)).advice
    model(inputs[0])
    assert_streams(model, opferry.export(model, inputs[1], stateful=True), inputs[1:])


def test_a_list_that_grows_is_refused():
    def step(m, x):
        m.seen.append(x)
        return torch.stack(m.seen).sum(0)

    report = opferry.diagnose(Holding(step, seen=[]), chunks(5), stateful=True)
    assert "torch.cat" in only(report).advice


def test_state_in_an_exported_program_is_a_finding():
    program = torch.export.export(STATEFUL["context"](), tuple(chunks(5)))
    assert "context" in only(opferry.diagnose(program)).message


TABLES = {}


@functools.cache
def cached_range(size):
    return torch.arange(size)


class Leaky(nn.Module):
    shared = None

    def __init__(self, fails):
        super().__init__()
        self.fails, self.queue = fails, collections.deque([torch.zeros(3)], maxlen=2)
        self.helper = types.SimpleNamespace(pair=([], {}))
        self.count = torch.tensor(0)
        self.register_buffer("unset", torch.tensor(torch.nan).expand(3))

    def forward(self, x):
        if Leaky.shared is None:
            Leaky.shared = torch.ones(3)
        self.queue.append(x)
        self.helper.pair[1]["last"] = self.added = x + 1
        self.count += 1
        y = x * Leaky.shared + cached_range(3) + TABLES.setdefault(3, torch.ones(3))
        return torch.from_numpy(y.numpy()) if self.fails == "capture" else y[self.fails]


@pytest.mark.parametrize("fails", [0, 99, "capture"])
def test_the_model_is_the_same_afterwards(fails):
    model, x = Leaky(fails), chunks(5)[0]
    Leaky.shared = None
    TABLES.clear()
    cached_range.cache_clear()
    before = dict(vars(model))
    report = opferry.diagnose(model, x)
    assert report.ok == (fails == 0) or fails == "capture"
    assert vars(model).keys() == before.keys() and model.count == 0
    assert len(model.queue) == 1 and model.helper.pair == ([], {})
    model.fails = 0
    assert type(model(x)) is torch.Tensor


def test_state_beside_a_branch_and_a_gradient():
    def step(m, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(x.sin().sum(), x)
        m.total += slope.sum(0)
        return m.total * 2 if m.total.sum() > 20 else -m.total

    model, inputs = Holding(step, {"total": torch.zeros(3)}), chunks(5, 5, 5, 5)
    program = opferry.export(model, inputs[0], stateful=True)
    assert assert_streams(model, program, inputs) == ["total"]


def test_a_kept_activation_beside_a_check_of_sizes_is_no_state():
    def step(m, x):
        if not (len(x) % 2 == 0 and len(x) % 3 == 0):
            raise ValueError("The rows do not divide.")
        m.pyramid = [x * 2, x[::2]]
        return m.pyramid[0].sum(0) + m.pyramid[1].sum(0)

    model, sizes = Holding(step, pyramid=[]).eval(), ({0: torch.export.Dim.DYNAMIC},)
    program = opferry.export(model, tuple(chunks(6)), dynamic_shapes=sizes)
    assert assert_streams(model, program, chunks(12, 18)) == []
