"""NumPy kernels of domain ``opferry``: the native operators, for the reference evaluator."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opferry.evaluator.native_kernels import elementwise, linalg, order, points, scatter

_BY_NAME: dict[str, Callable[..., Any]] = {
    "Cholesky": linalg.cholesky,
    "CumMax": partial(order.running_extreme, np.maximum),
    "CumMin": partial(order.running_extreme, np.minimum),
    "CumProd": order.running_product,
    "Determinant": linalg.determinant,
    "Distances": points.distances,
    "Eigh": linalg.eigh,
    "FarthestPoints": points.farthest_points,
    "Inverse": linalg.inverse,
    "LeakyRelu": elementwise.leaky_relu,
    "LeastSquares": linalg.least_squares,
    "Log": elementwise.log,
    "LogCumSumExp": order.running_log_sum,
    "NearestNeighbors": points.nearest_neighbors,
    "NonZero1D": scatter.nonzero_1d,
    "QR": linalg.qr,
    "RadiusNeighbors": points.radius_neighbors,
    "SVD": linalg.svd,
    "Scatter": scatter.scatter,
    "ScatterWithArg": scatter.scatter_with_arg,
    "Select": order.select,
    "Solve": linalg.solve,
    "SolveTriangular": linalg.solve_triangular,
    "Take": scatter.take,
    "Variance": elementwise.variance,
}
# Infinities and NaNs are results here, as in the library.
KERNELS = {
    ("opferry", name): np.errstate(all="ignore")(kernel) for name, kernel in _BY_NAME.items()
}
