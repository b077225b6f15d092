"""Pair the values of two files, and measure what each layer of the second adds to the error."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from os.path import commonprefix

import numpy as np
import onnx_ir as ir

from opferry.comparing.report import Step
from opferry.comparing.stepping import Held, leading_to, run_in_steps
from opferry.graph.editing import fixed_array
from opferry.ort.native.matching import inputs_of

Floats = Iterator[tuple[ir.Value, np.ndarray]]

_PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN"}
_QUANTISED = re.compile("_(quantized|QuantizeLinear_Output)$")
_SAMPLES = 1024
_MASK = -1e9  # From here down a number only stands for minus infinity, and float16 has another.


def place_of(node: ir.Node | None) -> tuple[str, str]:
    """A node's module and name. The module comes from metadata, the name or a weight's name."""
    if node is None:
        return "", ""
    name, props = node.name or "", node.metadata_props
    scopes = re.findall("'([^']*)'", props.get("pkg.torch.onnx.name_scopes", ""))
    scopes = scopes or [part.partition(": ")[0] for part in props.get("namespace", "").split("/")]
    if len(scopes) > 1:
        return scopes[-2], name
    # The TorchScript exporter repeats a container, as in /layer1/layer1.0/conv/Conv.
    path = re.sub(r"(?<![^/])(([^/]+)/)(?=\2\.)", "", name).strip("/").rpartition("/")[0]
    weights = (x.name or "" for x in node.inputs if x is not None and x.is_initializer())
    return path.replace("/", ".") or next(weights, "").rpartition(".")[0], name


@np.errstate(all="ignore")
def compare_layers(
    reference: ir.Model, inputs: Held, other: ir.Model, feeds: Held, outputs: Mapping[str, str]
) -> dict[ir.Value, Step]:
    """A step for each value of the reference that the other file has too.

    The reference runs twice: as it is, and on the other file's values, which gives the own errors.
    A step of several nodes is named after its first product, and the module that holds them all.
    ``outputs`` gives the other file's name for each output.
    """
    renamed = {new: old for old, new in outputs.items()}
    pairs = _pairs(_floats(reference, inputs), _floats(other, feeds, True), renamed)
    theirs, plain = _floats(other, feeds, True), _floats(reference, inputs)
    held, steps, wanted = dict(inputs), {}, set(pairs.values())
    early: Held = {}  # The files may order their nodes differently.
    for value in run_in_steps(reference, held, ()):
        if value not in pairs:
            continue
        while pairs[value] not in early:
            early.update([next(pair for pair in theirs if pair[0] in wanted)])
        got, expected = early.pop(pairs[value]), next(x for v, x in plain if v is value)
        if got.shape == held[value].shape and (last := value.producer()) is not None:
            got = np.where((expected <= _MASK) & (got < -1e3), expected, got)
            nodes = [n for n in leading_to(last, pairs) if n.op_type in _PRODUCTS] or [last]
            modules, names = zip(*map(place_of, nodes), strict=True)
            module = ".".join(commonprefix([each.split(".") for each in modules])) or modules[0]
            errors = _error(got, expected), _error(got, held[value])
            steps[value] = Step(nodes[0].op_type, "", *errors, module, names[0])
            held[value] = got.astype(expected.dtype)
    return steps


def _error(got: np.ndarray, expected: np.ndarray) -> float:
    """The mean error over the mean magnitude, or infinity for a new NaN or infinity.

    Squares would let a few huge channels, which transformers have, hide the error in the rest.
    """
    if (np.isfinite(got) != np.isfinite(expected)).any():
        return np.inf
    counts = np.isfinite(expected) & ((expected > _MASK) | (got != expected))
    error, size = (abs(x).sum(dtype=float, where=counts) for x in (got - expected, expected))
    return float(error / (size or max(counts.sum(), 1)))


def _floats(model: ir.Model, feeds: Held, fuses: bool = False) -> Floats:
    """Each value that holds real numbers. If it ``fuses``, quantised ones count too."""
    held, joined = dict(feeds), {node for node in model.graph if fuses and _is_in_a_unit(node)}
    for value in run_in_steps(model, held, joined):
        array = held[value]
        if array.dtype.kind in "fV" and array.size:
            yield value, array
        elif fuses and array.dtype.kind in "iu" and array.size and (found := _scaling(value)):
            yield value, (array.astype(np.float32) - found[1]) * found[0]


def _scaling(value: ir.Value) -> tuple[float, float] | None:
    """A quantised operator takes the scale and the zero point right after the value."""
    for node, index in value.uses():
        scale, zero = map(fixed_array, inputs_of(node, index + 3)[-2:])
        is_quantised = node.op_type.startswith(("QLinear", "QGemm", "Dequantize"))
        if is_quantised and scale is not None and scale.size == 1 and scale.dtype.kind == "f":
            return scale.item(), 0 if zero is None else zero.item()
    return None


def _is_in_a_unit(node: ir.Node) -> bool:
    """ONNX Runtime makes one integer kernel of a node, its dequantisers and its quantiser."""
    sources = {x.producer() for x in node.inputs if x is not None}
    is_fed = all(each and each.op_type == "DequantizeLinear" for each in sources)
    is_inner = is_fed and {user.op_type for user in node.successors()} == {"QuantizeLinear"}
    is_output = any(value.is_graph_output() for value in node.outputs)
    return (is_inner or node.op_type in ("DequantizeLinear", "Constant")) and not is_output


def _pairs(ours: Floats, theirs: Floats, renamed: Mapping[str, str]) -> dict[ir.Value, ir.Value]:
    """Tools rename values and reuse names, so the numbers decide, and a name only weighs in.

    Each of their values picks the nearest of ours, which keeps the nearest of those that picked it.
    """
    by_shape, picks = defaultdict(list), []
    for value, array in ours:
        by_shape[array.shape].append((value, _sample(array)))
    for value, array in theirs:
        if array.shape in by_shape:
            values, samples = zip(*by_shape[array.shape], strict=True)
            gaps = np.linalg.norm(np.array(samples) - _sample(array), axis=1)
            gaps = np.minimum(gaps / (np.linalg.norm(samples, axis=1) + 1e-30), 1) + 1e-7
            name = renamed.get(value.name or "") or _QUANTISED.sub("", value.name or "")
            gaps[[each.name == name for each in values]] /= 10
            picks.append((gaps.min(), values[gaps.argmin()], value))
    picks.sort(key=lambda pick: pick[0])
    return {value: partner for gap, value, partner in reversed(picks) if gap < 0.5}


def _sample(array: np.ndarray) -> np.ndarray:
    """Some elements, without the infinities and masks that would outweigh the rest."""
    places = np.random.default_rng(0).integers(array.size, size=_SAMPLES)
    return np.nan_to_num(array.flat[places].astype(float)).clip(-1e4, 1e4)
