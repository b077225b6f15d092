"""Which call, on which of the reader's lines, a node comes from."""

import functools
import itertools
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy
import onnx_ir as ir
import sympy
import torch
from torch.fx import traceback as fx_traceback

from opferry.compat.operators import OpOverload, OpOverloadPacket, qualified_name

_EXPORTER = os.path.dirname(os.path.dirname(__file__))
OURS = os.path.dirname(_EXPORTER) + os.sep
_RULES = tuple(os.path.join(_EXPORTER, name, "") for name in ("ops", "integrations", "passes"))
TORCH = os.path.dirname(torch.__file__) + os.sep
_SYMPY = os.path.dirname(sympy.__file__) + os.sep
_FRAMEWORK = (OURS, TORCH, _SYMPY, "torch/", "<frozen", "<eval_with_key")
_NUMPY = os.path.dirname(numpy.__file__)
_SCIPY = os.path.join(os.path.dirname(_NUMPY), "scipy", "")
# The parts of PyTorch that are written like a model, and the files among them that are not.
_LAYERS = ("nn/modules/", "nn/utils/", "nn/functional", "distributions/", "ao/", "functional")
_NO_LAYERS = ("nn/modules/module.py", "nn/utils/stateless.py")
_GENERATED = ("<string>", 1)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PACKAGES = re.compile(r"[/\\](site|dist)-packages[/\\]")
_TRACE_LINE = re.compile(r'File "(.+)", line (\d+)')
OPERATOR_KEY, SOURCE_KEY, _TAG = "opferry.operator", "opferry.source", "opferry.origin"


class Origin(NamedTuple):
    operator: str = ""
    source: str = ""


class Site(NamedTuple):
    """A line of source code."""

    path: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.path)}:{self.line}"


@functools.cache
def is_standard(path: str) -> bool:
    """Whether the file belongs to Python's standard library."""
    is_among_it = path.startswith(_STANDARD_LIBRARY) and not is_installed(path)
    return is_among_it or path.startswith("<frozen")


@functools.cache
def is_model(path: str) -> bool:
    """Whether code in the file is part of a model, be it the reader's or a package's."""
    if path.startswith(TORCH):
        name = path.removeprefix(TORCH).replace(os.sep, "/")
        return name.startswith(_LAYERS) and name not in _NO_LAYERS
    return not is_standard(path) and not path.startswith((*_FRAMEWORK, _NUMPY + os.sep, _SCIPY))


def is_installed(path: str) -> bool:
    """Code that a package generates, in a file that it names after its module, counts too."""
    package, _, rest = os.path.basename(path).partition(".")
    home = getattr(sys.modules.get(package), "__file__", None) if "." in rest else None
    return bool(_PACKAGES.search(home or path)) or path.startswith(TORCH)


def source_among(frames: Iterable[tuple[str, int | None]]) -> str:
    """The reader's own line among frames, innermost first; failing that, an installed package's."""
    installed = ""
    for path, line in frames:
        if path.startswith(_FRAMEWORK) or (path, line) == _GENERATED:
            continue
        source = f"{os.path.basename(path)}:{line}"
        if is_installed(path):
            installed = installed or source
        elif not path.startswith(_STANDARD_LIBRARY):
            return source
    return installed


def call_model(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Mark the stack: no frame outside this call belongs to the model."""
    return model(*args, **kwargs)


def lines_from(frame: FrameType | None) -> Iterator[Site]:
    """The line that each frame is on, from this one out to the call of the model."""
    while frame is not None and frame.f_code is not call_model.__code__:
        yield Site(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back


def present_source() -> str:
    """The reader's line that is running."""
    return source_among(lines_from(sys._getframe()))


def frames_of_error(error: BaseException) -> list[Site]:
    """Innermost first. An error that was caught early has the rest of its stack noted."""
    outer = reversed(getattr(error, "opferry_stack", ()))
    inside = itertools.takewhile(lambda frame: frame.name != call_model.__name__, outer)
    frames = (*reversed(traceback.extract_tb(error.__traceback__)), *inside)
    return [Site(frame.filename, frame.lineno or 0) for frame in frames]


def source_of_error(error: BaseException) -> str:
    return source_among(frames_of_error(error))


def library_line(frames: Iterable[tuple[str, int | None]]) -> str:
    """The innermost line in another package, if the reader's own code called it."""
    for path, line in frames:
        if not path.startswith(_FRAMEWORK) and _PACKAGES.search(path):
            return f"{_PACKAGES.split(path)[-1].replace(os.sep, '/')}:{line}"
        if source_among([(path, line)]):
            break
    return ""


def is_from_a_rule(error: BaseException) -> bool:
    """Whether one of our rules raised it, or called PyTorch in a way that did."""
    paths = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    inner = itertools.takewhile(lambda path: path.startswith(_FRAMEWORK), reversed(paths))
    return any(path.startswith(_RULES) for path in inner)


def is_from_the_algebra(error: BaseException) -> bool:
    """Whether sympy raised it, as tracing worked on a size."""
    return any(path.startswith(_SYMPY) for path, _ in frames_of_error(error)[:1])


def source_of_trace(stack_trace: str | None) -> str:
    found = _TRACE_LINE.findall(stack_trace or "")
    return source_among((path, int(line)) for path, line in reversed(found))


def name_of(function: Any) -> str:
    """A function or operator, spelled as a reader would call it."""
    if isinstance(function, OpOverload | OpOverloadPacket):
        return qualified_name(function)
    name = torch.overrides.resolve_name(function) or getattr(function, "__name__", str(function))
    return name.removesuffix(".__get__").replace("torch.functional.", "torch.")


def tag(node: torch.fx.Node, origin: Origin) -> None:
    # PyTorch hands "custom" on to every node that this one is decomposed into.
    node.meta["custom"] = {**node.meta.get("custom", {}), _TAG: tuple(origin)}


def tagged(meta: dict[str, Any]) -> Origin | None:
    return Origin(*found) if (found := meta.get("custom", {}).get(_TAG)) else None


def being_traced() -> Origin | None:
    """That of the node which a pass is tracing again."""
    return tagged(fx_traceback.get_current_meta())


def origin_of(node: torch.fx.Node) -> Origin:
    untagged = Origin(name_of(node.target), source_of_trace(node.meta.get("stack_trace")))
    return tagged(node.meta) or untagged


def stamp(node: ir.Node, origin: Origin) -> None:
    node.metadata_props.update({OPERATOR_KEY: origin.operator, SOURCE_KEY: origin.source})


def origin_of_onnx(node: ir.Node) -> Origin:
    """From memory, from our own stamp, or else from what ``torch.onnx.export`` leaves on a node."""
    if SOURCE_KEY in node.meta:
        return node.meta[SOURCE_KEY]
    props = node.metadata_props
    if OPERATOR_KEY in props:
        return Origin(props[OPERATOR_KEY], props.get(SOURCE_KEY, ""))
    operator = props.get("namespace", "").rpartition(": ")[2] or node.op_type
    return Origin(operator, source_of_trace(props.get("pkg.torch.onnx.stack_trace")))
