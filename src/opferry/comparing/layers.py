"""Pair the values of two files, and measure what each layer of the second adds to the error.

A model runs one node at a time, so that each value can be seen and few are held at once.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from os.path import commonprefix
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir

from opferry.comparing.report import Step
from opferry.graph.editing import fixed_array, inputs_of, nodes_within
from opferry.ort.options import quiet_options
from opferry.ort.session import InferenceSession

Held = dict[ir.Value, np.ndarray]
Floats = Iterator[tuple[ir.Value, np.ndarray]]

_PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN"}
_QUANTISED = re.compile("_(quantized|QuantizeLinear_Output)$")
_SAMPLES = 1024
_MASK = -1e9  # From here down a number only stands for minus infinity, and float16 has another.


def _reads(nodes: list[ir.Node]) -> set[ir.Value]:
    """The values of their own graph that the nodes read, in their subgraphs too."""
    inner = (each for node in nodes for each in nodes_within(node))
    values = (value for node in (*nodes, *inner) for value in node.inputs)
    return {value for value in values if value is not None and value.graph is nodes[0].graph}


def leading_to(last: ir.Node, known: Container[ir.Value]) -> list[ir.Node]:
    """The nodes, in order, that it takes to get from the known values to this node's results."""
    found, waiting = {last}, [last]
    while waiting:
        sources = (value.producer() for value in _reads([waiting.pop()]) if value not in known)
        waiting += (new := {node for node in sources if node is not None} - found)
        found |= new
    return [node for node in last.graph or () if node in found] if len(found) > 1 else [last]


def run_in_steps(model: ir.Model, held: Held, joined: Container[ir.Node]) -> Iterator[ir.Value]:
    """Yield each value once it is in ``held``, where the caller may replace it.

    ``held`` starts with the inputs. A node in ``joined`` runs with each node that reads it.
    """
    results = {n: [v for v in n.outputs if v.name] for n in model.graph if n not in joined}
    known = {value for values in results.values() for value in values}
    pieces = [leading_to(node, known) for node in results]
    last_reader = {value: piece for piece in pieces for value in _reads(piece)}
    for piece, outputs in zip(pieces, results.values(), strict=True):
        held.update(zip(outputs, _run(model, piece, outputs, held), strict=True))
        yield from (value for value in outputs if isinstance(held[value], np.ndarray))
        for value in [value for value in held if last_reader.get(value, piece) is piece]:
            del held[value]


def _run(model: ir.Model, nodes: list[ir.Node], outputs: list[ir.Value], held: Held) -> list:
    inputs = [value for value in _reads(nodes) if value in held]
    weights = [value for value in _reads(nodes) if value.is_initializer() and value not in held]
    graph = ir.GraphView(inputs, outputs, nodes=nodes, initializers=weights, name="piece").clone()
    graph.opset_imports.update(model.opset_imports)
    for value, array in zip(graph.inputs, map(held.get, inputs), strict=True):
        if isinstance(array, np.ndarray):  # A sequence keeps the type that the model gives it.
            value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
            value.shape, value.const_value = ir.Shape(array.shape), None
    version, functions = max(model.ir_version, 4), list(model.functions.values())
    piece = SimpleNamespace(model=ir.Model(graph, ir_version=version, functions=functions))
    feeds = {value.name or "": held[value] for value in inputs}
    return InferenceSession(piece, quiet_options()).run(None, feeds)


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
