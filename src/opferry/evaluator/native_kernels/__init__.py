"""NumPy kernels of domain ``opferry``: the native operators, for the reference evaluator.

A function's keyword-only parameters are its operator's attributes. It returns every output that the
operator can have, and may leave its floats in float64.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx

from opferry.evaluator.native_kernels import along_axes, linalg, points, scatter

_BY_NAME: dict[str, Callable[..., Any]] = {
    "Cholesky": linalg.cholesky,
    "CumMax": partial(along_axes.running_extreme, np.maximum),
    "CumMin": partial(along_axes.running_extreme, np.minimum),
    "CumProd": along_axes.running_product,
    "Determinant": linalg.determinant,
    "Distances": points.distances,
    "Eigh": linalg.eigh,
    "FarthestPoints": points.farthest_points,
    "Inverse": linalg.inverse,
    "LeakyRelu": lambda x, *, alpha=0.01: np.where(x < 0, x * np.float32(alpha), x),
    "LeastSquares": linalg.least_squares,
    "Log": lambda x: np.log(x, dtype=np.float64),
    "LogCumSumExp": along_axes.running_log_sum,
    "NearestNeighbors": points.nearest_neighbors,
    "NonZero1D": scatter.nonzero_1d,
    "QR": linalg.qr,
    "RadiusNeighbors": points.radius_neighbors,
    "SVD": linalg.svd,
    "Scatter": scatter.scatter,
    "ScatterWithArg": scatter.scatter_with_arg,
    "Select": along_axes.select,
    "Solve": linalg.solve,
    "SolveTriangular": linalg.solve_triangular,
    "Take": scatter.take,
    "Variance": along_axes.variance,
}


def _attributes(node: onnx.NodeProto, function: Callable[..., Any]) -> dict[str, Any]:
    """Read a node's attributes, each of which must have the type of its default."""
    parameters = inspect.signature(function).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.kind == each.KEYWORD_ONLY}
    values = {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}
    for name, value in values.items():
        if name not in defaults:
            raise ValueError(f"{node.op_type} has no attribute {name!r}")
        if isinstance(defaults[name], bool):
            if type(value) is not int or value not in (0, 1):
                raise ValueError(f"attribute {name!r} must be 0 or 1")
        elif type(value) is not (kind := list if defaults[name] == () else type(defaults[name])):
            raise ValueError(f"attribute {name!r} must be of type {kind.__name__}")
    return values


@np.errstate(all="ignore")  # Infinities and NaNs are results here, as in the library.
def _run(node: onnx.NodeProto, first: np.ndarray, *others: np.ndarray | None) -> tuple[Any, ...]:
    function = _BY_NAME[node.op_type]
    results = function(first, *others, **_attributes(node, function))
    wanted = results[: len(node.output)] if isinstance(results, tuple) else [results]
    return tuple(np.asarray(x, first.dtype if x.dtype.kind == "f" else None) for x in wanted)


KERNELS = {("opferry", name): _run for name in _BY_NAME}
