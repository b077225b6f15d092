"""Compile a function's rewritten source, and swap it in wherever that function is held."""

import __future__

import ast
import contextlib
import copy
import dis
import gc
import importlib
import inspect
import warnings
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

from opferry.exporter.capture.control_flow.syntax import rewriting, sources
from opferry.exporter.capture.control_flow.tracing.plan import Plan, Restart
from opferry.exporter.capture.control_flow.tracing.worlds import REWRITTEN


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)


def _definition(code: CodeType) -> Any:
    def starts(node: Any) -> int:
        return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))

    def holds_the_code(node: Any) -> bool:
        first, last = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        places = (p for p in code.co_positions() if p[2] or p[3])
        return all(first <= (p[0], p[2]) and (p[1], p[3]) <= last for p in places)

    found = [
        node
        for node in ast.walk(sources.tree_of(code.co_filename))
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and (getattr(node, "name", "<lambda>"), starts(node)) == (code.co_name, code.co_firstlineno)
        and (isinstance(node, ast.FunctionDef) or holds_the_code(node))
    ]
    return found[-1] if found else None


def _compiled(definition: Any, like: CodeType) -> CodeType:
    """In a class of the same name, for private names, within a function that has its closure."""
    parts = like.co_qualname.split(".")
    classes = [
        a for a, b in zip(parts, parts[1:], strict=False) if "<" not in a and b != "<locals>"
    ]
    owner = classes[-1] if classes else "_"
    shared = "pass" if owner in like.co_freevars else f"global {owner}"
    module: Any = ast.parse(
        f"def outer({', '.join(like.co_freevars)}):\n {shared}\n class {owner}: ..."
    )
    definition.args.defaults, definition.args.kw_defaults = (
        [],
        [None] * len(definition.args.kwonlyargs),
    )
    definition.decorator_list = []
    is_lambda = isinstance(definition, ast.Lambda)
    module.body[0].body[1].body = [
        ast.copy_location(ast.Expr(definition), definition) if is_lambda else definition
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        flags = like.co_flags & __future__.annotations.compiler_flag
        code = compile(ast.fix_missing_locations(module), like.co_filename, "exec", flags, True)
    return next(each for each in list(_within(code))[3:] if each.co_name == like.co_name)


def _fingerprint(code: CodeType) -> set[Any]:
    told = ("BINARY_OP", "COMPARE_OP", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")
    return {
        each.argrepr if each.opname.endswith("_OP") else each.argval
        for inner in _within(code)
        for each in dis.get_instructions(inner)
        if each.opname in told
        and (each.opname != "LOAD_CONST" or type(each.argval) in (int, float))
    }


def _linked(code: CodeType, name: str) -> CodeType:
    name = name if code.co_name.startswith(rewriting.PREFIX) else code.co_name
    runtime = importlib.import_module("opferry.exporter.capture.control_flow.operators.expressions")
    constants = [
        _linked(each, name)
        if isinstance(each, CodeType)
        else runtime
        if each == rewriting.RUNTIME
        else each
        for each in code.co_consts
    ]
    return code.replace(co_consts=(*constants, REWRITTEN), co_name=name)


def _rewritten(code: CodeType) -> CodeType | None:
    """``None`` if there is no source, or the file has changed since it was imported."""
    definition = _definition(code)
    if definition is None:
        return None
    original = _compiled(copy.deepcopy(definition), code)
    # pytest compiles an assert in its own way.
    if not _fingerprint(original) - {"AssertionError"} <= _fingerprint(code) and not _asserts(code):
        return None
    try:
        new = _compiled(rewriting.rewritten(copy.deepcopy(definition)), code)
    except NotImplementedError:
        return None
    return _linked(new, code.co_name) if new.co_freevars == code.co_freevars else None


def _asserts(code: CodeType) -> bool:
    return any("@pytest_ar" in each.co_names for each in _within(code))


def is_rewritten(code: CodeType) -> bool:
    return REWRITTEN in code.co_consts


def rewrite(plan: Plan, codes: Iterable[CodeType]) -> bool:
    """Rewrite these for the next capture. Return whether that is news."""
    new = [c for c in dict.fromkeys(codes) if c not in plan.wanted and not is_rewritten(c)]
    plan.wanted.update(new)
    return bool(new)


def rewrite_now(plan: Plan, function: Any) -> None:
    """For a function that is about to be called with what only rewritten code can take."""
    function = function.forward if isinstance(function, torch.nn.Module) else function
    function = inspect.unwrap(getattr(function, "__func__", function))
    path = function.__code__.co_filename if isinstance(function, FunctionType) else sources.TORCH
    is_wanted = sources.is_model(path) and not path.startswith(sources.TORCH)
    if is_wanted and rewrite(plan, [function.__code__]):
        raise Restart


def _all_functions() -> list[FunctionType]:
    """A program that forks often freezes its objects, which hides them from the collector."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    functions = [each for each in gc.get_objects() if type(each) is FunctionType]
    if was_frozen:
        gc.freeze()
    return functions


def _update(plan: Plan) -> None:
    """A closure is made anew from the code of the function around it, so that is rewritten too."""
    new = plan.wanted - plan.searched
    if not new:
        return
    plan.searched |= new
    paths = {code.co_filename for code in new}
    for function in _all_functions():
        code = function.__code__
        if code.co_filename in paths and not is_rewritten(code) and new & set(_within(code)):
            if code not in plan.rewritten:
                plan.rewritten[code] = _rewritten(code)
            plan.functions[function] = code


@contextlib.contextmanager
def swapped(plan: Plan) -> Iterator[None]:
    _update(plan)
    try:
        for function, code in plan.functions.items():
            function.__code__ = plan.rewritten[code] or code
        yield
    finally:
        for function, code in plan.functions.items():
            function.__code__ = code
