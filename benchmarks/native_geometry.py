"""For native.py: linear algebra, point clouds, selection and scans."""

from functools import partial

import numpy as np
import torch
from native_timing import compare, export_native, runner
from torch.utils._pytree import tree_leaves

linalg = torch.linalg
rng = np.random.default_rng(0)


def race(work, function, arrays, peer, target, two_threads=False, **tolerance):
    """``function`` exported, against itself in PyTorch. The signs of vectors are free."""
    model, tensors = export_native(function, arrays), list(map(torch.from_numpy, arrays))
    exact = function(*(x.double() if tolerance and x.is_floating_point() else x for x in tensors))
    for result, expected in zip(runner(model, arrays)(), tree_leaves(exact), strict=True):
        np.testing.assert_allclose(abs(result), expected.abs(), **tolerance)
    compare(work, model, arrays, [({peer: partial(function, *tensors)}, target)], two_threads)


def matrices():
    for label, shape, target in (
        ("10,000 of 4 x 4", (10_000, 4, 4), 3),
        ("192 x 192", (192, 192), 0.5),
    ):
        for dtype in (np.float32, np.float64):
            a, b = rng.standard_normal((2, *shape), dtype)
            positive = a @ a.mT + len(a.T) * np.eye(len(a.T), dtype=dtype)
            for name, function, *arrays in (
                ("inv", linalg.inv, a),
                ("solve", linalg.solve, a, b),
                ("solve_triangular", partial(linalg.solve_triangular, upper=True), positive, b),
                ("cholesky", linalg.cholesky, positive),
                ("qr", lambda a: tuple(linalg.qr(a)), a),
                ("eigh", lambda a: tuple(linalg.eigh(a)), a),
                ("svd", lambda a: tuple(linalg.svd(a)), a),
                ("lstsq", lambda a, b: linalg.lstsq(a, b).solution, positive, b),
            ):
                work = f"{name}, {label}, {dtype.__name__}"
                two_threads = len(shape) > 2 and dtype == np.float32 and name in ("inv", "svd")
                race(work, function, arrays, "eager", target, two_threads, rtol=1e-6, atol=1e-7)


def points():
    from torch_cluster import fps, knn, radius

    for label, clouds, size in (("16 x 1,024", 16, 1024), ("16,384", 1, 16384)):
        pos, batch = rng.random((clouds * size, 3), np.float32), np.arange(clouds * size) // size
        r = (8 / size) ** (1 / 3)  # A ball holds about 32 points.
        for name, function, target in (
            ("fps of 1/8", lambda x, b: fps(x, b, 0.125, random_start=False), 3),
            ("knn of 16", lambda x, b: knn(x, x, 16, b, b), 1.5),
            ("radius", lambda x, b, r=r: radius(x, x, r, b, b), 1.5),
        ):
            two_threads = clouds > 1 or not name.startswith("fps")  # Each sample needs the last.
            work = f"{name}, {label} points"
            race(work, function, [pos, batch], "torch-cluster", target, two_threads)
    arrays = [rng.standard_normal((4096, 64), np.float32), np.arange(4096) // 1024]
    work = "knn of 20, 4 x 1,024 of 64 features"
    race(work, lambda x, b: knn(x, x, 20, b, b), arrays, "torch-cluster", 1.5)


def order():
    x, y = rng.standard_normal((2, 2000, 64), np.float32)
    rows = rng.standard_normal((1000, 1001), np.float32)
    factors = rng.uniform(0.9, 1.1, (10_000, 128)).astype(np.float32)
    for work, function, arrays, target in (
        ("cdist, 2,000 x 64", torch.cdist, [x, y], 1),
        ("median, 1,000 x 1,001", lambda x: x.median(1).values, [rows], 1),
        ("kthvalue, 1,000 x 1,001", lambda x: x.kthvalue(100, 1).values, [rows], None),
        ("quantile, 1,000 x 1,001", lambda x: x.quantile(0.25, 1), [rows], None),
        ("cumprod, 10,000 x 128", lambda x: x.cumprod(1), [factors], 1),
        ("cummax, 10,000 x 128", lambda x: tuple(x.cummax(1)), [factors], None),
        ("logcumsumexp, 10,000 x 128", lambda x: x.logcumsumexp(1), [factors], None),
    ):
        race(work, function, arrays, "eager", target, bool(target), rtol=2e-6)
