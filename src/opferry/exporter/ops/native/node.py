"""A node of the plugin's domain. docs/format.rst specifies the operators."""

import functools
from collections.abc import Sequence

import onnx_ir as ir

from opferry.exporter.registry import translation
from opferry.graph.builder import Traced, emit

natively = functools.partial(translation, native=True)


def native(
    op_type: str,
    inputs: Sequence[Traced | None],
    results: Sequence[ir.DataType | None],
    **attributes: object,
) -> list[Traced]:
    flags = {name: int(value) for name, value in attributes.items() if isinstance(value, bool)}
    return emit(op_type, inputs, attributes | flags, results, "opferry")
