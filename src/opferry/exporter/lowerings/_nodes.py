"""Write ONNX nodes as ordinary Python: operators on values, ``loop`` and ``branch``.

Inside ``recording()``, onnxscript's ``op.Name(...)`` appends a node and returns a ``Traced``.
Every ``Traced`` knows its ``dtype``, so a Python number, list or array takes the type of the
value beside it, exactly. Only the arguments of a translation know their ``shape``.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxscript
from onnxscript import evaluator

# onnxscript annotates its operators for eager arrays, which these values are not.
op: Any = onnxscript.opset18

FLOAT, DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64

_END = np.iinfo(np.int64).max
_TYPE_NAMES = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}


def _operator(op_type: str, reflected: bool = False) -> Callable[..., "Traced"]:
    def apply(*operands: Any) -> "Traced":
        return getattr(op, op_type)(*(reversed(operands) if reflected else operands))

    return apply


class Traced(ir.Value):
    """A value with NumPy's operators. ``==`` stays identity: use ``op.Equal``."""

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__, __invert__ = _operator("And"), _operator("Or"), _operator("Not")
    __neg__, __abs__, __matmul__ = _operator("Neg"), _operator("Abs"), _operator("MatMul")

    @property
    def rank(self) -> int:
        """The number of axes of a translation's argument."""
        assert self.shape is not None
        return len(self.shape)

    def to(self, dtype: ir.DataType | None) -> "Traced":
        return self if dtype == self.dtype else op.Cast(self, to=dtype)

    def size(self, axis: int) -> "Traced":
        """The length of one axis, as an int64 scalar."""
        return op.Gather(op.Shape(self), axis)

    def slice(self, axis: int, start: Any = 0, stop: Any = _END, step: int = 1) -> "Traced":
        return op.Slice(self, [start], [stop], [axis], [step])


def constant(value: Any, dtype: ir.DataType | None = None) -> Traced:
    """A constant; a list may also hold scalar values, as a shape often does."""
    if isinstance(value, list | tuple) and any(isinstance(item, ir.Value) for item in value):
        pieces = [op.Reshape(i, [-1]) if isinstance(i, ir.Value) else [i] for i in value]
        return op.Concat(*pieces, axis=0)
    if dtype is None and isinstance(value, list | tuple) and not value:
        dtype = INT64
    return op.Constant(value=ir.tensor(np.asarray(value, dtype.numpy() if dtype else None)))


def _traced(dtype: ir.DataType | None) -> Traced:
    return Traced(type=ir.TensorType(dtype) if dtype else None)


class _Recorder:
    """The evaluator that onnxscript calls for each ``op.Name(...)``."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []

    def eval(self, schema: onnx.defs.OpSchema, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        formal = [parameter.type_str for parameter in schema.inputs]
        formal += formal[-1:] * (len(args) - len(formal))
        bound: dict[str, Any] = dict(_TYPE_NAMES)
        for constraint in schema.type_constraints:
            if len(constraint.allowed_type_strs) == 1:
                bound[constraint.type_param_str] = _TYPE_NAMES.get(constraint.allowed_type_strs[0])
        for name, value in zip(formal, args, strict=False):
            if isinstance(value, ir.Value):
                bound.setdefault(name, value.dtype)
        inputs = []
        for name, value in zip(formal, args, strict=False):
            if value is not None and not isinstance(value, ir.Value):
                value = constant(value, bound.get(name))
                bound.setdefault(name, value.dtype)
            inputs.append(value)
        attributes = {name: value for name, value in kwargs.items() if value is not None}
        declared = attributes["value"].dtype if "value" in attributes else attributes.get("to")
        dtypes = [declared or bound.get(output.type_str) for output in schema.outputs]
        dtypes *= attributes.get("num_outputs", 1)
        outputs = self.emit(schema.name, inputs, attributes, dtypes)
        return outputs[0] if len(outputs) == 1 else outputs

    def emit(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: dict[str, Any],
        dtypes: Sequence[ir.DataType | None],
        domain: str = "",
    ) -> list[Traced]:
        outputs = [_traced(dtype) for dtype in dtypes]
        version = 1 if domain else None
        self.nodes.append(
            ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, version=version)
        )
        return outputs


@contextlib.contextmanager
def recording() -> Iterator[list[ir.Node]]:
    """Collect the nodes that the block builds."""
    recorder: Any = _Recorder()
    with evaluator.default_as(recorder):
        yield recorder.nodes


def emit(
    op_type: str,
    inputs: Sequence[ir.Value | None],
    attributes: dict[str, Any],
    dtypes: Sequence[ir.DataType | None],
    domain: str = "",
) -> list[Traced]:
    """Append any node, with one output for each of ``dtypes``."""
    recorder: Any = evaluator.default()
    return recorder.emit(op_type, inputs, attributes, dtypes, domain)


def trace(value: Any) -> Any:
    """A graph's value, or each in a list, as a ``Traced`` of the same type and shape."""
    if isinstance(value, list | tuple):
        return [trace(item) for item in value]
    if not isinstance(value, ir.Value):
        return value
    traced = op.Identity(value)
    traced.shape = value.shape
    return traced


def _subgraph(name: str, build: Callable[..., Any], inputs: Sequence[Traced]) -> ir.Graph:
    with recording() as nodes:
        results = build(*inputs)
        # A subgraph may not return a value of the graph around it.
        outputs = [
            op.Identity(r) for r in ([results] if isinstance(results, ir.Value) else results)
        ]
    return ir.Graph(inputs, outputs, nodes=nodes, name=name)


def loop(
    count: Any,
    step: Callable[..., Any],
    *state: Traced,
    proceed: Callable[..., Traced] | None = None,
) -> Any:
    """``for i in range(count): state = step(i, *state)``, as one ``Loop`` node.

    ``step`` may use outer values. It ends early once ``proceed(*state)``, asked after each
    step, is false. Returns the last state: one value, or a list of them.
    """

    def body(index: Traced, going: Traced, *carried: Traced) -> list[Traced]:
        index.shape = going.shape = ir.Shape([])
        result = step(index, *carried)
        result = [result] if isinstance(result, ir.Value) else list(result)
        return [proceed(*result) if proceed else going, *result]

    dtypes = [value.dtype for value in state]
    inputs = [_traced(dtype) for dtype in (INT64, ir.DataType.BOOL, *dtypes)]
    trips = count if isinstance(count, ir.Value) else constant(count)
    attributes = {"body": _subgraph("body", body, inputs)}
    outputs = emit("Loop", [trips, constant(True), *state], attributes, dtypes)
    return outputs[0] if len(outputs) == 1 else outputs


def branch(condition: Traced, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """``then() if condition else otherwise()``, as one ``If`` node."""
    graphs = {
        "then_branch": _subgraph("then", then, []),
        "else_branch": _subgraph("else", otherwise, []),
    }
    dtypes = [value.dtype for value in graphs["then_branch"].outputs]
    outputs = emit("If", [condition], graphs, dtypes)
    return outputs[0] if len(outputs) == 1 else outputs
