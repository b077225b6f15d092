"""The messages of the error index, each with the title of its entry."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[1] / "docs" / "errors.rst").read_text("utf-8")
_, *_PARTS = re.split(r"^(.+)\n~+\n", PAGE, flags=re.M)

ENTRY_OF = {
    message: title
    for title, text in zip(_PARTS[::2], _PARTS[1::2], strict=True)
    for message in re.findall(r"^- ``(.+)``$", text, re.M)
}
# Only releases of PyTorch that are too old to install beside opferry give this one.
CURRENT = [message for message in ENTRY_OF if message != "KeyError: 'var'"]
