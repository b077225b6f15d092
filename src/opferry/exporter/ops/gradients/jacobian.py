"""``torch.autograd.functional.jacobian``, and with it ``hessian``."""

import types
from typing import Any

from torch.autograd.functional import jacobian

from opferry.exporter.registry import capture_patch

# The patch takes the place of the function's code.
_unpatched = types.FunctionType(jacobian.__code__, jacobian.__globals__)


@capture_patch("torch.autograd.functional.jacobian")
def all_rows_at_once(**arguments: Any) -> Any:
    """By default it loops over the rows in Python, which fixes their number."""
    return _unpatched(**arguments | {"vectorize": not arguments["strict"]})
