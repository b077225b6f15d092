from typing import Any

from opferry.exporter.pipeline import build
from opferry.exporter.program import save
from opferry.exporter.report import ExportError
from opferry.exporter.request import read_request


def export(
    model: Any,
    args: Any,
    f: Any = None,
    *,
    fallback: bool = False,
    native: bool = False,
    check: bool = True,
    rtol: Any = None,
    atol: Any = None,
    **options: Any,
) -> Any:
    request = read_request(model, args, fallback, native, options)
    outcome = build(request)
    if not outcome.report.ok:
        raise ExportError(outcome.report) from outcome.report.findings[0].exception
    if f is not None:
        save(outcome.program, f, request.options)
    return outcome.program
