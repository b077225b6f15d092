"""A name that is made from a traced integer, as in ``self.experts[f"expert_{index}"]``."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from opferry.compat.tracing import FakeTensor


class Name(str):
    """It reads as the text with the number's symbol, and remembers the number."""

    number: torch.SymInt
    pattern: str

    def among(self, names: Iterable[Any]) -> dict[int, str]:
        """Those of the names that it may be, by the number in each."""
        matches = (re.fullmatch(self.pattern, each) for each in names if isinstance(each, str))
        return {int(match[1]): match[0] for match in matches if match}


def _as_formatted(part: Any) -> Any:
    """An f-string shows an integer tensor without axes as its number."""
    is_number = isinstance(part, FakeTensor) and not part.dim()
    return part.item() if is_number and part.dtype in (torch.int32, torch.int64) else part


def joined(*parts: Any) -> str:
    """An f-string."""
    parts = tuple(map(_as_formatted, parts))
    texts = list(map(format, parts))
    places = [place for place, part in enumerate(parts) if isinstance(part, torch.SymInt)]
    if len(places) != 1:
        return "".join(texts)
    name, place = Name("".join(texts)), places[0]
    before, after = (re.escape("".join(each)) for each in (texts[:place], texts[place + 1 :]))
    name.number, name.pattern = parts[place], f"{before}(0|-?[1-9][0-9]*){after}"
    return name
