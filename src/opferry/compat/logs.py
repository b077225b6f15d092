"""Noise in the stock exporter's logs. This module does not import torch."""

import functools
import logging


@functools.cache
def hide_missing_torchvision() -> None:
    """The registry warns about each torchvision operator when that package is absent."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    logger.addFilter(lambda record: "torchvision" not in record.getMessage())


@functools.cache
def hide_constant_outputs() -> None:
    """The optimiser warns about each constant that a side of an ``If`` returns."""
    logger = logging.getLogger("onnx_ir.passes.common.initializer_deduplication")
    logger.addFilter(lambda record: "graph input or output" not in record.getMessage())
