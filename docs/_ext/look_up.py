"""Give each page that has a search box its scripts and data."""

import csv
import json
from pathlib import Path
from typing import Any

# A page with a box of its own, and the script behind it. The site's search uses all of them.
SCRIPTS = {"errors": "error_search", "coverage": "operator_search", "models": "model_search"}


def _write_constant(app: Any, name: str, value: Any) -> str:
    # A script and not JSON, since a page that is opened as a file may not fetch another.
    path = Path(app.outdir, "_static", f"{name.lower()}.js")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"const {name} = {json.dumps(value)};\n", "utf-8")
    return path.name


def _aliases(app: Any) -> dict[str, list[str]]:
    with open(Path(app.srcdir, "coverage_aliases.csv"), encoding="utf-8") as file:
        return {row["operator"]: row["aliases"].split() for row in csv.DictReader(file)}


def _api_pages(app: Any) -> dict[str, str]:
    objects = app.env.domains["py"].objects
    return {name: f"{each.docname}.html#{each.node_id}" for name, each in objects.items()}


def add_scripts(app: Any, page: str, template: str, context: Any, doctree: Any) -> None:
    files = []
    if page in ("coverage", "search"):
        files.append(_write_constant(app, "OPERATOR_ALIASES", _aliases(app)))
    if page in SCRIPTS:
        _write_constant(app, f"{page.upper()}_PAGE", context["body"])
        files.append(f"{SCRIPTS[page]}.js")
    elif page == "search":
        files.append(_write_constant(app, "API_PAGES", _api_pages(app)))
        for name, script in SCRIPTS.items():
            files += [f"{name}_page.js", f"{script}.js"]
        files.append("site_search.js")
    for file in files:
        app.add_js_file(file, priority=900)  # After site.js, whose functions they call.


def setup(app: Any) -> dict[str, bool]:
    app.connect("html-page-context", add_scripts)
    return {"parallel_read_safe": True}
