"""Write ONNX nodes as ordinary Python: operators on values, ``loop`` and ``branch``.

Inside ``recording()``, ``op.Name(...)`` appends a node and returns a ``Traced``.
Every ``Traced`` knows its ``dtype``, so a Python number, list or array takes the type of the
value beside it, exactly. Only the arguments of a translation know their ``shape``.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

Inputs = Sequence[ir.Value | None]
Types = Sequence[ir.DataType | None]
#: Records the nodes of one pass of a loop, from the values that it carries.
Step = Callable[..., Any]
OPSET = 18
FLOAT, DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64
#: In the metadata of an ``If`` that ``exact=False`` drops.
GUARD_KEY = "opferry.guard"
#: The name of the branch of such an ``If`` that only rare inputs take.
CAREFUL_WAY = "careful"
#: The value of ``GUARD_KEY`` where the careful way puts back the NaN that a scatter has lost.
KEEPS_NAN = "keeps_nan"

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

    dtype: ir.DataType

    @property
    def rank(self) -> int:
        """The number of axes of a translation's argument."""
        return len(dims(self))

    def to(self, dtype: ir.DataType | None) -> "Traced":
        return self if dtype == self.dtype else op.Cast(self, to=dtype)

    def size(self, axis: int) -> "Traced":
        """The length of one axis, as an int64 scalar."""
        return op.Gather(op.Shape(self), axis)

    def slice(self, axis: int, start: Any = 0, stop: Any = _END, step: int = 1) -> "Traced":
        return op.Slice(self, [start], [stop], [axis], [step])


def dims(x: ir.Value) -> list[Any]:
    """The sizes of a translation's argument; those that are fixed are ``int``."""
    assert x.shape is not None
    return list(x.shape)


def constant(value: Any, dtype: ir.DataType | None = None) -> Traced:
    """A constant; a list may also hold scalar values, as a shape often does."""
    if isinstance(value, list | tuple) and any(isinstance(item, ir.Value) for item in value):
        pieces = [op.Reshape(i, [-1]) if isinstance(i, ir.Value) else [i] for i in value]
        return op.Concat(*pieces, axis=0)
    if dtype is None and isinstance(value, list | tuple) and not value:
        dtype = INT64
    return op.Constant(value=ir.tensor(np.asarray(value, dtype.numpy() if dtype else None)))


def as_traced(value: Any, dtype: ir.DataType | None = None) -> Traced:
    """A value of the graph or a Python number, in the type if one is given."""
    return value.to(dtype or value.dtype) if isinstance(value, Traced) else constant(value, dtype)


def widened(x: Traced) -> Traced:
    """In float32, unless it is float64."""
    return x if x.dtype == DOUBLE else x.to(FLOAT)


def floor_divided(a: Any, b: Any) -> Traced:
    """``a // b`` on integers. ``Div`` rounds towards zero."""
    return (a - op.Mod(a, b)) / b


def _traced(dtype: ir.DataType | None) -> Traced:
    return Traced(type=ir.TensorType(dtype) if dtype else None)


@functools.cache
def _signature(op_type: str) -> tuple[list[str], list[str], dict[str, Any], dict[str, Any]]:
    """The type names of the inputs and outputs, those that leave no choice, and the defaults."""
    schema = onnx.defs.get_schema(op_type, OPSET)
    fixed: dict[str, Any] = dict(_TYPE_NAMES)
    for constraint in schema.type_constraints:
        if len(constraint.allowed_type_strs) == 1:
            fixed[constraint.type_param_str] = _TYPE_NAMES.get(constraint.allowed_type_strs[0])
    defaults = {
        name: ir.serde.deserialize_attribute(attribute.default_value).value
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    }
    inputs, outputs = ([each.type_str for each in side] for side in (schema.inputs, schema.outputs))
    return inputs, outputs, fixed, defaults


def _standard(op_type: str, /, *args: Any, **kwargs: Any) -> Any:
    formal, results, fixed, defaults = _signature(op_type)
    pairs = list(zip([*formal, *formal[-1:] * len(args)], args, strict=False))
    bound = dict(fixed)
    for name, value in pairs:
        if isinstance(value, ir.Value):
            bound.setdefault(name, value.dtype)
    inputs = []
    for name, value in pairs:
        if value is not None and not isinstance(value, ir.Value):
            value = constant(value, bound.get(name))
            bound.setdefault(name, value.dtype)
        inputs.append(value)
    attributes = {name: value for name, value in (defaults | kwargs).items() if value is not None}
    declared = attributes["value"].dtype if "value" in attributes else attributes.get("to")
    dtypes = [declared or bound.get(name) for name in results] * attributes.get("num_outputs", 1)
    outputs = emit(op_type, inputs, attributes, dtypes)
    return outputs[0] if len(outputs) == 1 else outputs


class _Operators:
    def __getattr__(self, op_type: str) -> Any:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        setattr(self, op_type, functools.partial(_standard, op_type))
        return getattr(self, op_type)


op = _Operators()
_RECORDED: contextvars.ContextVar[list[ir.Node]] = contextvars.ContextVar("recorded")


@contextlib.contextmanager
def recording() -> Iterator[list[ir.Node]]:
    """Collect the nodes that the block builds."""
    token = _RECORDED.set([])
    try:
        yield _RECORDED.get()
    finally:
        _RECORDED.reset(token)


def emit(
    op_type: str, inputs: Inputs, attributes: dict[str, Any], dtypes: Types, domain: str = ""
) -> list[Traced]:
    """Append any node, with one output for each of ``dtypes``."""
    inputs, outputs = list(inputs), [_traced(dtype) for dtype in dtypes]
    while inputs and inputs[-1] is None:
        inputs.pop()
    version = 1 if domain else None
    node = ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, version=version)
    _RECORDED.get().append(node)
    return outputs


def trace(value: Any) -> Any:
    """A graph's value, or each in a list, as a ``Traced`` of the same type and shape."""
    if isinstance(value, list | tuple):
        return [trace(item) for item in value]
    if not isinstance(value, ir.Value):
        return value
    traced = op.Identity(value)
    traced.shape = value.shape
    return traced


def untyped_copy(value: ir.Value) -> Traced:
    """An ``Identity`` whose type is left for ``torch.onnx`` or shape inference to set."""
    return emit("Identity", [value], {}, [None])[0]


def listed(results: Any) -> list[Traced]:
    """One value or several, as a list."""
    return [results] if isinstance(results, ir.Value) else list(results)  # type: ignore[list-item]


def _subgraph(name: str, build: Callable[..., Any], inputs: Sequence[Traced]) -> ir.Graph:
    with recording() as nodes:
        results = build(*inputs)
        # A subgraph may not return a value of the graph around it.
        outputs = [op.Identity(result) for result in listed(results)]
    return ir.Graph(inputs, outputs, nodes=nodes, name=name)


def _loop(count: Traced | None, start: Traced, body: Step, state: Sequence[Traced]) -> list[Traced]:
    """``body(index, going, *state)`` returns whether to go on, the state, and what to stack."""
    inputs = [_traced(dtype) for dtype in (INT64, ir.DataType.BOOL, *(v.dtype for v in state))]
    inputs[0].shape, inputs[1].shape = ir.Shape([]), ir.Shape([])
    graph = _subgraph("body", body, inputs)
    dtypes = [value.dtype for value in (*state, *graph.outputs[1 + len(state) :])]
    return emit("Loop", [count, start, *state], {"body": graph}, dtypes)


def loop(count: Any, step: Step, *state: Traced, proceed: Step | None = None) -> Any:
    """``for i in range(count): state = step(i, *state)``, as one ``Loop`` node.

    ``step`` may use outer values. It ends early once ``proceed(*state)``, asked after each
    step, is false. Returns the last state: one value, or a list of them. If ``step`` returns more
    values than it takes, their stacks follow.
    """

    def body(index: Traced, going: Traced, *carried: Traced) -> list[Traced]:
        result = listed(step(index, *carried))
        return [proceed(*result) if proceed else going, *result]

    outputs = _loop(as_traced(count), constant(True), body, state)
    return outputs[0] if len(outputs) == 1 else outputs


def while_loop(start: Any, step: Callable[..., Sequence[Traced]], *state: Traced) -> list[Traced]:
    """``while start: start, *state = step(*state)``, as one ``Loop`` node."""
    going: Any = start if isinstance(start, ir.Value) else constant(start)
    return _loop(None, going, lambda _index, _going, *carried: step(*carried), state)


def failing_unless(condition: Any, zero: Traced, message: str) -> Traced:
    """``zero`` has length one. A runtime's error for an index out of range names the node."""
    # With its axis spelled out, onnxscript's optimiser raises if the condition is always false.
    result = op.Gather(zero, op.Where(condition, [0], [1]), axis=None)
    result.producer().name = message
    return result


def after(token: ir.Value, value: ir.Value) -> Traced:
    """A copy of the value that cannot be had before the token, which is a zero.

    Optimisers drop a node whose result they can tell from its shape, and keep this look-up.
    """
    result = op.Gather(op.Unsqueeze(value, [0]), op.Squeeze(token, [0]))
    result.shape = value.shape
    return result


def checked(value: Traced, condition: Traced, message: str) -> Traced:
    """The value, or an error with the message if the condition does not hold."""
    return after(failing_unless(condition, constant([0]), f"opferry: {message}"), value)


def branch(condition: Traced, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """``then() if condition else otherwise()``, as one ``If`` node."""
    graphs = {
        "then_branch": _subgraph("then", then, []),
        "else_branch": _subgraph("else", otherwise, []),
    }
    dtypes = [value.dtype for value in graphs["then_branch"].outputs]
    outputs = emit("If", [condition], graphs, dtypes)
    return outputs[0] if len(outputs) == 1 else outputs


def guarded(
    condition: Traced, careful: Callable[[], Any], plain: Callable[[], Any], kind: str = "1"
) -> Any:
    """A ``branch`` to a slow way for rare inputs. ``exact=False`` keeps only the plain way."""
    outputs = branch(condition, careful, plain)
    node = _RECORDED.get()[-1]
    node.metadata_props[GUARD_KEY], node.attributes["then_branch"].value.name = kind, CAREFUL_WAY
    return outputs


def native(op_type: str, inputs: Inputs, results: Types, **attributes: object) -> list[Traced]:
    """Append a node of the plugin's domain. docs/format.rst specifies the operators."""
    flags = {name: int(value) for name, value in attributes.items() if isinstance(value, bool)}
    return emit(op_type, inputs, attributes | flags, results, "opferry")
