"""Translate a decomposed program with ``torch.onnx``, going on past each node that fails."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import onnx_ir as ir
import torch

from opferry.compat.operators import OpOverload, call_nodes, pytree, qualified_name
from opferry.compat.translation import call_onnxscript, hand_in, stock_registry, to_onnx
from opferry.exporter.convert import python_numbers, symbolics
from opferry.exporter.convert.complex_values import has_complex
from opferry.exporter.convert.decompose import Failures
from opferry.exporter.convert.fallback import fallback_node, operator_of, set_operator_aside
from opferry.exporter.convert.fused_nodes import opset_of_translation
from opferry.exporter.convert.gaps import Gap, RuleError
from opferry.exporter.diagnostics import origin
from opferry.exporter.program import markers
from opferry.exporter.program.onnx_program import TOKEN
from opferry.exporter.program.structure import run_branch, run_loop
from opferry.exporter.registry import (
    CUSTOM_OPS,
    TRANSLATIONS,
    Unsupported,
    rules_for,
    with_defaults,
)
from opferry.exporter.request.options import Request
from opferry.graph import builder
from opferry.graph.builder import Traced

#: Records the nodes for one call of an operator.
Translation = Callable[..., Any]


def _call(function: ir.Function, inputs: Sequence[ir.Value]) -> list[Traced]:
    """``torch.onnx`` makes a function of each subgraph, which a pass inlines."""
    dtypes = [value.dtype for value in function.outputs]
    return builder.emit(function.name, inputs, {}, dtypes, function.domain)


def _branch(
    condition: Traced, then: ir.Function, otherwise: ir.Function, operands: Sequence[ir.Value]
) -> Any:
    sides = (lambda: _call(then, operands), lambda: _call(otherwise, operands))
    return builder.listed(builder.branch(condition, *sides))


def _loop(
    start: Any, body: ir.Function, firsts: Sequence[Traced], operands: Sequence[ir.Value]
) -> Any:
    def step(*carried: Traced) -> list[Traced]:
        for value, parameter in zip(carried, body.inputs, strict=False):
            value.shape = parameter.shape
        return _call(body, [*carried, *operands])

    return builder.while_loop(start, step, *firsts)


# The nodes that call subgraphs become ``If`` and ``Loop``.
SUBGRAPH_CALLS: dict[Any, Callable[..., Any]] = {run_branch: _branch, run_loop: _loop}


def keep_token(model: ir.Model) -> None:
    """As an output, the token outlasts the optimiser. A late pass takes it away again."""
    targets = {getattr(node.meta.get("node"), "target", None): node for node in model.graph}
    if node := targets.get(markers.keep):
        node.outputs[0].name = TOKEN
        model.graph.outputs.append(node.outputs[0])


@dataclass(eq=False)
class _Site:
    """Stands in for the target of one node, so that its translation can see that node."""

    node: torch.fx.Node
    target: Any
    request: Request
    failure: Exception | None = field(repr=False)  # Why its decomposition failed.
    gaps: list[Gap] = field(repr=False)

    def __post_init__(self) -> None:
        # torch.onnx writes the target's name into the metadata of the ONNX nodes.
        self.__name__, self.__module__ = self.target.__name__, self.target.__module__

    def __str__(self) -> str:
        return str(self.target)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        self.node.target = self.target
        with builder.recording() as nodes:
            outputs = self._translate(nodes, args, kwargs)
            made = set(nodes)

            def own(value: ir.Value) -> ir.Value:
                # torch.onnx names an output after its node, which must not rename an input.
                return value if value.producer() in made else builder.untyped_copy(value)

            outputs = own(outputs) if isinstance(outputs, ir.Value) else [own(v) for v in outputs]
        called = origin.origin_of(self.node)
        for node in nodes:
            origin.stamp(node, called)
        hand_in(nodes)
        return outputs

    def _translate(self, nodes: list[ir.Node], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.target in SUBGRAPH_CALLS:
            return SUBGRAPH_CALLS[self.target](*args)
        if python_numbers.is_arithmetic(self.node):
            return python_numbers.arithmetic(self.node, args)
        if python_numbers.is_signed_division(self.node):
            return builder.floor_divided(*builder.trace(args))
        if self.target in (operator.and_, operator.or_):  # The stock ones take no plain bool.
            args = [x if isinstance(x, ir.Value) else builder.constant(x) for x in args]
        args = tuple(python_numbers.exact_arguments(self.node, args))
        gap = Gap(self.node, self._is_complex(), self.failure)
        try:
            for attempt in self._attempts():
                made, outputs = attempt(args, kwargs)
                if outputs is not NotImplemented:
                    nodes += made
                    return outputs
        except Exception as error:
            gap.error = error
        self.gaps.append(gap)
        try:
            return fallback_node(self.node, args, kwargs)
        except Exception as refusal:
            gap.refusal = refusal
            return self._placeholder()

    def _is_complex(self) -> bool:
        if self.target is torch.ops.aten.sym_size.int:
            return False  # The axis of the two parts comes after all the others.
        return has_complex(node.meta.get("val") for node in self.node.all_input_nodes)

    def _attempts(self) -> Iterator[Callable[..., Any]]:
        target, is_complex = self.target, self._is_complex()
        if theirs := self.request.translation_of(target):
            yield functools.partial(self._through_script, theirs)
        elif theirs := self.request.translation_of(operator_of(self.node)):
            yield functools.partial(self._with_writes, theirs)
        is_operator = isinstance(target, OpOverload)
        if onnx_function := is_operator and CUSTOM_OPS.get(qualified_name(target)):
            yield lambda *call: self._through_script(onnx_function, *with_defaults(target, *call))
        for rule in rules_for(TRANSLATIONS, target, self.request.native):
            if rule.takes_complex or not is_complex:
                yield functools.partial(self._through_rule, rule.function)
        opset = opset_of_translation(self.node, target, self.request)
        for meta in stock_registry(opset).get_decomps(target):
            if meta.is_complex == is_complex:
                yield functools.partial(self._through_script, meta.onnx_function)
        if symbolic := is_operator and symbolics.registered(target):
            yield functools.partial(self._through_rule, symbolics.as_rule(symbolic, self.node))

    def _through_rule(
        self, function: Translation, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        args, kwargs = with_defaults(self.target, args, kwargs)
        with builder.recording() as nodes:
            named = {name: builder.trace(value) for name, value in kwargs.items()}
            try:
                return nodes, function(*builder.trace(args), **named)
            except Unsupported:
                raise
            except Exception as error:
                raise RuleError(self.target, error, origin.origin_of(self.node)) from error

    def _through_script(
        self, function: Translation, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        args = (*args, *self._omitted(function, args, kwargs))
        nodes, outputs = call_onnxscript(self.node, lambda: function(*args, **kwargs))
        leaves, expected = pytree.tree_leaves(outputs), self.node.meta.get("val")
        if not leaves or not all(isinstance(leaf, ir.Value) for leaf in leaves):
            raise TypeError(f"it returned {type(outputs).__name__}, not the result of an ONNX node")
        if isinstance(expected, torch.Tensor) and len(leaves) > 1:
            raise TypeError(f"it returned {len(leaves)} values for one result")
        return nodes, outputs

    def _with_writes(self, function: Translation, _: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """It returns the operator's results, and then the new value of each argument written."""
        writing, expected = operator_of(self.node), self.node.meta["val"]
        given, rest = with_defaults(writing, (), kwargs)
        nodes, outputs = call_onnxscript(self.node, lambda: function(*given, **rest))
        outputs = pytree.tree_leaves(outputs)
        if len(outputs) != (count := sum(each is not None for each in expected)):
            raise TypeError(
                f"it has to return {count} values: the operator's results, and then the new value "
                "of each argument that the operator writes to"
            )
        values = iter(outputs)
        return nodes, [builder.constant(False) if x is None else next(values) for x in expected]

    def _omitted(
        self, function: Translation, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> list[Any]:
        """A captured call leaves out its defaults, even those that a translation requires."""
        if not isinstance(self.target, OpOverload):
            return []
        defaults = with_defaults(self.target, args, kwargs)[0][len(args) :]
        parameters = list(inspect.signature(function).parameters.values())[len(args) :]
        positional = (p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
        required = [p for p in positional if p.default is p.empty and p.name not in kwargs]
        return defaults[: len(required)]

    def _placeholder(self) -> Any:
        """Lets translation go on, to find the next gap. Such a model is never handed out."""
        expected: Any = self.node.meta.get("val")
        is_several = isinstance(expected, list | tuple)
        types = [None] * len(expected if is_several else [expected])
        outputs = builder.emit("Missing", [], {}, types, "opferry.missing")
        return outputs if is_several else outputs[0]


class _SiteRegistry:
    """Answers torch.onnx's look-ups: a site translates itself."""

    def __init__(self, stock: Any) -> None:
        self.stock, self.opset_version = stock, stock.opset_version

    def get_decomps(self, target: object) -> list[Any]:
        if not isinstance(target, _Site):
            return self.stock.get_decomps(target)
        return [SimpleNamespace(onnx_function=target, is_complex=kind) for kind in (False, True)]


def translate(
    program: torch.export.ExportedProgram, request: Request, failures: Failures
) -> tuple[ir.Model, list[Gap]]:
    """The ONNX model, in which each gap is a fallback node or a placeholder."""
    gaps: list[Gap] = []
    # A Python number among the results is no ONNX output, and torch.onnx skips only None.
    output = program.graph.output_node()
    results = pytree.tree_leaves(output.args)
    output.args = (tuple(x if isinstance(x, torch.fx.Node) else None for x in results),)
    for node in call_nodes(program):
        set_operator_aside(node)
        is_onnx = isinstance(node.target, OpOverload) and node.target.namespace == "onnx"
        if node.target is not operator.getitem and not is_onnx:
            node.target = _Site(node, node.target, request, failures.get(node.target), gaps)
    registry = _SiteRegistry(stock_registry(request.opset))
    model = to_onnx(program, registry)
    keep_token(model)
    return model, gaps
