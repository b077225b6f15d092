"""``torch.autograd.functional.jacobian``, and with it ``hessian``."""

from typing import Any

from torch.autograd.functional import jacobian

from opferry.exporter.registry import capture_patch


@capture_patch("torch.autograd.functional.jacobian")
def all_rows_at_once(**arguments: Any) -> Any:
    """By default it loops over the rows in Python, which fixes their number."""
    return jacobian(**arguments | {"vectorize": not arguments["strict"]})
