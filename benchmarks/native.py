"""The native operators against their peers: python benchmarks/native.py [--widest] [SECTION ...]

Sections: matrices, points, order, elementwise, variance, scatter, layers, rewrites. Needs the test
extra and "make extensions". Each result is checked before it is timed. Unless --widest is given,
the kernels and their peers are held to AVX2. With no argument, it writes its tables to docs/.
"""

import ctypes
import logging
import os
import re
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import torch
from native_geometry import matrices, order, points
from native_timing import (
    Function,
    best_times,
    compare,
    export_native,
    record,
    runner,
    scaling,
    write_tables,
)
from torch_geometric.nn import GATConv, GCNConv, SAGEConv
from torch_geometric.utils import to_torch_csr_tensor

import opferry

NODES, EDGES, FEATURES = 10_000, 200_000, 64
ANY_ROWS, ANY_COLUMNS = {0: torch.export.Dim.DYNAMIC}, {1: torch.export.Dim.DYNAMIC}
# Each library reads its variable when it is loaded.
AVX2 = {
    "OPFERRY_SIMD": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}
rng = np.random.default_rng(0)


def parse(signature, body):
    header = '<ir_version: 10, opset_import: ["": 18, "opferry": 1]>'
    return onnx.parser.parse_model(f"{header} graph {signature} {{ {body} }}")


def unary(op_type):
    return parse("(float[N] x) => (float[N] y)", f"y = {op_type}(x)")


def export_both(function, arrays, axes):
    """The stock export, and opferry's on the native kernels."""
    args = tuple(map(torch.from_numpy, arrays))
    stock = torch.onnx.export(
        Function(function).eval(), args, dynamic_shapes=(axes,), verbose=False
    )
    return stock.model_proto, export_native(function, arrays, axes)


def elementwise():
    def positive(size):
        return rng.uniform(0.01, 10, size).astype(np.float32)

    model = unary("opferry.Log")
    for label, size, target in (("1M", 2**20, 4.5), ("64k", 2**16, 3.3)):
        x = positive(size)
        tensor = torch.from_numpy(x)
        np.testing.assert_allclose(runner(model, [x])()[0], np.log(x, dtype=float), 1.2e-7)
        peers = [({"ORT's built-in": runner(unary("Log"), [x])}, target)]
        if label == "1M":
            peers.append(({"NumPy": partial(np.log, x), "eager": tensor.log}, 2.5))
        compare(f"Log, {label}", model, [x], peers, two_threads=True)
    scaling("Log, 1M", model, [positive(2**20)], [positive(10 * 2**20)])

    model, x = unary("opferry.LeakyRelu"), rng.standard_normal(2**20, np.float32)
    built_in = runner(unary("LeakyRelu"), [x])
    np.testing.assert_array_equal(runner(model, [x])()[0], built_in()[0])
    compare("LeakyRelu, 1M", model, [x], [({"ORT's built-in": built_in}, 0.95)])
    scaling("LeakyRelu, 1M", model, [x], [np.tile(x, 10)])


def variance():
    for axis in (0, 1):
        example = [np.ones((5, 7), np.float32)]
        axes = (ANY_ROWS | ANY_COLUMNS,)
        stock, model = export_both(lambda x, axis=axis: x.var(axis), example, axes)
        for shape in ((1024, 1024), (16384, 64), (64, 16384), (262144, 4), (4096, 2048)):
            x = rng.normal(1e4, 1, shape).astype(np.float32)
            exact = x.var(axis, float, ddof=1)
            np.testing.assert_allclose(runner(model, [x])()[0], exact, rtol=1e-6)
            peers = [({"stock export": runner(stock, [x])}, 3)]
            compare(f"Variance, {shape[0]} x {shape[1]}, axis {axis}", model, [x], peers)
        x = rng.normal(1e4, 1, (1024, 1024)).astype(np.float32)
        scaling(f"Variance, axis {axis}", model, [x], [np.tile(x, (10, 1))])


def scatter():
    import torch_scatter

    def inputs(scale):
        edges, nodes = int(EDGES * scale), int(NODES * scale)
        source = rng.standard_normal((edges, FEATURES), np.float32)
        return [source, rng.integers(nodes, size=edges), np.empty(nodes, np.float32)]

    def function(source, index, nodes):
        return torch_scatter.scatter_max(source, index, 0, dim_size=nodes.shape[0])

    model = export_native(function, inputs(0.001), (ANY_ROWS,) * 3)
    arrays = inputs(1)
    tensors = list(map(torch.from_numpy, arrays))
    for result, expected in zip(runner(model, arrays)(), function(*tensors), strict=True):
        np.testing.assert_array_equal(result, expected)
    peers = [({"torch-scatter": lambda: function(*tensors)}, 10)]
    compare("scatter_max with arg", model, arrays, peers, two_threads=True)
    scaling("scatter_max with arg", model, arrays, inputs(10))


def layers():
    def graph(scale):
        edges, nodes = int(EDGES * scale), int(NODES * scale)
        x = rng.standard_normal((nodes, FEATURES), np.float32)
        # A CSR adjacency would merge repeated edges, and differs on loops.
        pairs = np.divmod(rng.choice(nodes * (nodes - 1), edges, replace=False), nodes - 1)
        return [x, np.stack([pairs[0], pairs[1] + (pairs[1] >= pairs[0])])]

    torch.manual_seed(0)
    arrays = graph(1)
    x, edge_list = map(torch.from_numpy, arrays)
    adjacency = to_torch_csr_tensor(edge_list.flip(0), size=(NODES, NODES))
    for work, layer, over_eager, over_stock in (
        ("SAGEConv max", SAGEConv(FEATURES, FEATURES, aggr="max"), 6, 35),
        ("SAGEConv mean", SAGEConv(FEATURES, FEATURES, aggr="mean"), 6, 35),
        ("GCNConv", GCNConv(FEATURES, FEATURES), 4, 15),
        ("GATConv", GATConv(FEATURES, FEATURES // 4, heads=4), None, None),
    ):
        example = layer, graph(0.003), (ANY_ROWS, ANY_COLUMNS)
        # The stock exporter refuses GATConv.
        stock, model = export_both(*example) if over_stock else (None, export_native(*example))
        eager = partial(layer, x, edge_list)
        strong = {
            "eager, edge list": eager,
            "torch.compile": partial(torch.compile(layer), x, edge_list),
            "eager, CSR adjacency": partial(layer, x, adjacency),
        }
        results = [runner(model, arrays)()[0], *(run() for run in strong.values())]
        peers = [(strong, 1.5), ({"eager, edge list": eager}, over_eager)]
        if stock:
            rewritten = runner(opferry.use_native_kernels(stock), arrays)
            results.append(rewritten()[0])
            peers.append(({"stock export": runner(stock, arrays)}, over_stock))
            peers.append(({"stock, rewritten": rewritten}, None))
        for result in results:
            np.testing.assert_allclose(result, eager(), rtol=1e-4, atol=1e-5)
        compare(work, model, arrays, peers, two_threads=True)
        scaling(work, model, arrays, graph(10))


def lone_rules(rows):
    """Yield a name, a signature, nodes and inputs for each kind of node that is rewritten."""
    yield "Log", "(float[N] x) => (float[N] y)", "y = Log(x)", [rng.random(rows, np.float32)]
    for op_type, name, columns, index_columns in (
        ("ScatterElements", "float", 1, 1),
        ("ScatterElements", "float", 64, 64),
        ("ScatterElements", "int64", 64, 64),
        ("ScatterND", "float", 1, 1),
        ("ScatterND", "float", 64, 1),
        ("ScatterND", "int64", 64, 1),
    ):
        updates = np.ones((rows, columns), np.float32 if name == "float" else np.int64)
        yield (
            f"{op_type}, {name}, rows of {columns}",
            f"({name}[N,F] x, int64[E,{index_columns}] i, {name}[E,F] u) => ({name}[N,F] y)",
            f'y = {op_type} <reduction = "add"> (x, i, u)',
            [updates[: rows // 8], rng.integers(rows // 8, size=(rows, index_columns)), updates],
        )
    for dtype, name in ((np.float32, "float"), (np.float64, "double")):
        yield (
            f"Variance, {name}, rows of 64",
            f"({name}[N,F] x) => ({name}[N,1] y)",
            "a = Constant <value_ints = [1]> () m = ReduceMean(x, a) d = Sub(x, m)"
            "s = Mul(d, d) y = ReduceMean(s, a)",
            [rng.standard_normal((rows, 64), dtype)],
        )
    # These rules need a native scatter in the model, so both sides get the same tiny one.
    picks, table = rng.integers(rows, size=rows), rng.random((rows, 64), np.float32)
    vector, column = table[:, 0], picks[:, None]
    for name, inputs, output, node, arrays in (
        ("elements", "float[N] x, int64[E] i", "float[E]", "Gather(x, i)", [vector, picks]),
        ("elements", "float[N] x, int64[E,1] i", "float[E]", "GatherND(x, i)", [vector, column]),
        (
            "rows of 64",
            "float[N,F] x, int64[E,1] i",
            "float[E,F]",
            "GatherND(x, i)",
            [table, column],
        ),
        (
            "rows of 4",
            "float[N,4] x, int64[E] i",
            "float[E,4]",
            "Gather(x, i)",
            [table[:, :4], picks],
        ),
        ("a mask", "bool[N] x", "int64[1,E]", "NonZero(x)", [picks > 0]),
    ):
        yield (
            f"{node.partition('(')[0]}, {name}",
            f"({inputs}, int64[1] k) => ({output} y, int64[1] z)",
            f'y = {node} z = opferry.Scatter <reduction = "sum"> (k, k, k)',
            [*map(np.ascontiguousarray, arrays), np.zeros(1, np.int64)],
        )


def rewrites():
    """Each kind of node that use_native_kernels changes, alone, where it has least to gain."""

    def gain(name, signature, nodes, arrays):
        model = parse(signature, nodes)
        changed = opferry.use_native_kernels(model)
        assert changed != model, name
        original, native = runner(model, arrays), runner(changed, arrays)
        np.testing.assert_allclose(native()[0], original()[0], 1e-5, 1e-6)
        ours, theirs = best_times(native, original)
        return f"{theirs / ours:.2f}"

    for small, large in zip(lone_rules(16), lone_rules(65536), strict=True):
        record("rewrites", small[0], gain(*small), gain(*large))


def main():
    sections = {
        f.__name__: f
        for f in (matrices, points, order, elementwise, variance, scatter, layers, rewrites)
    }
    chosen = [name for name in sys.argv[1:] if name != "--widest"]
    if not set(chosen) <= set(sections):
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)

    paths = ctypes.CDLL(opferry.library_path()).OpferrySimdPaths
    paths.restype = ctypes.c_char_p
    paths = paths().decode().split()
    if "avx512" in paths and "--widest" not in sys.argv and not AVX2.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | AVX2)
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    record("machine", "Processor", f"{name[1] if name else 'unknown'}, {os.cpu_count()} cores")
    record("machine", "SIMD path", os.environ.get("OPFERRY_SIMD", paths[0]))
    record("machine", "PyTorch's instructions", torch.backends.cpu.get_cpu_capability())
    versions = (f"{module.__name__} {module.__version__}" for module in (ort, torch, np))
    record("machine", "Versions", ", ".join(versions))
    for name in chosen or sections:
        sections[name]()
    if not sys.argv[1:]:
        write_tables()


if __name__ == "__main__":
    main()
