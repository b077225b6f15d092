"""Let a rule see a sum in blocks as the one node that it stands for."""

import contextlib
import json
from collections.abc import Callable, Iterator

import onnx_ir as ir

from opferry.graph import editing
from opferry.graph.builder import Traced, recording, trace
from opferry.graph.editing import Input, attribute, copied_from, fixed_array, made_by
from opferry.graph.sums import PLAIN_KEY, Reduction
from opferry.ort.native.matching import replace

_STEPS = ("If", "Where", "Identity", "Reshape", "Concat", "Mul", "Div", "ReduceSum", "ReduceMean")


@contextlib.contextmanager
def plain_sums(model: ir.Model) -> Iterator[None]:
    """Those that no rule has taken by the end go back into blocks."""
    found = []
    for node in [node for node in model.graph.all_nodes() if PLAIN_KEY in node.metadata_props]:
        if node.graph is not None and (proof := _recognise(node)):
            found.append((_swap(node, proof[0].plain, proof[1]), proof[0]))
    yield
    for value, reduction in found:
        if (plain := value.producer()) and plain.graph is not None:
            _swap(plain, reduction.accurate, plain.inputs[0])


def _swap(node: ir.Node, build: Callable[[Traced], Traced], x: Input) -> ir.Value:
    with recording() as nodes:
        traced = trace(x)
        result = build(traced)
    traced.replace_all_uses_with(x)
    editing.detach([nodes.pop(0)])
    node.prepend(nodes)
    replace(node, result)
    return result


def _recognise(node: ir.Node) -> tuple[Reduction, ir.Value] | None:
    """The metadata is only a hint. The proof is that writing the sum again gives these nodes."""
    for x in reversed(list(_sources(node.outputs[0]))):  # Its last levels are such a sum too.
        with recording() as nodes:
            try:
                reduction = Reduction(*json.loads(node.metadata_props[PLAIN_KEY]))
                is_same = _same(reduction.accurate(trace(x)), node.outputs[0], set())
            except (ValueError, TypeError, LookupError, AttributeError, AssertionError):
                is_same = False  # The hint does not fit this value.
        editing.detach(nodes)
        if is_same:
            return reduction, x
    return None


def _sources(value: Input) -> Iterator[ir.Value]:
    """The values that the data went through on its way here."""
    while node := made_by(value, *_STEPS):
        value = node.inputs[node.op_type == "Where"]
        if node.op_type == "If":
            value = attribute(node, "else_branch").outputs[0]
        yield value


def _same(a: Input, b: Input, proved: set[tuple[Input, Input]]) -> bool:
    a, b = copied_from(a), copied_from(b)
    if a is b or (a, b) in proved:
        return True
    first, second = fixed_array(a), fixed_array(b)
    if first is not None and second is not None:
        return first.dtype == second.dtype and first.tolist() == second.tolist()
    one, other = (value and value.producer() for value in (a, b))
    if not (one and other) or one.op_identifier() != other.op_identifier():
        return False
    if len(one.inputs) != len(other.inputs) or one.attributes.keys() != other.attributes.keys():
        return False
    pairs = list(zip(one.inputs, other.inputs, strict=True))
    for name in one.attributes:
        ours, theirs = attribute(one, name), attribute(other, name)
        if isinstance(ours, ir.Graph):
            pairs.append((ours.outputs[0], theirs.outputs[0]))
        elif ours != theirs:
            return False
    proved.add((a, b))
    return all(_same(*pair, proved) for pair in pairs)
