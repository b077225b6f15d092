"""Write a TorchScript graph as a Python function, which capture follows like any other.

TorchScript's own interpreter would fix every size and stop at every branch.
"""

import functools
import itertools
import linecache
import math
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opferry.compat.operators import is_dispatched
from opferry.compat.torchscript import parse_schema, signature_of
from opferry.compat.tracing import untraced
from opferry.exporter.diagnostics import advice
from opferry.exporter.registry import ENTER, Unsupported

_ARITHMETIC = {
    **{name: vars(operator)[name] for name in ("add", "sub", "mul", "neg", "floordiv", "pow")},
    "abs": operator.abs,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "rsub": lambda a, b: b - a,
}


def _extreme(pick: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(pick, values if len(values) > 1 else values[0])


def _negated(value: object) -> Any:
    return value == 0 if isinstance(value, Tensor) else torch.sym_not(value)


def _boxed(number: Any) -> Tensor:
    """A trace holds a size in a tensor. Remembering the number keeps it a size."""
    is_whole = isinstance(number, int | torch.SymInt)
    tensor: Any = torch.full((), number, dtype=torch.int64 if is_whole else torch.float64)
    tensor.opferry_number = number
    return tensor


def _number(value: object) -> Any:
    if hasattr(value, "opferry_number"):
        return value.opferry_number
    return value.item() if isinstance(value, Tensor) else value


def _tensor(data: Any, dtype: int | None, *_: object) -> Tensor:
    tensor = torch.tensor(data)
    return tensor if dtype is None else torch.ops.aten.to.dtype(tensor, dtype)


# What TorchScript computes itself, on numbers, lists and the properties of tensors.
_BUILT_IN: dict[str, Callable[..., Any]] = {
    **_ARITHMETIC,
    **{name: getattr(operator, name) for name in ["eq", "ne", "lt", "le", "gt", "ge"]},
    **{name: getattr(math, name) for name in ("floor", "ceil", "sqrt", "log", "exp")},
    **dict.fromkeys(("ScalarImplicit", "IntImplicit", "FloatImplicit"), _number),
    **dict.fromkeys(
        ("unchecked_cast", "unchecked_unwrap_optional", "_unwrap_optional"), lambda x: x
    ),
    **dict.fromkeys(("Uninitialized", "warn", "Print"), lambda *_: None),
    **dict.fromkeys(("__getitem__", "TupleIndex"), operator.getitem),
    **dict.fromkeys(("ListUnpack", "TupleUnpack"), lambda x: x[0] if len(x) == 1 else x),
    "div": operator.truediv,
    "__and__": operator.and_,
    "__or__": operator.or_,
    "__not__": _negated,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__contains__": operator.contains,
    "__range_length": lambda start, stop, step: torch.sym_max(0, -((start - stop) // step)),
    "__derive_index": lambda index, start, step: start + index * step,
    "_set_item": operator.setitem,
    "min": _extreme(torch.sym_min),
    "max": _extreme(torch.sym_max),
    "Bool": lambda x: x != 0,
    "Int": lambda x: torch.sym_int(_number(x)),
    "Float": lambda x: torch.sym_float(_number(x)),
    "NumToTensor": _boxed,
    "size": lambda x, *axis: x.size(*axis) if axis else list(x.shape),
    "len": lambda x: x.shape[0] if isinstance(x, Tensor) else len(x),
    "slice": lambda items, *bounds: items[slice(*bounds)],
    "extend": list.extend,
    "insert": list.insert,
    "pop": lambda items, *key: items.pop(*key),
    "reverse": list.reverse,
    "list": list,
    "format": lambda text, *_: text,
    "TupleConstruct": lambda *items: items,
    "DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "CreateObject": types.SimpleNamespace,
    "tensor": _tensor,
    **{name: getattr(Tensor, name) for name in ("dim", "numel", "item", "is_floating_point")},
    "tolist": lambda x, *_: x.tolist(),
}
_OF_TENSORS = ("size", "numel", "item", "is_floating_point")


def _operator(node: torch.Node) -> Callable[..., Any]:
    space, _, name = node.kind().partition("::")
    if name == "PythonOp":
        return _python_call(node)
    schema = None if node.schema() == "(no schema)" else parse_schema(node.schema())
    full_name = schema and ".".join(filter(None, (schema.name, schema.overload_name)))
    is_tensor_operator = full_name and is_dispatched(full_name) and name not in _OF_TENSORS
    if name in _BUILT_IN and space in ("aten", "prim") and not is_tensor_operator:
        return _BUILT_IN[name]
    if schema is None or (schema.is_mutable and not is_tensor_operator):
        message = f"The TorchScript code uses {node.kind()}, which opferry cannot follow."
        raise Unsupported(message, advice.TORCHSCRIPT)
    overload = getattr(getattr(getattr(torch.ops, space), name), schema.overload_name or "default")
    keywords = [each.name for each in schema.arguments if each.kwarg_only]

    def call(*args: object) -> Any:
        positional = args[: len(args) - len(keywords)]
        named = dict(zip(keywords, args[len(positional) :], strict=True))
        result = overload(*positional, **named)
        if isinstance(result, Tensor):
            _follow_number(result, name.rstrip("_"), positional, named)
        return result

    return call


def _follow_number(result: Any, name: str, args: Sequence[Any], named: dict[str, Any]) -> None:
    name = "floordiv" if named.get("rounding_mode") == "floor" else name
    known = all(hasattr(each, "opferry_number") or isinstance(each, int) for each in args)
    if known and name in _ARITHMETIC and named.get("alpha", 1) == 1 and args[2:] in ((), (1,)):
        result.opferry_number = _ARITHMETIC[name](*map(_number, args[:2]))
    else:
        vars(result).pop("opferry_number", None)


def _python_call(node: Any) -> Callable[..., Any]:
    function, kinds, scalars = node.pyobj(), node.cconv(), node.scalar_args()

    def call(*tensors: object) -> Any:
        given = {"d": iter(tensors), "c": iter(scalars)}
        return function(*(next(given[kind]) for kind in kinds))

    return call


class _Writer:
    """Nothing from the graph is pasted into the source: all of it goes into ``namespace``."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {"__name__": "torchscript"}

    def held(self, thing: object) -> str:
        name = f"held{len(self.namespace)}"
        self.namespace[name] = thing
        return name

    def block(self, block: torch.Block, targets: list[str]) -> Iterator[str]:
        for node in block.nodes():
            yield from (f"    {line}" for line in self.statements(node))
        yield f"    {_assignment(targets, _names(block.outputs()))}"

    def statements(self, node: torch.Node) -> Iterator[str]:
        kind, inputs, outputs = node.kind(), _names(node.inputs()), _names(node.outputs())
        if kind == "prim::If":
            for heading, side in zip((f"if {inputs[0]}:", "else:"), node.blocks(), strict=True):
                yield heading
                yield from self.block(side, outputs)
        elif kind == "prim::Loop":
            yield from self.loop(node, inputs, outputs)
        elif kind == "prim::RaiseException":
            yield f"raise RuntimeError({inputs[0]})"
        else:
            yield " = ".join(filter(None, (", ".join(outputs), self.expression(node, inputs))))

    def expression(self, node: torch.Node, inputs: list[str]) -> str:
        match node.kind():
            case "prim::Constant":
                return self.constant(node.output())
            case "prim::GetAttr":
                return f"getattr({inputs[0]}, {self.held(node.s('name'))})"
            case "prim::SetAttr":
                return f"setattr({inputs[0]}, {self.held(node.s('name'))}, {inputs[1]})"
            case "prim::ListConstruct":
                return f"[{', '.join(inputs)}]"
            case "aten::append":
                return f"{inputs[0]}.append({inputs[1]})"
        return f"{self.held(_operator(node))}({', '.join(inputs)})"

    def constant(self, value: torch.Value) -> str:
        thing = None if value.type().kind() == "FunctionType" else value.toIValue()
        if isinstance(thing, Tensor) and thing.dim() == 0 and thing.dtype == torch.int64:
            with untraced():
                return f"{self.held(_boxed)}({int(thing)})"
        return f"list({self.held(thing)})" if isinstance(thing, list) else self.held(thing)

    def loop(self, node: torch.Node, inputs: list[str], outputs: list[str]) -> Iterator[str]:
        (body,) = node.blocks()
        (count, proceed, *first), (index, *carried) = inputs, _names(body.inputs())
        yield _assignment([f"{index}_on", *carried], [proceed, *first])
        # TorchScript makes a for loop by holding the condition true, and a while by a huge count.
        if next(body.outputs()).toIValue() is True and node.inputsAt(1).toIValue() is True:
            yield f"for {index} in range({count}):"
        elif node.inputsAt(0).toIValue() == 2**63 - 1:
            yield f"while {index}_on:"
        else:
            yield f"for {index} in range({count}):"
            yield f"    if not {index}_on:"
            yield "        break"
        yield from self.block(body, [f"{index}_on", *carried])
        yield _assignment(outputs, carried)


def _names(values: Iterable[Any]) -> list[str]:
    return [f"v{value.unique()}" for value in values]


def _assignment(targets: list[str], values: list[str]) -> str:
    return f"{', '.join(targets)} = {', '.join(values)}" if targets else "pass"


_FILES = (f"<torchscript {number}>" for number in itertools.count())


@functools.cache
def _compiled(source: str) -> types.FunctionType:
    """Its source is kept, so that its branches and loops can be converted."""
    path, namespace = next(_FILES), dict[str, Any]()
    linecache.cache[path] = (0, None, source.splitlines(keepends=True), path)
    exec(compile(source, path, "exec"), namespace)
    return namespace["run"]


def as_python(script: Any) -> Callable[..., Any]:
    """A script function or method as a Python function. A method's takes the module first."""
    graph, writer = script.inlined_graph, _Writer()
    lines = [f"def run({', '.join(_names(graph.inputs()))}):", *writer.block(graph, ["result"])]
    template = _compiled("".join(f"{line}\n" for line in (*lines, "    return result")))
    run = types.FunctionType(template.__code__, writer.namespace)
    signature = signature_of(script)

    def call(*args: object, **kwargs: object) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return ENTER.get()(run, *bound.arguments.values())

    return call
