"""The model's frames on the stack, and what their source says of the line that each is on."""

import ast
import functools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from opferry.exporter.capture.control_flow.plan import Refusal
from opferry.exporter.diagnostics import origin
from opferry.exporter.diagnostics.origin import Site, is_model
from opferry.exporter.diagnostics.source_code import only_raises, statements_at

# No size or value decides whether one of these is raised.
_STATIC_ERRORS = {"ImportError", "ModuleNotFoundError", "AttributeError", "TypeError", "OSError"}
_STATIC_ERRORS |= {"NotImplementedError", "NameError", "UnboundLocalError", "OutOfMemoryError"}


def as_model(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """Mark the stack: what this function does, it does for the model, and it is not converted."""
    return function(*args, **kwargs)


def call_converted(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """Mark the stack: this function's result goes to converted code."""
    return function(*args, **kwargs)


def _model_lines() -> Iterator[Site]:
    """Innermost first."""
    return (site for site in origin.lines_from(sys._getframe()) if is_model(site.path))


def here() -> Site:
    return next(_model_lines(), Site("", 0))


def may_be_caught() -> bool:
    """Whether the model would go on after an exception that a size or a value causes here."""
    return any(map(_is_guarded, _model_lines()))


def refuse_line(what: str, fix: str) -> NoReturn:
    """Refuse the model for what its present line does."""
    raise Refusal(f"Line {here()} {what}.", fix, here())


@functools.lru_cache(maxsize=256)
def definitions_in(tree: ast.Module) -> dict[tuple[str, int], list[Any]]:
    """The functions of a file, by the name and the first line that their code has."""
    found: dict[tuple[str, int], list[Any]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            found.setdefault((getattr(node, "name", "<lambda>"), line), []).append(node)
    return found


def _may_match(errors: list[Any]) -> bool:
    """Whether the types that a handler names include one that a size or a value can cause."""
    named = (each for error in errors for each in getattr(error, "elts", [error]))
    names = (getattr(each, "id", None) or getattr(each, "attr", "") for each in named)
    return not _STATIC_ERRORS.issuperset(names)


@functools.lru_cache(maxsize=4096)
def _is_guarded(site: Site) -> bool:
    path = statements_at(site)
    for outer, inner in zip(path, path[1:], strict=False):
        if isinstance(outer, ast.Try) and inner in outer.body:
            if _may_match([each.type for each in outer.handlers if not only_raises(each.body)]):
                return True
        elif isinstance(outer, ast.With):
            calls: Any = (each.context_expr for each in outer.items)
            if any("suppress(" in ast.unparse(each) and _may_match(each.args) for each in calls):
                return True
    return False


def has_in_body(texts: Iterable[str]) -> bool:
    """Whether the ``if`` that the model is at has a statement that starts with one of the texts."""
    branch = next((x for x in statements_at(here())[::-1] if isinstance(x, ast.If)), None)
    lines = [ast.unparse(each) for each in branch.body] if branch else []
    return any(line.startswith(text) for line in lines for text in texts)


def unpacks() -> bool:
    """Whether the model is at an assignment to several names."""
    targets = getattr(statements_at(here())[-1], "targets", ())
    return any(isinstance(each, ast.Tuple | ast.List) for each in targets)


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


def line_that_names(name: str, site: Site) -> Site | None:
    """The first line within the branch or loop."""
    block = statements_at(site)[-1]
    for statement in (*getattr(block, "body", ()), *getattr(block, "orelse", ())):
        for node in ast.walk(statement):
            if name in (getattr(node, "id", None), getattr(node, "attr", None)):
                return Site(site.path, node.lineno)  # type: ignore[attr-defined]
    return None
