"""The messages of the error index, each with the title of its entry."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[1] / "docs" / "errors.rst").read_text("utf-8")
_, *_PARTS = re.split(r"^(.+)\n~+\n", PAGE, flags=re.M)

ENTRY_OF = {
    message: title
    for title, text in zip(_PARTS[::2], _PARTS[1::2], strict=True)
    for message in re.findall(r"^- (?:Warning: )?``(.+)``$", text, re.M)
}
# The first needs a release of PyTorch that is too old to install beside opferry. The others come
# from the code of other packages, so only the zoo's recorded failures show them.
_ELSEWHERE = ("KeyError: 'var'", "torchvision_roi_pool", "grouped_mm_fallback")
_ELSEWHERE += ("Pending unbacked", "passed to at()")
CURRENT = [message for message in ENTRY_OF if not any(each in message for each in _ELSEWHERE)]
WRAPPER = ENTRY_OF["Failed to export the model with torch.export"]
GENERAL = ENTRY_OF["No ONNX function found for"]
