"""The steps that ``torch.onnx`` takes between capture and translation."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import _meta_registrations
from torch._decomp import decomposition_table
from torch._export import config as export_config
from torch._export import utils as export_utils
from torch._library import simple_registry
from torch.onnx._internal.exporter import _decomp, _fx_passes

from opferry.compat import messages
from opferry.compat.operators import OpOverload, call_nodes
from opferry.compat.patching import patched

translated_by = _decomp.get_onnx_implemented_overloads
decompositions_down_to = _decomp.create_onnx_friendly_decomposition_table


def pytorchs_decomposition(operator: OpOverload) -> Callable[..., Any]:
    """From its table, or else in C++: ``operator.decompose`` is switched off during an export."""
    composite = functools.partial(operator._op_dk, torch.DispatchKey.CompositeImplicitAutograd)
    return decomposition_table.get(operator, composite)


@contextlib.contextmanager
def listing_operators_once() -> Iterator[None]:
    """PyTorch lists its C++ operators again for each namespace, which is half of a small export."""
    once = functools.cache(export_utils._materialize_cpp_cia_ops)
    with patched(export_utils, "_materialize_cpp_cia_ops", once):
        yield


def _pooled_length(
    length: int, kernel: int, left: int, right: int, stride: int, dilation: int, ceil_mode: bool
) -> int:
    """PyTorch asks whether the last window starts in the padding. This formula need not."""
    spare = right - dilation * (kernel - 1)
    spare = torch.sym_min(spare + stride - 1, 0) if ceil_mode else spare
    return (length + left + spare - 1) // stride + 1


@contextlib.contextmanager
def without_wrong_shapes() -> Iterator[None]:
    """Tracing finds dynamic shapes by this table, whose ``nll_loss`` always gives a scalar."""
    operator: Any = torch.ops.aten.nll_loss.default
    taken = {operator: decomposition_table.pop(operator)} if operator in decomposition_table else {}
    try:
        with patched(_meta_registrations, "pooling_output_shape_pad_lr", _pooled_length):
            yield
    finally:
        decomposition_table.update(taken)


def run_decompositions(
    program: torch.export.ExportedProgram, table: dict[Any, Callable[..., Any]]
) -> torch.export.ExportedProgram:
    """Attention may come out with other strides than in capture, so that a view of it must copy."""
    try:
        return program.run_decompositions(table)
    except (ValueError, RuntimeError) as error:
        if not messages.says(error, messages.NO_VIEW):
            raise
    aten: Any = torch.ops.aten
    copying = {aten.view.default: aten.reshape, aten.view_as.default: aten.reshape_as}
    with contextlib.ExitStack() as stack:
        for node in (each for each in call_nodes(program) if each.target in copying):
            stack.callback(setattr, node, "target", node.target)
            node.target = copying[node.target].default
        return program.run_decompositions(table)


def decomposed(
    captured: torch.export.ExportedProgram, table: dict[Any, Callable[..., Any]]
) -> torch.export.ExportedProgram:
    """The program without writes in place, mixed types or assertions."""
    # As an effect it would bypass the table.
    effect = simple_registry.singleton.find("aten::_linalg_check_errors").effect
    # The first form of auto_functionalized names an operator's arguments as its schema does.
    plain_mutation = export_config.patch(enable_auto_functionalized_v2_for_export=False)
    with plain_mutation, patched(effect, "_effect", None):
        program = run_decompositions(captured, table)
        # The cast that this may put after a result is lost unless the signature follows it.
        with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
            _fx_passes.insert_type_promotion_nodes(program.graph_module)
        _fx_passes.remove_assertion_nodes(program.graph_module)
    return program
