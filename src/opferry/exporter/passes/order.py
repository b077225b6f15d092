"""Which passes run, and in which order."""

from functools import partial
from typing import Any

from onnx_ir.passes import common

from opferry.compat.optimizer import optimize_soundly
from opferry.exporter.passes import conditions, degenerate_shapes, guards, opsets, scatters
from opferry.exporter.passes import runtime_optimisers as for_optimisers
from opferry.exporter.passes.collecting_loops import collect_in_scan_outputs, count_every_loop
from opferry.exporter.passes.fourier import mend_fourier_transforms
from opferry.exporter.passes.missing_types import widen_missing_types
from opferry.exporter.passes.naming import keep_only_module_names
from opferry.exporter.passes.old_opsets import lower_opset
from opferry.exporter.passes.random_streams import separate_random_streams
from opferry.exporter.passes.small_sigmoid import spell_out_small_sigmoids
from opferry.exporter.passes.special_values import guard_max_pools, keep_negative_zeros
from opferry.exporter.request.options import Request
from opferry.graph.editing import Pass, name_subgraphs_apart
from opferry.ort.native.rewrite import rewrite_to_native
from opferry.ort.types import infer_shapes


def passes_for(request: Request) -> list[Pass]:
    opset: dict[str, Any] = {"opset": request.opset, "or_later": not request.options["dynamo"]}
    exact, native = request.exact, request.native
    ordered = [
        common.InlinePass(),
        common.NameFixPass(),
        partial(opsets.convert_opset, **opset),
        optimize_soundly if request.options["optimize"] else infer_shapes,
        common.OutputFixPass(),  # Each output needs a value of its own, to carry its name.
        degenerate_shapes.fold_empty_results,
        degenerate_shapes.drop_scalar_axes,
        for_optimisers.scale_joined_heads,
        partial(collect_in_scan_outputs, opset=request.opset),
        count_every_loop,
        conditions.compare_sizes_by_order,
        separate_random_streams,
        exact and scatters.refuse_negative_groups,
        scatters.serialise_scatter_nd,
        scatters.mend_scatter_elements,  # The pass before it makes such nodes.
        spell_out_small_sigmoids,  # Before the casts of the next passes lengthen its search.
        mend_fourier_transforms,
        guards.place_guards if exact else guards.drop_guards,
        *[keep_negative_zeros, guard_max_pools, for_optimisers.make_weights_unsigned] * exact,
        name_subgraphs_apart,  # The next pass infers shapes, which goes by the values' names.
        widen_missing_types,  # Late, so that the other passes may use any type.
        for_optimisers.cast_before_transpose,  # The pass before it makes such nodes.
        for_optimisers.hide_float64_nodes,  # After every pass that makes float64 nodes.
        conditions.enforce_requirements,  # After the optimiser, which would remove its nodes.
        common.RemoveUnusedNodesPass(),
        native and common.NameFixPass(),
        # Last, since it keeps what a graph computes in ORT, with any fault not yet mended.
        rewrite_to_native if native else scatters.make_room_for_updates,
        common.RemoveUnusedNodesPass(),
        common.NameFixPass(),
        name_subgraphs_apart,
        partial(lower_opset, **opset),
        keep_only_module_names,  # After every pass that makes nodes or asks where one comes from.
    ]
    return [each for each in ordered if callable(each)]
