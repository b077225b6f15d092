"""Which passes run, and in which order."""

from onnx_ir import passes
from onnx_ir.passes import common

from opferry.exporter.passes.collecting_loops import CollectInScanOutputs
from opferry.exporter.passes.conditions import CompareSizesByOrder, EnforceRequirements
from opferry.exporter.passes.degenerate_shapes import DropScalarAxes, FoldEmptyResults
from opferry.exporter.passes.fourier import MendFourierTransforms
from opferry.exporter.passes.guards import DropGuards, PlaceGuards
from opferry.exporter.passes.missing_types import WidenMissingTypes
from opferry.exporter.passes.naming import KeepOnlyModuleNames
from opferry.exporter.passes.old_opsets import LowerOpset
from opferry.exporter.passes.optimize import ConvertOpset, CountEveryLoop, Optimize, UseNative
from opferry.exporter.passes.random_streams import SeparateRandomStreams
from opferry.exporter.passes.runtime_optimisers import (
    CastBeforeTranspose,
    HideFloat64Nodes,
    MakeWeightsUnsigned,
    ScaleJoinedHeads,
)
from opferry.exporter.passes.scatters import (
    MakeRoomForUpdates,
    MendScatterElements,
    RefuseNegativeGroups,
    SerialiseScatterND,
)
from opferry.exporter.passes.small_sigmoid import SpellOutSmallSigmoids
from opferry.exporter.passes.special_values import GuardMaxPools, KeepNegativeZeros
from opferry.exporter.request.options import Request
from opferry.graph.builder import OPSET
from opferry.graph.editing import NameSubgraphsApart


def passes_for(request: Request) -> list[passes.PassBase]:
    inference = common.ShapeInferencePass(strict_mode=False, data_prop=False)
    or_later = not request.options["dynamo"]
    return [
        common.InlinePass(),
        common.NameFixPass(),
        ConvertOpset(request.opset, or_later),
        Optimize() if request.options["optimize"] else inference,
        common.OutputFixPass(),  # Each output needs a value of its own, to carry its name.
        FoldEmptyResults(),
        DropScalarAxes(),
        ScaleJoinedHeads(),
        CollectInScanOutputs(request.opset),
        CountEveryLoop(),
        CompareSizesByOrder(),
        SeparateRandomStreams(),
        *([RefuseNegativeGroups()] if request.exact else []),
        SerialiseScatterND(),
        MendScatterElements(),  # The pass before it makes such nodes.
        SpellOutSmallSigmoids(),  # Before the casts of the next passes lengthen its search.
        MendFourierTransforms(),
        PlaceGuards() if request.exact else DropGuards(),
        *([KeepNegativeZeros(), GuardMaxPools(), MakeWeightsUnsigned()] if request.exact else []),
        NameSubgraphsApart(),  # The next pass infers shapes, which goes by the values' names.
        WidenMissingTypes(),  # Late, so that the other passes may use any type.
        CastBeforeTranspose(),  # The pass before it makes such nodes.
        HideFloat64Nodes(),  # After every pass that makes float64 nodes.
        EnforceRequirements(),  # After the optimiser, which would see that it changes nothing.
        common.RemoveUnusedNodesPass(),
        # Last, since it keeps what a graph computes in ORT, with any fault not yet mended.
        *([common.NameFixPass(), UseNative()] if request.native else [MakeRoomForUpdates()]),
        common.RemoveUnusedNodesPass(),
        common.NameFixPass(),
        NameSubgraphsApart(),
        *([LowerOpset(request.opset, or_later)] if request.opset < OPSET else []),
        KeepOnlyModuleNames(),  # After every pass that makes nodes or asks where one comes from.
    ]
