"""The model's frames on the stack, and what their source says of the line that each is on."""

import ast
import functools
import linecache
import os
import re
import sys
import sysconfig
import textwrap
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType

import sympy
import torch

from opferry.exporter.capture.control_flow.tracing.plan import Site
from opferry.exporter.diagnostics import origin

TORCH = os.path.dirname(torch.__file__) + os.sep
# The parts of PyTorch that are written like a model.
_LAYERS = tuple(
    TORCH + name.replace("/", os.sep)
    for name in ("nn/modules/", "nn/utils/", "nn/functional", "distributions/", "ao/", "functional")
)
_PLUMBING = (
    origin.OURS,
    TORCH,
    os.path.dirname(sympy.__file__) + os.sep,
    "<frozen",
    "<eval_with_key",
)
_MODULE_CALL = os.path.join(TORCH, "nn", "modules", "module.py")
_STATELESS = os.path.join(TORCH, "nn", "utils", "stateless.py")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_REMARK = re.compile(
    r"print|(.*\.)?warn(ing)?(_once)?|(?i:.*\b_?log(ger|ging)?)\.(debug|info\w*|error)"
)


@functools.cache
def is_model(path: str) -> bool:
    if path.startswith(_LAYERS):
        return path not in (_MODULE_CALL, _STATELESS)
    is_standard = path.startswith(_STANDARD_LIBRARY) and not origin.is_installed(path)
    return not is_standard and not path.startswith(_PLUMBING)


def model_frames() -> Iterator[FrameType]:
    """Innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not origin.call_model.__code__:
        if is_model(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def model_codes() -> list[CodeType]:
    return [frame.f_code for frame in model_frames()]


def site_of(frame: FrameType) -> Site:
    return Site(frame.f_code.co_filename, frame.f_lineno)


def here() -> Site:
    return next(map(site_of, model_frames()), Site("", 0))


@functools.lru_cache(maxsize=64)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:
        return ast.Module([], [])


def tree_of(path: str) -> ast.Module:
    """Empty if Python kept no source, as for code that was typed at the prompt."""
    return _parsed("".join(linecache.getlines(path)))


def statements_at(site: Site) -> list[ast.AST]:
    """The statements that hold the line, outermost first."""
    found: list[ast.AST] = [tree_of(site.path)]
    while inner := [
        node
        for node in ast.iter_child_nodes(found[-1])
        if isinstance(node, ast.stmt | ast.ExceptHandler)
        and node.lineno <= site.line <= (node.end_lineno or 0)
    ]:
        found.append(inner[0])
    return found


def names_in_function(site: Site) -> set[str]:
    functions = [node for node in statements_at(site) if isinstance(node, ast.FunctionDef)]
    nodes = (node for function in functions[-1:] for node in ast.walk(function))
    return {getattr(node, "id", None) or getattr(node, "attr", "") for node in nodes}


def only_raises(block: list[ast.stmt]) -> bool:
    leaves = ast.Return | ast.Break | ast.Continue | ast.Yield
    inner = (node for statement in block for node in ast.walk(statement))
    return (
        bool(block)
        and isinstance(block[-1], ast.Raise)
        and not any(isinstance(node, leaves) for node in inner)
    )


def only_warns(block: list[ast.stmt]) -> bool:
    def is_remark(statement: ast.stmt) -> bool:
        match statement:
            case ast.Expr(value=ast.Call(func=function)):
                return bool(_REMARK.fullmatch(ast.unparse(function)))
        return isinstance(statement, ast.Pass)

    return all(map(is_remark, block))


def _every_part_must_hold(test: ast.expr, wanted: bool) -> bool:
    match test:
        case ast.UnaryOp(op=ast.Not()):
            return _every_part_must_hold(test.operand, not wanted)
        case ast.BoolOp():
            is_all = isinstance(test.op, ast.And) == wanted
            return is_all and all(_every_part_must_hold(each, wanted) for each in test.values)
        case ast.Compare(ops=operators):
            is_search = any(isinstance(each, ast.In | ast.NotIn) for each in operators)
            return not is_search and (wanted or len(operators) == 1)
    return not isinstance(test, ast.Call | ast.IfExp)


def purpose_of(site: Site) -> str:
    """``check`` if any other answer on the line raises, ``remark`` if it only warns, and so on."""
    match statements_at(site)[-1]:
        case ast.Assert(test=test) if _every_part_must_hold(test, True):
            return "check"
        case ast.If(test=test, body=body) if only_raises(body):
            return "check" if _every_part_must_hold(test, False) else ""
        case ast.If(body=body, orelse=[]) if only_warns(body):
            return "remark"
        case ast.Assign(targets=[ast.Tuple(elts=names) | ast.List(elts=names)]):
            return "" if any(isinstance(name, ast.Starred) for name in names) else "unpacking"
    return ""


def may_be_caught() -> bool:
    """Whether the model is in a ``try`` that would go on after an exception."""
    for site in set(map(site_of, model_frames())):
        path = statements_at(site)
        for outer, inner in zip(path, path[1:], strict=False):
            if isinstance(outer, ast.Try) and inner in outer.body:
                raises = (
                    any(isinstance(n, ast.Raise) for n in ast.walk(h)) for h in outer.handlers
                )
                if not all(raises):
                    return True
    return False


def is_deliberate(error: BaseException) -> bool:
    """Whether a ``raise`` or ``assert`` in the model's code is where the exception comes from."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    site = Site(last.filename, last.lineno or 0)
    if error.__context__ is not None or not isinstance(error, Exception):
        return False
    if not is_model(site.path):
        return last.name == "_assert"
    return isinstance(statements_at(site)[-1], ast.Raise | ast.Assert)


def raised_at(error: BaseException) -> Site:
    frames = traceback.extract_tb(error.__traceback__)
    sites = [Site(frame.filename, frame.lineno or 0) for frame in frames]
    return [site for site in sites if is_model(site.path)][-1]


def codes_raising(error: BaseException) -> list[CodeType]:
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return [code for code in codes if is_model(code.co_filename)]


def text_of(site: Site) -> str:
    return textwrap.shorten(linecache.getline(*site), 100, placeholder=" ...")


def line_that_names(name: str, site: Site) -> Site | None:
    """The first line within the branch or loop."""
    block = statements_at(site)[-1]
    for statement in (*getattr(block, "body", ()), *getattr(block, "orelse", ())):
        for node in ast.walk(statement):
            if name in (getattr(node, "id", None), getattr(node, "attr", None)):
                return Site(site.path, node.lineno)  # type: ignore[attr-defined]
    return None
