"""The steps that ``torch.onnx`` takes between capture and translation."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table as pytorch_decompositions
from torch._export import config as export_config
from torch._library import simple_registry
from torch.onnx._internal.exporter import _decomp, _fx_passes

from opferry.compat.patching import patched

__all__ = ["pytorch_decompositions"]

translated_by = _decomp.get_onnx_implemented_overloads
decompositions_down_to = _decomp.create_onnx_friendly_decomposition_table


def decomposed(
    captured: torch.export.ExportedProgram, table: dict[Any, Callable[..., Any]]
) -> torch.export.ExportedProgram:
    """The program without writes in place, mixed types or assertions."""
    # As an effect it would bypass the table.
    effect = simple_registry.singleton.find("aten::_linalg_check_errors").effect
    # The first form of auto_functionalized names an operator's arguments as its schema does.
    plain_mutation = export_config.patch(enable_auto_functionalized_v2_for_export=False)
    with plain_mutation, patched(effect, "_effect", None):
        program = captured.run_decompositions(table)
        # The cast that this may put after a result is lost unless the signature follows it.
        with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
            _fx_passes.insert_type_promotion_nodes(program.graph_module)
        _fx_passes.remove_assertion_nodes(program.graph_module)
    return program
