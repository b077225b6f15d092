"""Give each page that has a search box its scripts and data."""

import csv
import json
from pathlib import Path
from typing import Any


def _write_constant(app: Any, name: str, value: Any) -> None:
    # A script and not JSON, since a page that is opened as a file may not fetch another.
    path = Path(app.outdir, "_static", f"{name.lower()}.js")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"const {name} = {json.dumps(value)};\n", "utf-8")


def add_scripts(app: Any, page: str, template: str, context: Any, doctree: Any) -> None:
    if page == "errors":
        _write_constant(app, "ERROR_INDEX", context["body"])
        app.add_js_file("error_search.js")
    elif page == "search":
        app.add_js_file("error_index.js")
        app.add_js_file("error_search.js")
    elif page.startswith("coverage") and "row-filter" in context["body"]:
        with open(Path(app.srcdir, "coverage_aliases.csv"), encoding="utf-8") as file:
            aliases = {row["operator"]: row["aliases"].split() for row in csv.DictReader(file)}
        _write_constant(app, "OPERATOR_ALIASES", aliases)
        app.add_js_file("operator_aliases.js")
        app.add_js_file("operator_search.js")
    elif "row-filter" in context.get("body", ""):
        app.add_js_file("row_search.js")


def setup(app: Any) -> dict[str, bool]:
    app.connect("html-page-context", add_scripts)
    return {"parallel_read_safe": True}
