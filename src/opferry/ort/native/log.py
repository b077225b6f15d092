"""A float32 ``Log`` becomes the native one. For float64, ORT's own is as fast."""

import onnx_ir as ir

from opferry.graph.editing import inputs_of
from opferry.ort.native.matching import DOMAIN, insert, replace


def rewrite(node: ir.Node) -> bool:
    (x,) = inputs_of(node, 1)
    if x.dtype != ir.DataType.FLOAT:
        return False
    replace(node, insert(node, "Log", x, domain=DOMAIN))
    return True
