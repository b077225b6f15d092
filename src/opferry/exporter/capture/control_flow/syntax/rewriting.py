"""Rewrite the syntax tree of a function, so that we run its control flow and Python does not.

Each statement becomes a nested function that shares the variables, and ``statements.Frame`` runs
them. Operators that need a value become calls too. Lines keep their numbers.
"""

import ast
import itertools
from collections.abc import Iterator
from typing import Any

from opferry.exporter.diagnostics.source_code import only_raises

#: A constant in the new tree, which stands for the operators.
RUNTIME = "opferry: runtime"
PREFIX = "_opferry_"
_FRAME, _ITEM = f"{PREFIX}frame", f"{PREFIX}item"
_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_SEE_THEIR_CALLER = ("dir", "eval", "exec")
_CONTROL = ("Restart", "Refusal", "Split")  # What a bare ``except`` must let through.
_DEEPEST_NESTING = 8  # Protobuf reads about 30 nested graphs.


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The node and all within it, but for the insides of other scopes."""
    yield node
    if isinstance(node, _COMPREHENSIONS):
        yield from (inner.target for inner in ast.walk(node) if isinstance(inner, ast.NamedExpr))
    elif not isinstance(node, _SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from _own_nodes(child)


def _has(kinds: Any, *nodes: ast.AST) -> bool:
    return any(isinstance(inner, kinds) for node in nodes for inner in _own_nodes(node))


def _stored(*nodes: ast.AST) -> set[str]:
    names = set()
    for node in itertools.chain(*map(_own_nodes, nodes)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            names.add(name)
    return names


def _always_leaves(block: list[ast.stmt]) -> bool:
    return bool(block) and isinstance(block[-1], ast.Return | ast.Break | ast.Continue)


def _arguments(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _thunk(body: ast.expr, *names: str) -> ast.Lambda:
    return ast.Lambda(_arguments(*names), body)


def _runtime(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Constant(RUNTIME), name, ast.Load()), list(args), [])


def _frame(name: str, *args: ast.expr) -> ast.Expr:
    """A statement that calls a method of the function's frame."""
    return ast.Expr(ast.Call(ast.Attribute(_load(_FRAME), name, ast.Load()), list(args), []))


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _at(new: Any, old: Any) -> Any:
    """Put the node on the first line of the old one, which is the line that a frame then shows."""
    new.lineno = new.end_lineno = old.lineno
    new.col_offset = new.end_col_offset = old.col_offset
    return new


class _Expressions(ast.NodeTransformer):
    def __init__(self, function: ast.FunctionDef | ast.Lambda) -> None:
        given = [each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)]
        body = function.body if isinstance(function.body, list) else []
        self.first_argument, stored = next(iter(given), "self"), _stored(*body)
        shared = (x for x in ast.walk(function) if isinstance(x, ast.Global))
        own = stored.difference(*(each.names for each in shared))
        in_order = (getattr(node, "id", "") for each in body for node in _own_nodes(each))
        self.names = [*dict.fromkeys((*given, *filter(own.__contains__, in_order), *sorted(own)))]

    def visit(self, node: Any) -> Any:
        new = super().visit(node)
        return new if new is node else _at(new, node)

    def test(self, node: ast.expr) -> ast.expr:
        """Where only the truth of a value matters."""
        if isinstance(node, ast.BoolOp) and not _has(ast.NamedExpr | ast.Yield, node):
            return _at(self._chain(node, [self.test(each) for each in node.values]), node)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return _at(_runtime("not_", self.test(node.operand)), node)
        return _at(_runtime("truth", self.visit(node)), node)

    def _chain(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        name = "and_" if isinstance(node.op, ast.And) else "or_"
        rest = values[1] if len(values) == 2 else self._chain(node, values[1:])
        return _runtime(name, values[0], _thunk(rest))

    def visit_Name(self, node: ast.Name) -> Any:
        return _runtime("one", node) if isinstance(node.ctx, ast.Load) else node

    def visit_Call(self, node: ast.Call) -> Any:
        name = node.func.id if isinstance(node.func, ast.Name) else ""
        if name in ("locals", "vars") and not node.args:
            variables = _thunk(ast.Tuple([*map(_load, self.names)], ast.Load()))
            return _runtime("locals_of", variables, *map(ast.Constant, self.names))
        if name in _SEE_THEIR_CALLER and (not node.args or name in ("eval", "exec")):
            raise NotImplementedError(f"It calls {name}().")
        if name == "super" and not node.args:
            node.args = [_load("__class__"), _load(self.first_argument)]
        if name in ("super", "globals"):
            return node
        self.generic_visit(node)
        new = _runtime("call", node.func, *node.args)
        new.keywords = node.keywords
        return new

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        if _has(ast.NamedExpr | ast.Yield, node):
            return self.generic_visit(node)
        return self._chain(node, [self.visit(each) for each in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return self.test(node) if isinstance(node.op, ast.Not) else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if _has(ast.NamedExpr | ast.Yield, node.body, node.orelse):
            return self.generic_visit(node)
        sides = (_thunk(self.visit(side)) for side in (node.body, node.orelse))
        return _runtime("choose", self.test(node.test), *sides, ast.Constant(True))

    def visit_Compare(self, node: ast.Compare) -> Any:
        is_plain = not _has(ast.NamedExpr | ast.Yield, *node.comparators[1:])
        self.generic_visit(node)
        operands = [node.comparators[0], *map(_thunk, node.comparators[1:])]
        names = [ast.Constant(type(each).__name__) for each in node.ops]
        chain = itertools.chain(*zip(names, operands, strict=True))
        return _runtime("compare", node.left, *chain) if is_plain else node

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            return _runtime("item", node.value, node.slice)
        return ast.Subscript(_at(_runtime("items_of", node.value), node), node.slice, node.ctx)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            node.value = _at(_runtime("owner_of", node.value, ast.Constant(node.attr)), node)
        elif node.attr == "shape":
            node.value = _at(_runtime("measured", node.value), node)
        is_class = node.attr == "__class__" and isinstance(node.ctx, ast.Load)
        return _runtime("class_of", node.value) if is_class else node

    def visit_Starred(self, node: ast.Starred) -> Any:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            node.value = _at(_runtime("spread", node.value), node)
        return node

    def visit_Set(self, node: ast.Set) -> Any:
        return _runtime("set_of", self.visit(_at(ast.List(node.elts, ast.Load()), node)))

    def visit_SetComp(self, node: ast.SetComp) -> Any:
        return _runtime("set_of", self.visit(_at(ast.ListComp(node.elt, node.generators), node)))

    def visit_DictComp(self, node: ast.DictComp) -> Any:
        pair = _at(ast.Tuple([node.key, node.value], ast.Load()), node)
        return _runtime("dict_of", self.visit(_at(ast.ListComp(pair, node.generators), node)))

    def visit_JoinedStr(self, node: ast.JoinedStr) -> Any:
        def part(each: Any) -> ast.expr:
            if isinstance(each, ast.FormattedValue):
                is_plain = each.conversion < 0 and not each.format_spec
                return each.value if is_plain else ast.JoinedStr([each])
            return each

        self.generic_visit(node)
        return _runtime("joined", *map(part, node.values))

    def visit_Lambda(self, node: ast.Lambda) -> Any:
        node.body = _runtime("leave", _runtime("evaluate", _thunk(self.visit(node.body))))
        return node

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        if any(isinstance(inner, ast.NamedExpr) for inner in ast.walk(node)):
            return self.generic_visit(node)
        results: ast.expr = ast.List([self.visit(node.elt)], ast.Load())
        for loop in reversed(node.generators):
            for condition in reversed(loop.ifs):
                nothing = _thunk(ast.List([], ast.Load()))
                results = _runtime("choose", self.test(condition), _thunk(results), nothing)
            # A comprehension of one item binds the target, which a lambda could not unpack.
            binding = ast.comprehension(loop.target, ast.List([_load(_ITEM)], ast.Load()), [], 0)
            bound = ast.Subscript(ast.ListComp(results, [binding]), ast.Constant(0), ast.Load())
            is_lazy = isinstance(node, ast.GeneratorExp) and loop is node.generators[0]
            name = "generate" if is_lazy else "gather"
            results = _runtime(name, self.visit(loop.iter), _thunk(bound, _ITEM))
        return results

    visit_GeneratorExp = visit_ListComp

    def visit_Assign(self, node: ast.Assign) -> Any:
        self.generic_visit(node)
        match node.targets:
            case [ast.Tuple(elts=names) | ast.List(elts=names)]:
                count = None if _has(ast.Starred, *names) else len(names)
                node.value = _runtime("unpack", node.value, ast.Constant(count))
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        """A variable that is shared with a nested function cannot be annotated there."""
        if not node.value:
            return ast.Pass()
        return self.visit(_at(ast.Assign([node.target], node.value), node))

    def visit_For(self, node: ast.For) -> Any:
        """In a generator, which keeps its statements."""
        self.generic_visit(node)
        node.iter = _at(_runtime("unpack", node.iter, ast.Constant(None)), node)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        return rewritten(node)

    def visit_ClassDef(self, node: Any) -> Any:
        return node

    visit_AsyncFunctionDef = visit_MatchValue = visit_MatchClass = visit_ClassDef
    visit_TypeAlias = visit_ClassDef


class _Statements:
    def __init__(self, function: ast.FunctionDef, expressions: _Expressions) -> None:
        self.expressions, self.numbers = expressions, itertools.count()
        nodes = itertools.chain(*map(_own_nodes, function.body))
        declared = [node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal)]
        self.globals = {name for n in declared if isinstance(n, ast.Global) for name in n.names}
        self.own = _stored(*function.body) - {name for n in declared for name in n.names}

    def function(self, body: list[ast.stmt], stored: set[str], place: Any, *arguments: str) -> Any:
        shared = {ast.Global: self.globals, ast.Nonlocal: stored - self.globals}
        declarations = [kind(sorted(names)) for kind, names in shared.items() if names]
        name = f"{PREFIX}{next(self.numbers)}"
        return _at(ast.FunctionDef(name, _arguments(*arguments), [*declarations, *body], []), place)

    def block(self, block: list[ast.stmt], definitions: list[Any], depth: int = 0) -> ast.expr:
        """Add a function for each statement to ``definitions``, and return the list of them."""
        names: list[ast.expr] = []
        for place, statement in enumerate(block):
            if is_last := self._takes_the_rest(statement, block[place + 1 :], depth):
                depth += 1
            stored, body = _stored(statement), []  # type: ignore[var-annotated]
            body.append(_at(self._statement(statement, body, depth), statement))
            definitions.append(self.function(body, stored, statement))
            names.append(_load(definitions[-1].name))
            if is_last:
                break
        return ast.List(names, ast.Load())

    def _takes_the_rest(self, node: ast.stmt, rest: list[ast.stmt], depth: int) -> bool:
        """After an early return, the rest of the block is the other side."""
        if isinstance(node, ast.If) and rest and depth < _DEEPEST_NESTING:
            for leaving, other in ((node.body, node.orelse), (node.orelse, node.body)):
                if _always_leaves(leaving):
                    other += rest
                    return True
        return False

    def _statement(self, node: Any, before: list[Any], depth: int) -> Any:
        visit, test = self.expressions.visit, self.expressions.test

        def block(statements: list[ast.stmt]) -> ast.expr:
            return self.block(statements, before, depth)

        def run(statements: list[ast.stmt], method: str = "block") -> list[ast.stmt]:
            return [_at(_frame(method, block(statements)), node)] if statements else []

        match node:
            case ast.Return():
                return _frame("return_", visit(node.value) if node.value else ast.Constant(None))
            case ast.Break() | ast.Continue():
                return _frame(f"{type(node).__name__.lower()}_")
            case ast.Global() | ast.Nonlocal():
                return ast.Pass()
            case ast.Assert():
                error = ast.Call(_load("AssertionError"), [node.msg] if node.msg else [], [])
                failure = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Raise(error)], [])
                return self._statement(ast.fix_missing_locations(_at(failure, node)), before, depth)
            case ast.If() if only_raises(node.body) or only_raises(node.orelse):
                is_first = only_raises(node.body)
                condition = test(node.test) if is_first else _runtime("not_", test(node.test))
                raising, other = (node.body, node.orelse) if is_first else (node.orelse, node.body)
                before.append(_at(_frame("raise_if", condition, block(raising)), node))
                return (run(other) or [ast.Pass()])[0]
            case ast.If():
                return _frame("if_", test(node.test), block(node.body), block(node.orelse))
            case ast.While():
                is_true = isinstance(node.test, ast.Constant) and node.test.value
                is_endless = is_true and not _has(ast.Break, *node.body)
                otherwise = ast.Constant(None) if is_endless else block(node.orelse)
                stored = _stored(node.test)
                before.append(going := self.function([ast.Return(test(node.test))], stored, node))
                return _frame("while_", _load(going.name), block(node.body), otherwise)
            case ast.For():
                binding = visit(_at(ast.Assign([node.target], _at(_load(_ITEM), node)), node))
                before.append(bind := self.function([binding], _stored(node.target), node, _ITEM))
                blocks = block(node.body), block(node.orelse)
                return _frame("for_", visit(node.iter), _load(bind.name), *blocks)
            case ast.With():
                return ast.With([visit(each) for each in node.items], run(node.body))
            case ast.Match():
                for case in node.cases:
                    case.guard, case.body = case.guard and visit(case.guard), run(case.body)
                return ast.Match(_runtime("subject", visit(node.subject)), node.cases)
            case ast.Try():
                for handler in node.handlers:
                    handler.body = run(handler.body)
                control = ast.Tuple([_runtime(name).func for name in _CONTROL], ast.Load())
                ours = ast.ExceptHandler(control, None, [ast.Raise()])
                ends = run(node.orelse), run(node.finalbody, "finally_")
                return ast.Try(run(node.body), [ours, *node.handlers], *ends)
            case ast.AugAssign(target=ast.Name(id=name)):
                reading = ast.Assign([ast.Name(name, ast.Store())], _runtime("one", _load(name)))
                node.value = visit(node.value)
                before.append(_at(reading, node))
                return node
        return visit(node)


def rewritten(function: Any) -> Any:
    """Changes the ``def`` or ``lambda`` in place. A generator keeps its statements."""
    expressions = _Expressions(function)
    if isinstance(function, ast.Lambda):
        return expressions.visit_Lambda(function)
    if _has(ast.Yield | ast.YieldFrom | ast.TryStar, *function.body):
        function.body = [expressions.visit(statement) for statement in function.body]
        return function
    statements = _Statements(function, expressions)
    names = sorted(statements.own)
    targets = ast.Tuple([ast.Name(name, ast.Store()) for name in names], ast.Store())
    variables = _thunk(ast.Tuple([_load(name) for name in names], ast.Load()))
    body: list[Any] = [
        # This never runs, but declares the variables.
        ast.If(ast.Constant(False), [ast.Assign([targets], ast.Constant(None))], []),
        ast.Assign([ast.Name(_FRAME, ast.Store())], _runtime("Frame", variables)),
    ]
    end = _at(ast.Return(None), function.body[-1])
    body.append(ast.Return(_frame("run", statements.block([*function.body, end], body)).value))
    function.body = [each if hasattr(each, "lineno") else _at(each, function) for each in body]
    return function
