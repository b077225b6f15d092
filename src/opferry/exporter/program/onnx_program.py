"""The exported program."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.export.graph_signature import ConstantArgument

from opferry.compat.translation import OpenProgram
from opferry.exporter.request.options import Inputs, flat_inputs
from opferry.exporter.request.structures import register_dataclasses
from opferry.graph.writing import Destination, write_model
from opferry.ort.session import InferenceSession
from opferry.ort.torch_fallback import node_format

# In a model's metadata: it was exported for opferry.InferenceSession, not for plain ORT.
FALLBACK_KEY = "opferry.fallback"
# In a node's metadata: a symbolic function made it, in a domain that another runtime may know.
FOREIGN_KEY = "opferry.foreign"
# An output during the passes: a zero that comes after every check that the model makes.
TOKEN = "opferry.token"


def has_domain(model: ir.Model, domain: str) -> bool:
    return any(node.domain == domain for node in model.graph.all_nodes())


def needs_python(model: ir.Model) -> bool:
    return FALLBACK_KEY in model.metadata_props or has_domain(model, node_format.DOMAIN)


def carried(
    leaves: list[Any], specs: Sequence[Any], count: int, tensor: type = torch.Tensor
) -> list[Any]:
    """Drop the leaves that export made constant: by its record, or else all but the tensors."""
    specs = [spec for spec in specs if spec.kind.name in ("USER_INPUT", "USER_OUTPUT")]
    if specs and len(specs) == len(leaves):
        pairs = zip(leaves, specs, strict=True)
        return [leaf for leaf, spec in pairs if not isinstance(spec.arg, ConstantArgument)]
    tensors = [leaf for leaf in leaves if isinstance(leaf, tensor)]
    numbers = [leaf for leaf in leaves if isinstance(leaf, (tensor, int, float))]
    return numbers if len(numbers) == count else tensors


class Program(OpenProgram):
    """An ``ONNXProgram`` that is called as its model is, even with native or fallback nodes."""

    exported_program: torch.export.ExportedProgram

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        register_dataclasses((args, kwargs))
        leaves = flat_inputs(Inputs(args, kwargs), self.exported_program)
        count = len(self.model.graph.inputs)
        if len(leaves) > count and self.exported_program is not None:
            leaves = carried(leaves, self.exported_program.graph_signature.input_specs, count)
        return super().__call__(*leaves)

    def save(
        self,
        destination: Destination,
        *,
        include_initializers: bool = True,
        keep_initializers_as_inputs: bool = False,
        external_data: bool | None = None,
    ) -> None:
        """As ``ONNXProgram.save``, but a failure leaves the old model or the new one."""
        model = self.model.clone()
        weights = list(model.graph.initializers.values())
        if keep_initializers_as_inputs:
            model.graph.inputs.extend(value for value in weights if not value.is_graph_input())
        if not include_initializers:
            model.graph.initializers.clear()
        write_model(model, destination, bool(external_data))

    def optimize(self) -> None:
        """Do nothing: ``export`` optimises, and without the stock rules that change results."""

    def initialize_inference_session(self, initializer: Any = None) -> None:
        if initializer is not None:
            super().initialize_inference_session(initializer)
        elif needs_python(self.model) or has_domain(self.model, "opferry"):
            self.use_session(InferenceSession(self, allow_torch=True))
        else:
            super().initialize_inference_session()
