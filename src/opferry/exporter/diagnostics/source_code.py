"""What the source code of a file says about one of its lines."""

import ast
import functools
import linecache

from opferry.exporter.diagnostics.origin import Site


@functools.lru_cache(maxsize=256)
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


def only_raises(block: list[ast.stmt]) -> bool:
    """Whether the block ends in an exception, however it gets there."""
    leaves = ast.Return | ast.Break | ast.Continue | ast.Yield
    inner = (node for statement in block for node in ast.walk(statement))
    return (
        bool(block)
        and isinstance(block[-1], ast.Raise)
        and not any(isinstance(node, leaves) for node in inner)
    )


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


@functools.lru_cache(maxsize=4096)
def only_checks(site: Site) -> bool:
    """Whether any other answer to a question on this line raises an exception."""
    match statements_at(site)[-1]:
        case ast.Assert(test=test):
            return _every_part_must_hold(test, True)
        case ast.If(test=test, body=body) if only_raises(body):
            return _every_part_must_hold(test, False)
        case ast.Assign(targets=[ast.Tuple(elts=names) | ast.List(elts=names)], value=ast.Name()):
            return not any(isinstance(name, ast.Starred) for name in names)
    return False
