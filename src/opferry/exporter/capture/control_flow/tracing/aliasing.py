"""Which nodes of a graph that is being traced share memory, and which write to it."""

import operator
from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from opferry.compat.operators import OpOverload, pytree, schema
from opferry.compat.proxies import share_memory
from opferry.compat.shapes import expression


def written_by(target: Any, args: Any, kwargs: Any) -> Iterator[Node]:
    if isinstance(target, OpOverload) and schema(target).is_mutable:
        for place, argument in enumerate(schema(target).arguments):
            if argument.alias_info and argument.alias_info.is_write:
                value = args[place] if place < len(args) else kwargs.get(argument.name)
                yield from (leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Node))


def writes(node: Node) -> list[Node]:
    """The arguments that the node writes to."""
    return list(written_by(node.target, node.args, node.kwargs))


def is_same_view(a: Any, b: Any) -> bool:
    def layout(x: Any) -> list[Any]:
        return [x.dtype, *map(expression, (*x.shape, *x.stride(), x.storage_offset()))]

    return share_memory(a, b) and layout(a) == layout(b)


def owner_of(node: Node) -> Node:
    """The node that made the memory of which this one is a view."""
    while node.op == "call_function" and node.all_input_nodes:
        call = node.all_input_nodes[0] if node.target is operator.getitem else node
        source = next(iter(writes(call)), None)
        if source is None and call.all_input_nodes:
            source = call.all_input_nodes[0]
            is_view = source.op == "get_attr" and getattr(call.target, "is_view", False)
            if not is_view and not share_memory(node.meta.get("val"), source.meta.get("val")):
                break
        if source is None:
            break
        node = source
    if node.op == "get_attr":  # Each use of a constant reads it anew.
        return next(n for n in node.graph.find_nodes(op="get_attr") if n.target == node.target)
    return node
