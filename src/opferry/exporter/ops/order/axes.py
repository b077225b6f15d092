"""What operators that sort, search or scan along an axis share."""

import onnx_ir as ir

from opferry.graph.builder import FLOAT, INT32, INT64, Traced, constant, op

_NARROW_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_NARROW_INTEGERS = (ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16)


def is_floating(x: Traced) -> bool:
    return x.dtype.is_floating_point()


def comparable(x: Traced) -> Traced:
    """The same values, in a type that every runtime can compare."""
    if x.dtype in _NARROW_FLOATS:
        return x.to(FLOAT)
    return x.to(INT32) if x.dtype in _NARROW_INTEGERS else x


def flattened(x: Traced) -> Traced:
    return op.Reshape(x, [-1])


def filled(like: Traced, value: float, dtype: ir.DataType | None = INT64) -> Traced:
    return op.Expand(constant(value, dtype), op.Shape(like))


def run_starts(x: Traced, axis: int) -> Traced:
    """Whether each element differs from the one before it."""
    same = op.Equal(x.slice(axis, 1), x.slice(axis, 0, -1))
    return op.Concat(filled(x.slice(axis, 0, 1), True, ir.DataType.BOOL), ~same, axis=axis)


def may_hold_nan(x: Traced) -> Traced:
    """A sum is the cheapest way to notice a NaN. It also gives one for +inf beside -inf."""
    wide, width = comparable(x), x.shape[-1] if x.shape else 1
    if x.shape and len(x.shape) > 1 and not (isinstance(width, int) and width < 64):
        wide = op.ReduceSum(wide, [x.rank - 1], keepdims=0)  # Rows are shared among threads.
    return op.IsNaN(op.ReduceSum(op.Reshape(wide, [-1]), [0]))
