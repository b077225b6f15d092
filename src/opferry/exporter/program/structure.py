"""Cut a decomposed flat graph at its markers, into subgraphs that two kinds of node call."""

import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from opferry.compat import shapes
from opferry.compat.operators import short_name
from opferry.exporter.diagnostics import origin
from opferry.exporter.program import markers

_aten = torch.ops.aten
# Tracing may take a size from these: the offset of ``x[:, -1:]`` is the length less one.
_PLACES_IN_MEMORY = (_aten.sym_stride.int, _aten.sym_storage_offset.default)


def run_branch(condition: Any, then: GraphModule, otherwise: GraphModule, operands: Any) -> Any:
    return (then if condition else otherwise)(*operands)


def run_loop(going: Any, body: GraphModule, carried: Any, operands: Any) -> Any:
    while going:
        going, *carried = body(*carried, *operands)
    return carried


def structure(module: GraphModule) -> None:
    if any(node.target is markers.enter or _needs_formula(node) for node in module.graph.nodes):
        _Cutter(module).cut()
        module.delete_all_unused_submodules()
        module.recompile()


class _Cutter:
    def __init__(self, module: GraphModule) -> None:
        self.module, self.graph = module, module.graph
        self.region: dict[Node, int] = {}
        self.parent: dict[int, int] = {}
        self.last_of: dict[Node, Node] = {}  # By the carry.
        self.holders: dict[Any, list[tuple[Node, int | None]]] = {}  # Of each size, with the axis.
        self.copies: dict[tuple[Node, int], Node] = {}  # By the region that they were made for.
        current = 0
        for node in list(self.graph.nodes):
            if node.target is markers.enter:
                current = node.args[0]  # type: ignore[assignment]
                self.graph.erase_node(node)
            else:
                self.region[node] = current if node.op == "call_function" else 0
                self._note(node)

    def _note(self, node: Any) -> None:
        value = node.meta.get("val")
        if node.target is markers.join:
            self.parent[node.args[0]] = self.parent[node.args[0] + 1] = self.region[node]
        elif node.target is markers.last:
            self.parent[node.args[0]], self.last_of[node.args[3]] = self.region[node], node
        elif node.target is _aten.copy.default and _is_like(node, node.args[1]):
            # All of the old content is overwritten, so it need not be computed on this path.
            node.target, node.args = _aten.clone.default, (node.args[1],)
        if isinstance(value, torch.Tensor):
            self.tensor = value  # New ones are made like it.
        sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
        for axis, size in sizes:
            if isinstance(size, shapes.SYMBOLIC) and (axis is not None or not is_size(node)):
                self.holders.setdefault(shapes.expression(size), []).append((node, axis))

    def _outwards(self, region: int) -> Iterator[int]:
        yield region
        while region in self.parent:
            yield (region := self.parent[region])

    def cut(self) -> None:
        live = self._live()
        for node in reversed(self.graph.nodes):
            if node not in live and node.op != "placeholder":
                node.args, node.kwargs = (), {}
        for node in reversed(self.graph.nodes):
            if node not in live and node.op != "placeholder":
                self.graph.erase_node(node)
        blocks: dict[int, list[Node]] = {}
        for node in self.graph.nodes:
            if node.target in (markers.join, markers.last):
                blocks.setdefault(node.args[0], []).append(node)
        for block in sorted(blocks, reverse=True):
            (self._branch if blocks[block][0].target is markers.join else self._loop)(blocks[block])

    def _live(self) -> set[Node]:
        """The nodes that an output needs. On the way, each gets inputs that its region can see."""
        pending = [self.graph.output_node()]
        pending += self.graph.find_nodes(op="call_function", target=markers.keep)
        live = set(pending)
        while pending:
            node: Any = pending.pop()
            own, block = self.region[node], node.args and node.args[0]
            if node.target is markers.join:
                users: tuple[Any, ...] = (None, own, block, block + 1)
            elif node.target is markers.last:
                users = (None, own, block, block, block)
            elif node.target is markers.carry:
                users = (self.parent[own],)
            else:
                users = ()
                node.args, node.kwargs = self._seen_from((node.args, node.kwargs), own, node)
            if users:  # The size was for tracing alone.
                pairs = zip(node.args, users, strict=False)
                node.args = tuple(self._seen_from(each, user, node) for each, user in pairs)
            needed = {*node.all_input_nodes, self.last_of.get(node, node)} - live
            live |= needed
            pending += sorted(needed)  # So that each export gives the same file.
        return live

    def _seen_from(self, argument: Any, region: Any, user: Node) -> Any:
        """Tracing reuses a size or a view wherever it was first computed: compute it again."""

        def seen(node: Any) -> Any:
            # As an argument of a subgraph, a Python float would be rounded to float32.
            is_float = isinstance(node.meta.get("val"), torch.SymFloat) and node.op != "placeholder"
            around = [region] if is_float else [*self._outwards(region)]
            if _needs_formula(node) or (is_size(node) and self.region[node.args[0]] not in around):
                return self._size(node, region, user)
            if self.region[node] in around:
                return node
            if (copy := self.copies.get((node, region))) and copy < self._start_of(region, user):
                return copy
            if node.target is markers.join and _is_like(node, *node.args[2:4]):
                condition, *sides = self._seen_from(node.args[1:4], region, user)
                picking = self._flag(condition, region, user), *sides
                copy = self._add(_aten.where.self, picking, {}, region, user)
            elif node.target in (markers.join, markers.last, markers.carry):
                raise RuntimeError(f"The value {node.name} is used outside of its branch or loop.")
            else:
                args, kwargs = self._seen_from((node.args, node.kwargs), region, user)
                copy = self._add(node.target, args, kwargs, region, user)
            self.copies[node, region] = copy
            copy.meta = dict(node.meta)
            return copy

        return torch.fx.map_arg(argument, seen)

    def _add(self, target: Any, args: Any, kwargs: Any, region: int, user: Node) -> Node:
        with self.graph.inserting_before(self._start_of(region, user)):
            node = self.graph.call_function(target, args, kwargs)
        self.region[node] = region
        node.meta["nn_module_stack"] = user.meta.get("nn_module_stack", {})
        return node

    def _flag(self, condition: Any, region: int, user: Node) -> Node:
        """The condition as a tensor."""
        flag = self._add(
            _aten.scalar_tensor.default, (condition,), {"dtype": torch.bool}, region, user
        )
        flag.meta["val"] = self.tensor.new_empty((), dtype=torch.bool)
        return flag

    def _start_of(self, region: int, user: Node) -> Node:
        """A merge stands after its block, and what the block needs must stand before that."""
        if user.target not in (markers.join, markers.last):
            return user
        merges = self.graph.find_nodes(op="call_function", target=user.target)
        return next(each for each in merges if each.args and each.args[0] == user.args[0])

    def _size(self, asking: Node, region: int, user: Node) -> Any:
        size = shapes.expression(asking.meta["val"])
        around, start = set(self._outwards(region)), self._start_of(region, user)

        def add(target: Any, *args: Any) -> Node:
            node = self._add(target, args, {}, region, user)
            node.meta["val"] = target(*torch.fx.map_arg(args, lambda each: each.meta["val"]))
            return node

        def held(formula: Any) -> Any:
            for node, axis in self.holders.get(formula, ()):
                if self.region[node] in around and node < start:
                    return node if axis is None else add(_aten.sym_size.int, node, axis)
            return None

        if not size.free_symbols:
            return int(size)
        values = {symbol: held(symbol) for symbol in size.free_symbols}
        is_computable = None not in values.values()
        is_short = all(isinstance(each, shapes.DIVISIONS) for each in size.atoms(sympy.Function))
        if not (is_computable and is_short and _needs_formula(asking)) and (found := held(size)):
            return found
        if not is_computable:
            raise RuntimeError(f"The size {size} is used outside of its branch or loop.")

        class Tracer(torch.fx.proxy.TracerBase):
            graph = self.graph

            def create_node(
                self, kind: str, target: Any, args: Any, *more: Any, **named: Any
            ) -> Node:  # type: ignore[override]
                return add(target, *args)

        tracer = Tracer()
        proxies = {symbol: torch.fx.Proxy(node, tracer) for symbol, node in values.items()}
        return shapes.interpret(size, proxies).node

    def _nodes_in(self, region: int) -> list[Node]:
        return [node for node in self.graph.nodes if self.region[node] == region]

    def _operands(self, nodes: Sequence[Node], results: Any) -> list[Node]:
        used = [source for node in nodes for source in node.all_input_nodes]
        used += [result for result in results if isinstance(result, Node)]
        inner = set(nodes)
        return [n for n in dict.fromkeys(used) if n not in inner and n.op != "get_attr"]

    def _subgraph(self, nodes: list[Node], inputs: list[Node], results: Any, place: Node) -> Node:
        graph, copies = Graph(), {}
        for node in inputs:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["val"] = node.meta["val"]

        def copied(node: Node) -> Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copied)
            return copies[node]

        for node in nodes:
            copied(node)
        graph.output(tuple(map(copied, results)))
        name = f"region_{self.region[results[0]]}_{len(self.region)}"
        self.module.add_submodule(name, GraphModule(self.module, graph))
        with self.graph.inserting_before(place):
            attribute = self.graph.get_attr(name)
        self.region[attribute] = self.region[place]
        return attribute

    def _call(self, name: str, target: Any, args: Any, merges: list[Node], old: list[Node]) -> None:
        with self.graph.inserting_before(merges[0]):
            call = self.graph.call_function(target, args, name=name)
        self.region[call] = self.region[merges[0]]
        call.meta["nn_module_stack"] = merges[0].meta.get("nn_module_stack", {})
        call.meta["val"] = [merge.meta["val"] for merge in merges]
        called = origin.Origin(name, origin.origin_of(merges[0]).source)
        origin.tag(call, called)
        for place, merge in enumerate(merges):
            merge.target, merge.args = operator.getitem, (call, place)
            origin.tag(merge, called)
        for node in reversed(old):
            self.graph.erase_node(node)

    def _branch(self, joins: list[Any]) -> None:
        block, condition = joins[0].args[:2]
        sides = [(self._nodes_in(block + k), [join.args[2 + k] for join in joins]) for k in (0, 1)]
        both = sorted(sides[0][0] + sides[1][0])
        is_same = _outline(*sides[0]) == _outline(*sides[1])
        if is_same or all(map(_is_trivial, both)):
            return self._fold(joins, both, sides[1][0] * is_same)
        operands = list(dict.fromkeys(n for side in sides for n in self._operands(*side)))
        graphs = [self._subgraph(nodes, operands, results, joins[0]) for nodes, results in sides]
        self._call("branch", run_branch, (condition, *graphs, operands), joins, both)

    def _fold(self, joins: list[Any], nodes: list[Node], repeated: list[Node]) -> None:
        """Do without an ``If``: the second side repeats the first, or both only pick numbers."""
        region = self.region[joins[0]]
        self.region |= dict.fromkeys(nodes, region)
        for join in joins:
            _, condition, then, otherwise = join.args
            join.target, join.args = _aten.clone.default, (then,)
            if not repeated:
                flag = self._flag(condition, region, join)
                join.target, join.args = _aten.where.self, (flag, then, otherwise)
        for node in reversed(repeated):
            self.graph.erase_node(node)

    def _loop(self, lasts: list[Any]) -> None:
        block, start, again = lasts[0].args[:3]
        carries = [last.args[3] for last in lasts]
        going = self._flag(again, block, lasts[0])
        old = self._nodes_in(block)
        nodes = [node for node in old if node.target is not markers.carry]
        results = [going, *(last.args[4] for last in lasts)]
        operands = [node for node in self._operands(nodes, results) if node not in carries]
        body = self._subgraph(nodes, [*carries, *operands], results, lasts[0])
        firsts = [carry.args[0] for carry in carries]
        self._call("loop", run_loop, (start, body, firsts, operands), lasts, old)


def is_size(node: Node) -> bool:
    """Whether the node measures a tensor, and reads none of its values."""
    return node.target in (_aten.sym_size.int, _aten.sym_numel.default, *_PLACES_IN_MEMORY)


def _needs_formula(node: Node) -> bool:
    """ONNX has no strides, and a runtime cannot fuse a convolution whose result is measured."""
    is_side = node.target is _aten.sym_size.int and node.args[1] in (2, 3, 4)
    is_of_layer = is_side and re.search("conv|pool", short_name(node.all_input_nodes[0].target))
    return bool(is_of_layer) or node.target in _PLACES_IN_MEMORY


def _is_like(*nodes: Node) -> bool:
    """Whether the tensors have one type and one size."""
    tensors = (node.meta["val"] for node in nodes)
    return len({(x.dtype, *map(shapes.expression, x.shape)) for x in tensors}) == 1


def _is_trivial(node: Node) -> bool:
    """Whether the node only hands on one number, which cannot fail."""
    return (
        node.target in (_aten.clone.default, _aten.scalar_tensor.default)
        and not node.meta["val"].dim()
    )


def _outline(nodes: list[Node], results: list[Node]) -> list[object]:
    """Equal for two lists of nodes that make the same calls on the same outer values."""
    places = {node: place for place, node in enumerate(nodes)}

    def spelled(arguments: Any) -> str:
        return repr(torch.fx.map_arg(arguments, lambda node: (places.get(node, node.name),)))

    return [*((node.target, spelled((node.args, node.kwargs))) for node in nodes), spelled(results)]
