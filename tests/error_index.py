"""The messages of the error index."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[1] / "docs" / "errors.rst").read_text("utf-8")


def _messages(text):
    return re.findall(r"^   \* - ``(.+)``$", text, re.M)


ALL = _messages(PAGE)
CURRENT = _messages(PAGE.partition("Early releases of PyTorch")[0])
