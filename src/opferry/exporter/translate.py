"""Translate a lowered program with ``torch.onnx``, going on past each node that fails."""

import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from torch._ops import OpOverload
from torch.onnx._internal.exporter import _constants, _core, _registration
from torch.utils import _pytree as pytree

from opferry.exporter import origin, python_floats
from opferry.exporter.custom_op import DEFINED
from opferry.exporter.exact_constants import ExactRecorder
from opferry.exporter.fallback import fallback_node, set_operator_aside
from opferry.exporter.lowerings import _nodes
from opferry.exporter.lowerings._registry import TRANSLATIONS, rules_for, with_defaults
from opferry.exporter.request import Request


@dataclass
class Gap:
    """A node with no standard translation."""

    node: torch.fx.Node
    is_complex: bool
    error: Exception | None  # Why its translation failed, if it has one.
    refusal: Exception | None  # Why it cannot fall back either.


def stock_registry(opset: int) -> _registration.ONNXRegistry:
    return _stock_registry(max(opset, _constants.TORCHLIB_OPSET), "torchvision" in sys.modules)


@functools.cache
def _stock_registry(opset: int, with_torchvision: bool) -> _registration.ONNXRegistry:
    # It warns about each torchvision operator when that package is absent.
    _registration.logger.addFilter(lambda record: "torchvision" not in record.getMessage())
    return _registration.ONNXRegistry.from_torchlib(opset)


def call_nodes(program: torch.export.ExportedProgram) -> Iterator[torch.fx.Node]:
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from (node for node in module.graph.nodes if node.op == "call_function")


def has_complex(values: Iterable[Any]) -> bool:
    return any(isinstance(value, torch.Tensor) and value.is_complex() for value in values)


@dataclass(eq=False)
class _Site:
    """Stands in for the target of one node, so that its translation can see that node."""

    node: torch.fx.Node
    target: Any
    request: Request
    gaps: list[Gap] = field(repr=False)

    def __post_init__(self) -> None:
        # torch.onnx writes the target's name into the metadata of the ONNX nodes.
        self.__name__, self.__module__ = self.target.__name__, self.target.__module__

    def __str__(self) -> str:
        return str(self.target)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.node.target = self.target
        failure = None
        with _nodes.recording() as nodes:
            if python_floats.is_arithmetic(self.node):
                return self._keep(nodes, python_floats.arithmetic(self.node, args))
            args = tuple(python_floats.exact_arguments(self.node, args))
        self._keep(nodes, [])
        for attempt in self._attempts():
            try:
                result = attempt(args, kwargs)
            except Exception as error:
                failure = error
                break
            if result is not NotImplemented:
                return self._keep(*result)
        gap = Gap(self.node, self._is_complex(), failure, None)
        self.gaps.append(gap)
        try:
            return self._keep(*fallback_node(self.node, args, kwargs))
        except Exception as refusal:
            gap.refusal = refusal
            return self._keep(*self._placeholder())

    def _is_complex(self) -> bool:
        return has_complex(node.meta.get("val") for node in self.node.all_input_nodes)

    def _attempts(self) -> Iterator[Callable[..., Any]]:
        target, is_complex = self.target, self._is_complex()
        if target in self.request.translations:
            yield functools.partial(self._through_onnxscript, self.request.translations[target])
        if onnx_function := DEFINED.get(target):
            yield lambda args, kwargs: self._through_onnxscript(
                onnx_function, *with_defaults(target, args, kwargs)
            )
        for rule in rules_for(TRANSLATIONS, target, self.request.native):
            if rule.takes_complex or not is_complex:
                yield functools.partial(self._through_rule, rule.function)
        for meta in stock_registry(self.request.opset).get_decomps(target):
            if meta.is_complex == is_complex:
                yield functools.partial(self._through_onnxscript, meta.onnx_function)

    def _through_rule(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args, kwargs = with_defaults(self.target, args, kwargs)
        with _nodes.recording() as nodes:
            named = {name: _nodes.trace(value) for name, value in kwargs.items()}
            outputs = function(*_nodes.trace(args), **named)
        return outputs if outputs is NotImplemented else (nodes, outputs)

    def _through_onnxscript(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args = (*args, *self._omitted_arguments(function, args, kwargs))
        tracer: Any = _core.current_tracer
        recorder = _core.current_tracer = ExactRecorder(tracer.opset, self.node)  # type: ignore[abstract]
        try:
            with onnxscript.evaluator.default_as(recorder):
                outputs = function(*args, **kwargs)
        finally:
            _core.current_tracer = tracer
        leaves, expected = pytree.tree_leaves(outputs), self.node.meta.get("val")
        if not leaves or not all(isinstance(leaf, ir.Value) for leaf in leaves):
            raise TypeError(f"it returned {type(outputs).__name__}, not the result of an ONNX node")
        if isinstance(expected, torch.Tensor) and len(leaves) > 1:
            raise TypeError(f"it returned {len(leaves)} values for one result")
        tracer.functions.update(recorder.functions)
        return recorder.nodes, outputs

    def _omitted_arguments(self, function: Callable[..., Any], args: Any, kwargs: Any) -> list[Any]:
        """A captured call leaves out its defaults, even those that a translation requires."""
        if not isinstance(self.target, OpOverload):
            return []
        defaults = with_defaults(self.target, args, kwargs)[0][len(args) :]
        parameters = list(inspect.signature(function).parameters.values())[len(args) :]
        required = itertools.takewhile(
            lambda p: (
                p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty and p.name not in kwargs
            ),
            parameters,
        )
        return defaults[: len(list(required))]

    def _placeholder(self) -> tuple[list[ir.Node], Any]:
        """Lets translation go on, to find the next gap. Such a model is never handed out."""
        expected = self.node.meta.get("val")
        several = isinstance(expected, list | tuple)
        count = len(expected) if isinstance(expected, list | tuple) else 1
        node = ir.node("Missing", [], domain="opferry.missing", num_outputs=count)
        return [node], list(node.outputs) if several else node.outputs[0]

    def _keep(self, nodes: list[ir.Node], outputs: Any) -> Any:
        tracer: Any = _core.current_tracer
        made = set(nodes)

        def own(value: ir.Value) -> ir.Value:
            # torch.onnx names an output after its node, which must not rename an input.
            if value.producer() not in made:
                nodes.append(ir.node("Identity", [value]))
                return nodes[-1].outputs[0]
            return value

        outputs = own(outputs) if isinstance(outputs, ir.Value) else [own(v) for v in outputs]
        called = origin.origin_of(self.node)
        for node in nodes:
            origin.stamp(node, called)
        tracer.nodes.extend(nodes)
        return outputs


class _SiteRegistry:
    """Answers torch.onnx's look-ups: a site translates itself."""

    def __init__(self, stock: _registration.ONNXRegistry) -> None:
        self.stock, self.opset_version = stock, stock.opset_version

    def get_decomps(self, target: Any) -> list[Any]:
        if not isinstance(target, _Site):
            return self.stock.get_decomps(target)
        return [SimpleNamespace(onnx_function=target, is_complex=kind) for kind in (False, True)]


def translate(
    program: torch.export.ExportedProgram, request: Request
) -> tuple[ir.Model, list[Gap]]:
    """The ONNX model, in which each gap is a fallback node or a placeholder."""
    gaps: list[Gap] = []
    # A Python number among the results is no ONNX output, and torch.onnx skips only None.
    output = program.graph.output_node()
    output.args = (
        tuple(x if isinstance(x, torch.fx.Node) else None for x in pytree.tree_leaves(output.args)),
    )
    for node in call_nodes(program):
        set_operator_aside(node)
        is_onnx = isinstance(node.target, OpOverload) and node.target.namespace == "onnx"
        if node.target is not operator.getitem and not is_onnx:
            node.target = _Site(node, node.target, request, gaps)
    registry: Any = _SiteRegistry(stock_registry(request.opset))
    return _core._exported_program_to_onnx_program(program, registry=registry).model, gaps
