"""Which passes run, and in which order."""

from onnx_ir import passes
from onnx_ir.passes import common

from opferry.exporter.passes.conditions import EnforceRequirements
from opferry.exporter.passes.double_constants import HideFloat64Nodes
from opferry.exporter.passes.empty_results import FoldEmptyResults
from opferry.exporter.passes.fourier import MendFourierTransforms
from opferry.exporter.passes.guards import DropGuards, PlaceGuards
from opferry.exporter.passes.joined_heads import ScaleJoinedHeads
from opferry.exporter.passes.missing_types import WidenMissingTypes
from opferry.exporter.passes.negative_groups import RefuseNegativeGroups
from opferry.exporter.passes.old_opsets import LowerOpset
from opferry.exporter.passes.optimize import ConvertOpset, NameSubgraphsApart, Optimize, UseNative
from opferry.exporter.passes.random_streams import SeparateRandomStreams
from opferry.exporter.passes.scalar_axes import DropScalarAxes
from opferry.exporter.passes.scatter_elements import MendScatterElements
from opferry.exporter.passes.scatter_nd import SerialiseScatterND
from opferry.exporter.passes.scatter_room import MakeRoomForUpdates
from opferry.exporter.passes.small_sigmoid import SpellOutSmallSigmoids
from opferry.exporter.request.options import Request
from opferry.graph.builder import OPSET


def passes_for(request: Request) -> list[passes.PassBase]:
    inference = common.ShapeInferencePass(strict_mode=False, data_prop=False)
    lower = LowerOpset(request.opset, or_later=not request.options["dynamo"])
    return [
        common.InlinePass(),
        common.NameFixPass(),
        ConvertOpset(max(request.opset, OPSET)),
        Optimize() if request.options["optimize"] else inference,
        FoldEmptyResults(),
        DropScalarAxes(),
        ScaleJoinedHeads(),
        SeparateRandomStreams(),
        RefuseNegativeGroups(is_wanted=request.exact),
        SerialiseScatterND(),
        MendScatterElements(),  # The pass before it makes such nodes.
        SpellOutSmallSigmoids(),  # Before the casts of the next passes lengthen its search.
        MendFourierTransforms(),
        PlaceGuards() if request.exact else DropGuards(),
        WidenMissingTypes(),  # Late, so that the other passes may use any type.
        HideFloat64Nodes(),  # After every pass that makes float64 nodes.
        EnforceRequirements(),  # After the optimiser, which would see that it changes nothing.
        common.RemoveUnusedNodesPass(),
        # Last, since it keeps what a graph computes in ORT, with any fault not yet mended.
        *([common.NameFixPass(), UseNative()] if request.native else [MakeRoomForUpdates()]),
        common.RemoveUnusedNodesPass(),
        common.NameFixPass(),
        NameSubgraphsApart(),
        *([lower] if request.opset < OPSET else []),
    ]
