"""Find sizes at which conditions hold, close to some given sizes."""

import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy

from opferry.compat.shapes import Formula, symbols_of

Sizes = dict[Any, Any]  # By symbol.
Bounds = Callable[[Any], tuple[Any, Any]]
_MOST_CHANGES, _MOST_TRIES = 6, 600


@functools.lru_cache(maxsize=20_000)
def _value(formula: Formula, values: tuple[tuple[Formula, float], ...]) -> Any:
    try:
        return formula.xreplace({symbol: sympy.sympify(value) for symbol, value in values})
    except (ArithmeticError, AssertionError, TypeError, ValueError):
        return None  # It cannot even be computed at these sizes.


def value_at(formula: Formula, sizes: Sizes) -> Any:
    return _value(formula, tuple((s, sizes[s]) for s in symbols_of(formula)))


def holds(condition: Formula, sizes: Sizes) -> bool:
    return value_at(condition, sizes) is sympy.true


def usual_value(formula: Formula) -> int | None:
    """The integer that the formula gives at all of some small and large sizes, if there is one."""
    draw, symbols = random.Random(0), symbols_of(formula)
    tries = ({s: draw.randint(1, most) for s in symbols} for most in (1, 3, 9, 999) * 4)
    first, *others = {value_at(formula, sizes) for sizes in tries}
    return int(first) if not others and isinstance(first, sympy.Integer) else None


def grows(formula: Formula) -> bool:
    """Whether the size never gets smaller when an input's size gets larger."""
    kind, parts = type(formula).__name__, formula.args
    if kind == "Mul":
        return all(grows(each) and (each.is_nonnegative or _least(each) >= 0) for each in parts)
    if kind == "FloorDiv":
        return grows(parts[0]) and bool(parts[1].is_Integer and parts[1] > 0)
    return formula.is_Atom or (kind in ("Add", "Min", "Max") and all(map(grows, parts)))


def _least(growing: Formula) -> Any:
    return value_at(growing, dict.fromkeys(symbols_of(growing), 0))


def _candidates(condition: Formula, symbol: Formula, sizes: Sizes) -> Iterator[Any]:
    size = sizes[symbol]
    for relation in condition.atoms(sympy.Rel):
        # Where the two sides meet, if they are about linear in the symbol.
        for step in (1, 4096):
            near, far = (
                value_at(relation.lhs - relation.rhs, {**sizes, symbol: size + each})
                for each in (0, step)
            )
            if near is not None and far is not None and near != far and (near - far).is_finite:
                root = int(size - near * step / (far - near))
                yield from (root, root + 1, root - 1, root + 2, root - 2)
    for number in sorted(abs(int(each)) for each in condition.atoms(sympy.Integer)):
        if number > 1:
            yield from ((size // number + 1) * number, size + number, number, number + 1)
    yield from (size + step for step in (1, 2, 3, 4, -1, -2))
    yield from (2 * size, size // 2, 2, 1, 8 * size, 0)


def solutions(
    conditions: Sequence[Formula], start: Sizes, bounds: Bounds, fixed: Sequence[Formula] = ()
) -> Iterator[Sizes]:
    """Sizes that meet all conditions, with the fewest changes first. It may miss some."""
    level, tries = [(start, frozenset(fixed))], 0
    for _ in range(_MOST_CHANGES + 1):
        deeper = []
        for sizes, changed in level:
            broken = next((each for each in conditions if not holds(each, sizes)), None)
            if broken is None:
                yield sizes
                continue
            for symbol in sorted(broken.free_symbols - changed, key=str):
                lowest, highest = bounds(symbol)
                mended = 0
                for size in dict.fromkeys(_candidates(broken, symbol, sizes)):
                    if (tries := tries + 1) > _MOST_TRIES or mended == 3:
                        break
                    if lowest <= size <= highest and holds(broken, {**sizes, symbol: size}):
                        deeper.append(({**sizes, symbol: size}, changed | {symbol}))
                        mended += 1
        level = deeper
