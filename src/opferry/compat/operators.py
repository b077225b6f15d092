"""PyTorch's operators, their schemas and their registrations."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._library import custom_ops, effects, simple_registry
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils import _pytree as pytree

__all__ = ["OpOverload", "OpOverloadPacket", "pytree"]

#: Tell capture that a condition on sizes holds.
assume: Callable[..., None] = torch._check
#: By the id of a function that asserts something, the place of the claim among its arguments.
ASSERTIONS = {
    **dict.fromkeys(map(id, (torch._assert, torch._assert_async, torch._assert_scalar)), 0),
    **dict.fromkeys(map(id, (torch._check, torch._check_index, torch._check_value)), 0),
    **dict.fromkeys(map(id, (torch._check_type, torch._check_tensor_all)), 0),
    **dict.fromkeys(map(id, (torch._check_with, torch._check_tensor_all_with)), 1),
}
native_batch_norm_legit = torch._native_batch_norm_legit
sym_sqrt = torch._sym_sqrt  # type: ignore[attr-defined]
DropoutLayer = torch.nn.modules.dropout._DropoutNd


def schema(operator: OpOverload) -> Any:
    return operator._schema


def qualified_name(operator: OpOverload | OpOverloadPacket) -> str:
    """Such as ``aten::add``."""
    if isinstance(operator, OpOverload):
        return schema(operator).name
    return operator._qualified_op_name


def short_name(target: Any) -> str:
    """Such as ``add``, or nothing if the target is no operator."""
    return target._opname if isinstance(target, OpOverload) else ""


def overload_name(operator: OpOverload) -> str:
    return operator._overloadname


def is_dispatched(name: str) -> bool:
    return torch._C._dispatch_has_kernel(name)


def has_fake_kernel(name: str) -> bool:
    return simple_registry.singleton.find(name).fake_impl.kernel is not None


def has_effect(operator: OpOverload) -> bool:
    entry = simple_registry.singleton.find(operator._name)
    return isinstance(entry.effect.effect, effects.EffectType)


def defining_module(operator: OpOverload) -> str | None:
    """The module of the function, if ``torch.library.custom_op`` made the operator of one."""
    definition = custom_ops.OPDEFS.get(operator._name)
    return definition and (getattr(definition._init_fn, "__module__", None) or "")


def defining_file(name: str) -> str:
    found = re.search(r"^debug: registered at (.*)", torch._C._dispatch_dump(name), re.MULTILINE)
    return found[1] if found else ""


def draws_at_random(node: torch.fx.Node) -> bool:
    """Whether the call draws random numbers. Dropout has the tag even where it is off."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = arguments_of(node)
    switches = [given.get(name, True) for name in ("train", "training", "dropout_p", "dropout")]
    return all(switches) and node.target.namespace != "opferry"  # type: ignore[union-attr]


def call_nodes(program: torch.export.ExportedProgram) -> Iterator[torch.fx.Node]:
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from (node for node in module.graph.nodes if node.op == "call_function")


def arguments_of(node: Any) -> dict[str, Any]:
    """Every argument of a node's operator by its name, defaults filled in."""
    defaults = {each.name: each.default_value for each in schema(node.target).arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)
