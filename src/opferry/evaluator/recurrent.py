"""RNN, GRU and LSTM. ``onnx.reference`` ignores their lengths, clipping and activations."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opferry.evaluator.kernels import Attributes

# Each activation, and the defaults of as many of alpha and beta as it takes.
_ACTIVATIONS: dict[bytes, tuple[Callable[..., np.ndarray], tuple[float, ...]]] = {
    b"relu": (lambda x: np.maximum(x, 0), ()),
    b"tanh": (np.tanh, ()),
    b"sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    b"softsign": (lambda x: x / (1 + np.abs(x)), ()),
    b"softplus": (lambda x: np.logaddexp(x, 0), ()),
    b"affine": (lambda x, a, b: a * x + b, (1, 0)),
    b"scaledtanh": (lambda x, a, b: a * np.tanh(b * x), (1, 1)),
    b"hardsigmoid": (lambda x, a, b: np.clip(a * x + b, 0, 1), (0.2, 0.5)),
    b"leakyrelu": (lambda x, a: np.where(x < 0, a * x, x), (0.01,)),
    b"thresholdedrelu": (lambda x, a: np.where(x > a, x, 0), (1,)),
    b"elu": (lambda x, a: np.where(x < 0, a * np.expm1(x), x), (1,)),
}
_DEFAULTS = {1: [b"Tanh"], 3: [b"Sigmoid", b"Tanh"], 4: [b"Sigmoid", b"Tanh", b"Tanh"]}


def recurrent(original: Any, attributes: Attributes, *inputs: Any) -> tuple[np.ndarray, ...]:
    """Any of the three: the number of gates in the weights tells which."""
    given: list[Any] = [*inputs, *[None] * 8]
    x, w, r, bias, lengths, *state, peepholes = given[:8]
    if attributes.get("layout"):
        x, state = x.swapaxes(0, 1), [s if s is None else s.swapaxes(0, 1) for s in state]
    (steps, batch, _), (directions, rows, hidden) = x.shape, r.shape
    wide, gates = np.promote_types(x.dtype, np.float32), rows // hidden
    lengths = np.full(batch, steps) if lengths is None else lengths
    bias = np.zeros((directions, 2 * rows), wide) if bias is None else bias
    peepholes = np.zeros((directions, 3 * hidden), wide) if peepholes is None else peepholes
    h, c = (np.zeros((directions, batch, hidden)) if s is None else s for s in state)
    x, w, r, bias, peepholes, h, c = (v.astype(wide) for v in (x, w, r, bias, peepholes, h, c))
    y = np.zeros((steps, directions, batch, hidden), wide)
    activations = _activations(attributes, _DEFAULTS[gates] * directions)
    for d in range(directions):
        functions = [next(activations) for _ in _DEFAULTS[gates]]
        backwards = d == 1 or attributes["direction"] == b"reverse"
        for t in reversed(range(steps)) if backwards else range(steps):
            fed = x[t] @ w[d].T + bias[d, :rows]
            new = _step(attributes, functions, fed, r[d], bias[d, rows:], peepholes[d], h[d], c[d])
            live = t < lengths
            h[d, live], c[d, live], y[t, d, live] = new[0][live], new[1][live], new[0][live]
    if attributes.get("layout"):
        y, h, c = y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)
    return tuple(each.astype(inputs[0].dtype) for each in (y, h, c))


def _activations(attributes: Attributes, defaults: list[bytes]) -> Iterator[Callable[..., Any]]:
    given = [iter(attributes.get(f"activation_{name}", ())) for name in ("alpha", "beta")]
    for name in attributes.get("activations", defaults):
        function, usual = _ACTIVATIONS[name.lower()]
        constants = [next(values, default) for values, default in zip(given, usual, strict=False)]
        yield lambda x, function=function, constants=constants: function(x, *constants)


def _step(
    attributes: Attributes, functions: list[Any], fed: np.ndarray, *rest: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The next hidden state and cell state. ``fed`` is the input's share of each gate."""
    r, bias, peepholes, h, c = rest
    limit = attributes.get("clip", np.inf)

    def gate(index: int, value: np.ndarray) -> np.ndarray:
        return functions[index](np.clip(value, -limit, limit))

    kept = h @ r.T + bias
    if len(functions) == 1:
        return gate(0, fed + kept), c
    if len(functions) == 2:
        n = 2 * h.shape[-1]
        update, reset = np.split(gate(0, (fed + kept)[:, :n]), 2, axis=1)
        linear_first = attributes.get("linear_before_reset")
        memory = reset * kept[:, n:] if linear_first else (reset * h) @ r[n:].T + bias[n:]
        return (1 - update) * gate(1, fed[:, n:] + memory) + update * h, c
    (into, out, forget, cell), peep = np.split(fed + kept, 4, axis=1), np.split(peepholes, 3)
    into = gate(0, into + peep[0] * c)
    forget = 1 - into if attributes.get("input_forget") else gate(0, forget + peep[2] * c)
    c = forget * c + into * gate(1, cell)
    return gate(0, out + peep[1] * c) * functions[2](c), c
