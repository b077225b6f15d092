"""Make a new function from a function's rewritten source. The original is never changed."""

import __future__

import ast
import dis
import functools
import pickle
import re
import weakref
from collections.abc import Iterator, MutableMapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

from opferry.compat.logs import without_warnings
from opferry.exporter.capture.control_flow.syntax import rewriting, sources
from opferry.exporter.diagnostics.source_code import tree_of
from opferry.exporter.state.holders import read
from opferry.exporter.state.snapshot import CONVERTED, names_in

Provided = TypeVar("Provided")
Definition = ast.FunctionDef | ast.Lambda
#: What converted code calls. The operators add themselves, so that syntax need not import them.
RUNTIME = ModuleType("opferry.runtime")
# A function that looks at the stack would find other frames there.
_SEE_THE_STACK = {"_getframe", "currentframe", "f_back", "f_locals"}
_ORIGINALS: MutableMapping[CodeType, CodeType | None] = weakref.WeakKeyDictionary()


def provided(value: Provided) -> Provided:
    """Let converted code call this function or class by its name."""
    setattr(RUNTIME, value.__name__, value)  # type: ignore[attr-defined]
    return value


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)


def _definition(code: CodeType) -> Definition | None:
    def holds_the_code(node: Any) -> bool:
        first, last = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        places = (p for p in code.co_positions() if p[2] or p[3])
        return all(first <= (p[0], p[2]) and (p[1], p[3]) <= last for p in places)

    tree = tree_of(code.co_filename)
    named = sources.definitions_in(tree).get((code.co_name, code.co_firstlineno), ())
    found = [node for node in named if isinstance(node, ast.FunctionDef) or holds_the_code(node)]
    return found[-1] if found else None


def _compiled(definition: Any, like: CodeType) -> CodeType:
    """Compile it in a class of the same name, for private names, under the same closure."""
    classes = re.findall(r"(?<![^.])(\w+)\.(?!<locals>)", like.co_qualname)
    owner = classes[-1] if classes else "_"
    shared = "pass" if owner in like.co_freevars else f"global {owner}"
    module: Any = ast.parse(
        f"def outer({', '.join(like.co_freevars)}):\n {shared}\n class {owner}: ..."
    )
    arguments = definition.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    definition.decorator_list, definition.type_params, definition.returns = [], [], None
    for node in ast.iter_child_nodes(arguments):
        node.annotation = None  # type: ignore[attr-defined]
    if isinstance(definition, ast.Lambda):
        definition = ast.copy_location(ast.Expr(definition), definition)
    module.body[0].body[1].body = [definition]
    with without_warnings():
        flags = like.co_flags & __future__.annotations.compiler_flag
        code = compile(ast.fix_missing_locations(module), like.co_filename, "exec", flags, True)
    return next(each for each in list(_within(code))[3:] if each.co_name == like.co_name)


def _fingerprint(code: CodeType) -> set[object]:
    told = ("BINARY_OP", "COMPARE_OP", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")
    return {
        each.argrepr if each.opname.endswith("_OP") else each.argval
        for inner in _within(code)
        for each in dis.get_instructions(inner)
        if each.opname in told
        and (each.opname != "LOAD_CONST" or type(each.argval) in (int, float))
    }


def _is_source_of(definition: Definition, code: CodeType) -> bool:
    """Whether the file is still as it was when it was imported."""
    again = _compiled(definition, code)
    is_pytests = any("@pytest_ar" in each.co_names for each in _within(code))
    return is_pytests or _fingerprint(again) - {"AssertionError"} <= _fingerprint(code)


def _linked(code: CodeType, name: str) -> CodeType:
    name = name if code.co_name.startswith(rewriting.PREFIX) else code.co_name
    constants = [_linked(c, name) if isinstance(c, CodeType) else c for c in code.co_consts]
    constants = [RUNTIME if c == rewriting.RUNTIME else c for c in constants]
    return code.replace(co_consts=(*constants, CONVERTED), co_name=name)


@functools.lru_cache(maxsize=4096)
def _converted_code(code: CodeType, path: str) -> CodeType | None:
    """Equal code may come from two files, hence the path."""
    definition = None if _SEE_THE_STACK & names_in(code) else _definition(code)
    copies = pickle.dumps(definition)  # Far quicker than deepcopy.
    if definition is None or not _is_source_of(pickle.loads(copies), code):
        return None
    try:
        new = _compiled(rewriting.rewritten(pickle.loads(copies)), code)
    except (NotImplementedError, SyntaxError):
        return None
    if not {*new.co_freevars} <= {*code.co_freevars}:
        return None
    new = _linked(new, code.co_name)
    written = {(each.co_name, each.co_firstlineno): each for each in _within(code)}
    for each in _within(new):
        _ORIGINALS[each] = written.get((each.co_name, each.co_firstlineno))
    return new


def is_converted(code: CodeType) -> bool:
    """Whether conversion made this code."""
    return bool(code.co_consts) and code.co_consts[-1] is CONVERTED


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def rebuilt(function: FunctionType, code: CodeType, /, **cells: CellType) -> FunctionType:
    """A function like this one, with other code or other cells."""
    closure = tuple(map((cells_of(function) | cells).__getitem__, code.co_freevars))
    new = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    new.__kwdefaults__, new.__dict__ = function.__kwdefaults__, function.__dict__
    return new


def converted(function: FunctionType) -> FunctionType | None:
    """The converted function, or ``None`` if Python has no source for it that can be used."""
    if is_converted(function.__code__):
        return function
    code = _converted_code(function.__code__, function.__code__.co_filename)
    return code and rebuilt(function, code)


def as_written(value: Any) -> object:
    """A function that converted code has defined, as the model's own code would have."""
    code = isinstance(value, FunctionType) and _ORIGINALS.get(value.__code__)
    if not code or not {*code.co_freevars} <= {*value.__code__.co_freevars}:
        return value
    held = {name: read(cell).get("") for name, cell in cells_of(value).items()}
    inner = {name: x for name, x in held.items() if type(x) is FunctionType and x is not value}
    return rebuilt(value, code, **{name: CellType(as_written(x)) for name, x in inner.items()})
