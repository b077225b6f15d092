"""Draw ONNX graphs: Graphviz lays them out, and matplotlib paints them."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import onnx
import pygraphviz
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch, Patch
from matplotlib.path import Path

from opferry.graph.loading import all_nodes, load_model

_COLOURS = {"input or output": "#e4e4e4", "standard node": "#cfe3f7", "custom node": "#ffd9a8"}
_POINTS = 72  # An inch, in the units of a layout.
_FONT_SIZE = 9


def draw_graphs(models: Mapping[str, Any], *, title: str = "") -> None:
    """Draw models side by side, each under its key. Constants are left out.

    It returns nothing, and leaves a new matplotlib figure for ``plt.show()``.
    """
    layouts = [_lay_out(load_model(model).graph) for model in models.values()]
    sizes = np.array([layout.graph_attr["bb"].split(",")[2:] for layout in layouts], float)
    widths = np.maximum(sizes[:, 0] + 20, [7.0 * len(label) for label in models])
    height = sizes[:, 1].max() + 10
    width = max(widths.sum(), 6 * _POINTS)
    widths *= width / widths.sum()
    above, below = (52 if title else 28), 30
    figure = plt.figure(figsize=(width / _POINTS, (height + above + below) / _POINTS))
    total, left = height + above + below, 0.0
    for label, layout, size, room in zip(models, layouts, sizes, widths, strict=True):
        axes = figure.add_axes((left / width, below / total, room / width, height / total))
        axes.set(xlim=((size[0] - room) / 2, (size[0] + room) / 2))
        axes.set(ylim=(size[1] + 5 - height, size[1] + 5))
        axes.set_title(label, fontsize=10, parse_math=False)
        _paint(axes, layout)
        left += room
    used = {node.attr["kind"] for layout in layouts for node in layout.nodes()}
    handles = [Patch(color=colour, label=kind) for kind, colour in _COLOURS.items() if kind in used]
    figure.legend(handles=handles, loc="lower center", ncols=3, frameon=False, fontsize=_FONT_SIZE)
    figure.suptitle(title, y=1 - 6 / total, parse_math=False)


def _lay_out(graph: onnx.GraphProto) -> pygraphviz.AGraph:
    layout = pygraphviz.AGraph(directed=True, ranksep=0.2, nodesep=0.15)
    layout.node_attr.update(shape="box", fixedsize="true", height=0.25, label="")
    layout.edge_attr.update(arrowsize=0.5)
    producers: dict[str, str] = {}

    def add(text: str, kind: str, inputs: Any, outputs: Any) -> None:
        key = f"n{len(layout)}"
        layout.add_node(key, text=text, kind=kind, width=(5.6 * len(text) + 14) / _POINTS)
        layout.add_edges_from((producers[name], key) for name in inputs if name in producers)
        producers.update(dict.fromkeys(filter(None, outputs), key))

    constants = {tensor.name for tensor in graph.initializer}
    for value in graph.input:
        if value.name not in constants:
            add(value.name, "input or output", (), [value.name])
    for node in graph.node:
        reads = [name for each in all_nodes([node]) for name in each.input]  # In subgraphs too.
        if node.domain not in ("", "ai.onnx"):
            add(f"{node.domain}::{node.op_type}", "custom node", reads, node.output)
        elif node.op_type != "Constant":
            add(node.op_type, "standard node", reads, node.output)
    for value in graph.output:
        add(value.name, "input or output", [value.name], ())
    layout.layout("dot")
    return layout


def _paint(axes: Axes, layout: pygraphviz.AGraph) -> None:
    axes.set_axis_off()
    for edge in layout.edges():
        # Graphviz writes the arrow's tip first, then the control points of cubic curves.
        tip, *curve = (point.split(",")[-2:] for point in edge.attr["pos"].split())
        codes = [Path.MOVETO, *[Path.CURVE4] * (len(curve) - 1), Path.LINETO]
        path = Path(np.array([*curve, tip], float), codes)
        axes.add_patch(FancyArrowPatch(path=path, arrowstyle="->", mutation_scale=7, color="0.4"))
    for node in layout.nodes():
        x, y = map(float, node.attr["pos"].split(","))
        width, height = (float(node.attr[key]) * _POINTS for key in ("width", "height"))
        corner, colour = (x - width / 2, y - height / 2), _COLOURS[node.attr["kind"]]
        style = "round,pad=0,rounding_size=4"
        axes.add_patch(
            FancyBboxPatch(corner, width, height, style, facecolor=colour, edgecolor="0.5")
        )
        text = node.attr["text"]
        axes.text(x, y, text, ha="center", va="center", fontsize=_FONT_SIZE, parse_math=False)
