"""The tracer of ``torch.export``: which graph node stands for which tensor."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import PythonKeyTracer

from opferry.compat.patching import patched
from opferry.compat.shapes import interpret

#: Compute on tensors without data, and add no node.
unrecorded = proxy_tensor.disable_proxy_modes_tracing


@contextlib.contextmanager
def watching_nodes(watch: Callable[..., torch.fx.Node]) -> Iterator[None]:
    """Let ``watch(tracer, create, kind, target, args, kwargs)`` make each node, by ``create()``."""
    original, bind = PythonKeyTracer.create_node, proxy_tensor._set_unbacked_bindings

    def create_node(
        tracer: Any, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **named: Any
    ) -> torch.fx.Node:
        def create() -> torch.fx.Node:
            return original(tracer, kind, target, args, kwargs, *more, **named)

        return watch(tracer, create, kind, target, args, kwargs)

    def bind_symbols(result: Any, proxy: Any) -> None:
        """After a write to a view, autograd makes the view again, with sizes that nothing uses."""
        is_single = isinstance(proxy, torch.fx.Proxy)
        if is_single and torch.Tag.inplace in getattr(proxy.node.target, "tags", ()):
            fake_mode().shape_env.pending_fresh_unbacked_symbols.clear()
        bind(result, proxy)

    with (
        patched(PythonKeyTracer, "create_node", create_node),
        patched(proxy_tensor, "_set_unbacked_bindings", bind_symbols),
    ):
        yield


def fake_mode() -> Any:
    return torch._guards.detect_fake_mode()


def forget_memos() -> None:
    """A fake tensor remembers the symbol of its ``item()`` or ``nonzero()``; give it a new one."""
    if mode := fake_mode():
        mode.epoch += 1


def caching_only_if(is_allowed: Callable[..., bool]) -> contextlib.AbstractContextManager[None]:
    """A shape that was worked out in one branch need not hold in another."""
    cached, plain = FakeTensorMode._cached_dispatch_impl, FakeTensorMode._dispatch_impl

    def dispatch(mode: FakeTensorMode, function: Any, types: Any, *arguments: Any) -> Any:
        may_cache = mode.shape_env is None or is_allowed(mode.shape_env, arguments)
        return (cached if may_cache else plain)(mode, function, types, *arguments)

    return patched(FakeTensorMode, "_cached_dispatch_impl", dispatch)


def node_of(tracer: Any, tensor: torch.Tensor) -> torch.fx.Node | None:
    slot = proxy_tensor.get_proxy_slot(tensor, tracer, None)
    return None if slot is None else slot.proxy.node


def tensor_of(tracer: Any, node: torch.fx.Node) -> torch.Tensor:
    """A tensor on which tracing can go on from the node."""
    with unrecorded(), torch._C.DisableTorchFunction():
        tensor = node.meta["val"].detach()
    proxy_tensor.track_tensor(tensor, torch.fx.Proxy(node, tracer), constant=None, tracer=tracer)
    return tensor


def keep_tracked(tracer: Any, result: Any, node: torch.fx.Node) -> None:
    """``torch.eye`` and its kin may return a copy of its node's result, unknown to tracing."""
    is_unknown = isinstance(result, FakeTensor) and node_of(tracer, result) is None
    if is_unknown and share_memory(result, node.meta.get("val")):
        proxy = torch.fx.Proxy(node, tracer)
        proxy_tensor.track_tensor(result, proxy, constant=None, tracer=tracer)


def forget_constants(tracer: Any, is_stale: Callable[[torch.fx.Node], bool]) -> None:
    """Tracing folds small constants, and follows writes to them as if every line were run."""
    for tensor, slot in list(tracer.tensor_tracker.items()):
        is_folded = slot.constant is not None or getattr(tensor, "constant", None) is not None
        if is_folded and is_stale(slot.proxy.node):
            slot.constant = tensor.constant = None


def share_memory(a: Any, b: Any) -> bool:
    is_dense = all(isinstance(x, torch.Tensor) and x.layout == torch.strided for x in (a, b))
    return is_dense and torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def real_tensor(tracer: Any, node: torch.fx.Node) -> Any:
    """The constant that a ``get_attr`` node reads."""
    return torch.fx.graph_module._get_attr(tracer.root, str(node.target))


def is_traceable(tracer: Any, number: Any) -> bool:
    """Whether the graph can compute it: a symbol may have lived within one operator only."""
    return all(symbol in tracer.sympy_expr_tracker for symbol in number.node.expr.free_symbols)


def traced_again(tracer: Any, number: Any) -> Any:
    """The number with a node of its own, which one that an operator has computed lacks."""
    formula = number.node.expr
    return interpret(formula, {s: number_of_symbol(tracer, s) for s in formula.free_symbols})


def node_of_symbol(tracer: Any, symbol: Any) -> torch.fx.Node | None:
    """This may add nodes, so ask for symbols in an order that no hash seed changes."""
    tracked = tracer.sympy_expr_tracker.get(symbol)
    return tracked and tracked.proxy.force().node


def number_of_symbol(tracer: Any, symbol: Any) -> Any:
    return tracer.sympy_expr_tracker[symbol].value
