"""The mean of squared distances from the mean, over the same axes, becomes ``Variance``.

The rule also takes in what follows: a correction, a square root, and a detour through float64. It
leaves a normalisation alone, which uses the distances again, and which ORT fuses by itself.
"""

import numpy as np
import onnx_ir as ir

from opferry.graph import editing
from opferry.graph.editing import Input, attribute, inputs_of, made_by, rank
from opferry.graph.sums import PLAIN_KEY
from opferry.ort.native.lengths import Product, count_along, product_in
from opferry.ort.native.matching import FLOATS, make_native


def rewrite(reduction: ir.Node) -> None:
    difference = _squared_difference(reduction)
    if difference and (axes := _centred_axes(reduction, difference)):
        x = difference.inputs[0]
        last, correction = _with_correction(reduction, count_along(x, axes))
        if last is not None:
            _insert(reduction, last, x, axes, correction)


def _centred_axes(reduction: ir.Node, difference: ir.Node) -> list[int] | None:
    """The axes of the reduction, if the difference subtracts the mean over just those."""
    x, mean = inputs_of(difference, 2)
    axes = _axes(reduction, x) if x.dtype in FLOATS else None
    return axes if axes and _is_mean(mean, x, axes) else None


def rewrite_corrected(magnitude: ir.Node) -> None:
    """``abs(mean(d * d) - mean(d) ** 2)`` of the distances ``d``, as ``opferry.export`` writes."""
    difference = made_by(magnitude.inputs[0], "Sub")
    if difference is None:
        return
    reduction = made_by(difference.inputs[0], "ReduceMean")
    distances = _squared(reduction.inputs[0]) if reduction else None
    drift = made_by(_squared(difference.inputs[1]), "ReduceMean")
    centring = made_by(distances, "Sub")
    if not (reduction and drift and centring) or drift.inputs[0] is not distances:
        return
    x, axes = centring.inputs[0], _centred_axes(reduction, centring)
    is_alike = attribute(drift, "keepdims", 1) == attribute(reduction, "keepdims", 1)
    if not (axes and is_alike and _axes(drift, x) == axes):
        return
    scaled = editing.only_user(magnitude.outputs[0], "Mul")
    correction = _unbiasing(scaled.inputs[1], count_along(x, axes)) if scaled else None
    if scaled is None or correction is None or float(np.float32(correction)) != correction:
        scaled, correction = magnitude, 0.0
    _insert(reduction, scaled, x, axes, correction)


def _squared(value: Input) -> Input:
    square = made_by(value, "Mul")
    return square.inputs[0] if square and square.inputs[0] is square.inputs[1] else None


def _unbiasing(factor: Input, count: Product) -> float | None:
    """The c of a factor that is ``c / max(count - c, 0) + 1``."""
    if (number := _scalar(factor)) is not None:
        if count.lengths or not 1 <= number < np.inf:
            return None
        whole = round(count.number - count.number / number)
        error = abs(count.number / rest - number) if (rest := count.number - whole) > 0 else np.inf
        return float(whole) if error <= number * np.finfo(factor.dtype.numpy()).eps else None
    total = made_by(factor, "Add")
    share = made_by(total.inputs[0], "Div") if total and _scalar(total.inputs[1]) == 1 else None
    correction = _correction(share.inputs[1], count) if share else None
    return correction if share and correction and _scalar(share.inputs[0]) == correction else None


def _insert(
    reduction: ir.Node, last: ir.Node, x: Input, axes: list[int], correction: float
) -> None:
    is_nan = reduction.op_type == "ReduceMean" and PLAIN_KEY in reduction.metadata_props
    empty = np.nan if is_nan else _result_when_empty(last, correction)
    root = editing.only_user(last.outputs[0], "Sqrt")
    x, last = _without_unit(x, root or last, axes, 1 if root else 2)
    widen, narrow = made_by(x, "Cast"), editing.only_user(last.outputs[0], "Cast")
    if widen and narrow:
        (source,) = inputs_of(widen, 1)
        if source.dtype == attribute(narrow, "to") == ir.DataType.FLOAT:
            x, last = source, narrow  # The kernel sums in float64 by itself.

    keepdims = attribute(reduction, "keepdims", 1)
    attributes: dict[str, Input] = {"axes": axes, "correction": correction, "keepdims": keepdims}
    attributes |= {"root": 1} if root else {}
    attributes |= {} if np.isnan(empty) else {"empty": empty}
    last.metadata_props.pop(PLAIN_KEY, None)
    make_native(last, "Variance", x, **attributes)


def _without_unit(x: Input, last: ir.Node, axes: list[int], power: int) -> tuple[Input, ir.Node]:
    """The kernel squares in float64, and needs no power of two taken out and put back."""
    quotient, end = made_by(x, "Div"), last
    if quotient is None:
        return x, last
    source, unit = inputs_of(quotient, 2)
    is_unit = made_by(unit, "Pow") and rank(unit) == rank(source) == rank(x)
    if not (is_unit and all(unit.shape[axis] == 1 for axis in axes)):
        return x, last
    for _ in range(power):
        product = editing.only_user(end.outputs[0], "Mul")
        if not product or editing.copied_from(product.inputs[1], "Squeeze") is not unit:
            return x, last
        end = product
    return source, end


def _squared_difference(reduction: ir.Node) -> ir.Node | None:
    """The ``Sub`` whose square is reduced, if neither result is needed for anything else."""
    square = made_by(reduction.inputs[0], "Mul", "Pow")
    if square is None or square.outputs[0].is_graph_output():
        return None
    # A variance and a standard deviation of one tensor may share their squares.
    if any(user.op_type != reduction.op_type for user in square.outputs[0].consumers()):
        return None
    base, second = inputs_of(square, 2)
    is_square = second is base if square.op_type == "Mul" else _scalar(second) == 2
    return made_by(base, "Sub") if is_square and editing.only_user(base, square.op_type) else None


def _scalar(value: Input) -> float | None:
    array = editing.fixed_array(value)
    return float(array) if array is not None and array.ndim == 0 else None


def _axes(reduction: ir.Node, x: Input) -> list[int] | None:
    dimensions, listed = rank(x), inputs_of(reduction, 2)[1]
    axes = attribute(reduction, "axes", []) if listed is None else editing.fixed_array(listed)
    if not dimensions or axes is None:
        return None
    if len(axes) == 0:
        return None if attribute(reduction, "noop_with_empty_axes") else list(range(dimensions))
    in_range = all(-dimensions <= axis < dimensions for axis in axes)
    return sorted({int(axis) % dimensions for axis in axes}) if in_range else None


def _is_count(value: Input, count: Product) -> bool:
    return rank(value) == 0 and product_in(value) == count


def _is_mean(mean: Input, x: Input, axes: list[int]) -> bool:
    reduction = made_by(mean, "ReduceMean")
    if (quotient := made_by(mean, "Div")) and _is_count(quotient.inputs[1], count_along(x, axes)):
        reduction = made_by(quotient.inputs[0], "ReduceSum")
    if reduction is None or reduction.inputs[0] is not x or _axes(reduction, x) != axes:
        return False
    # Without its axes, a mean still lines up with x if they were the leading ones.
    return bool(attribute(reduction, "keepdims", 1)) or axes == list(range(len(axes)))


def _with_correction(reduction: ir.Node, count: Product) -> tuple[ir.Node | None, float]:
    """The node that yields the variance, and its correction."""
    total, without = reduction, None
    if reduction.op_type == "ReduceMean":
        without, scaled = reduction, editing.only_user(reduction.outputs[0], "Mul")
        if scaled is None or not _is_count(scaled.inputs[1], count):
            return without, 0.0
        total = scaled
    quotient = editing.only_user(total.outputs[0], "Div")
    correction = _correction(quotient.inputs[1], count) if quotient else None
    if correction is None or float(np.float32(correction)) != correction:
        return without, 0.0
    return quotient, correction


def _result_when_empty(last: ir.Node, correction: float) -> float:
    """ORT's mean of no values is 0, like their sum, and only a division by 0 makes that NaN."""
    if last.op_type != "Div":
        return 0.0
    if correction == 0 or (correction > 0 and made_by(last.inputs[1], "Max", "Clip")):
        return np.nan
    return 0.0 / -correction


def _correction(freedom: Input, count: Product) -> float | None:
    """The c of a divisor that is ``max(count - c, 0)``."""
    if _is_count(freedom, count):
        return 0.0
    if (number := _scalar(freedom)) is not None:
        return count.number - number if not count.lengths and 0 <= number < np.inf else None
    clamp = made_by(freedom, "Max", "Clip")
    if clamp and (_scalar(inputs_of(clamp, 2)[1]) != 0 or any(clamp.inputs[2:])):
        return None
    difference = made_by(clamp.inputs[0] if clamp else freedom, "Sub")
    if difference is None or not _is_count(difference.inputs[0], count):
        return None
    number = _scalar(difference.inputs[1])
    # With no clamp, a correction above 1 could make the divisor negative.
    return number if number is not None and np.isfinite(number) and (clamp or number <= 1) else None
