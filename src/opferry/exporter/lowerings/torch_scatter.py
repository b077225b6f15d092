"""Stand-ins for torch-scatter's operators, whose C++ cannot run on tensors without data."""

import functools

from opferry.exporter.lowerings._registry import stand_in
from opferry.exporter.scatter import scatter_extreme

stand_in("torch_scatter::scatter_max")(functools.partial(scatter_extreme, largest=True))
stand_in("torch_scatter::scatter_min")(functools.partial(scatter_extreme, largest=False))
