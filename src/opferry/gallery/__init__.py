"""Figures, timing and error display that the tutorials share. Needs the ``tutorials`` extra.

Importing it hides two messages that ``torch.onnx.export`` prints about itself on every call.
"""

from opferry.gallery.errors import expect_error, hide_stock_noise
from opferry.gallery.graphs import draw_graphs
from opferry.gallery.plots import compare, plot_errors, plot_speed, time_calls

__all__ = ["compare", "draw_graphs", "expect_error", "plot_errors", "plot_speed", "time_calls"]

hide_stock_noise()
