"""Show the zoo's code on the site, and join each model's verdicts to what was run.

The zoo's files are parsed and not imported, since their packages need an environment of their own.
"""

import ast
import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tutorials
from docutils import nodes
from sphinx.util.docutils import SphinxDirective

ZOO = tutorials.ROOT / "benchmarks" / "zoo"
TABLES = [tutorials.ROOT / "docs" / name for name in ("models.csv", "models_failures.csv")]
EXPORTERS = ("opferry", "stock", "torchscript")
# The tutorials that export such a model with its real weights.
TUTORIALS = {
    "bert": "plot_quantised_embeddings",
    "gpt2": "plot_key_value_cache",
    "llama_with_cache": "plot_key_value_cache",
    "resnet": "plot_image_classifier",
    "whisper": "plot_speech_to_text",
}
TITLES = {"first_try": "Models of 25 more packages", "other_packages": "Models of other packages"}
HARNESS = """\
:orphan:

How a model in the table is exported and judged
===============================================

Each model in :doc:`/models` is a ``Case``.

.. literalinclude:: /../benchmarks/zoo/catalogue.py

This code exports it, and compares the file with PyTorch.

.. literalinclude:: /../benchmarks/zoo/judging.py
"""


class Model(NamedTuple):
    name: str
    title: str
    what_was_run: str
    code: str

    @property
    def label(self) -> str:
        return f"model-{self.name}"


def _files() -> dict[str, Path]:
    paths = sorted(ZOO.glob("architectures/[a-z]*.py"))
    return {path.stem.removeprefix("from_"): path for path in paths}


def _rows(path: Path) -> list[dict[str, str]]:
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _parse(path: Path) -> tuple[list[Model], str]:
    """A file's models, and the rest of its code."""
    text = path.read_text("utf-8")
    models, lines, rest = [], text.splitlines(keepends=True), text
    for node in ast.parse(text).body:
        decorators = getattr(node, "decorator_list", [])
        if decorators and ast.unparse(decorators[0]).startswith("entry("):
            title, _, what_was_run = (ast.get_docstring(node) or node.name).partition(": ")
            code = "".join(lines[decorators[0].lineno - 1 : node.end_lineno])
            models.append(Model(node.name, title, what_was_run, code))
            rest = rest.replace(f"\n\n{code}", "")
    return models, rest


def _heading(title: str, line: str) -> str:
    return f"{title}\n{line * len(title)}"


def _code(text: str) -> str:
    return ".. code-block:: python\n\n" + "".join(f"   {line}\n" for line in text.splitlines())


def _tutorial(model: Model, title: str = "") -> str:
    target = f"sphx_glr_auto_export_{TUTORIALS[model.name]}.py"
    return f":ref:`{title} <{target}>`" if title else f":ref:`{target}`"


def _paragraphs(package: str, path: Path) -> Iterator[str]:
    models, rest = _parse(path)
    verdicts = {row["Model"]: row for row in _rows(TABLES[0])}
    reasons = {(row["Model"], row["Exporter"]): row["Reason"] for row in _rows(TABLES[1])}
    yield ":orphan:"
    yield _heading(TITLES.get(package, f"Models from {package}"), "=")
    yield (
        "This is the code behind :doc:`/models`. Each function builds a small model and two calls "
        "of it, using `the shared code`_ below. Every axis on which the calls differ is "
        ":doc:`exported as dynamic <harness>`."
    )
    for model in models:
        yield f".. _{model.label}:"
        yield _heading(model.title, "-")
        if model.name in TUTORIALS:
            yield f"For a pretrained model of this kind, read {_tutorial(model)}."
        yield _code(model.code)
        for exporter in EXPORTERS:
            if verdict := verdicts.get(model.name, {}).get(exporter):
                yield f"- **{exporter}:** {verdict}. {reasons.get((model.name, exporter), '')}"
    yield _heading("The shared code", "-")
    yield _code(rest)


def write_pages(app: Any) -> None:
    pages = {name: "\n\n".join(_paragraphs(name, path)) for name, path in _files().items()}
    folder = Path(app.srcdir, "generated", "models")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in (pages | {"harness": HARNESS}).items():
        path = folder / f"{name}.rst"
        if not path.exists() or path.read_text("utf-8") != text:
            path.write_text(text, "utf-8")


class ZooTable(SphinxDirective):
    """``.. zoo-table::`` is ``models.csv``, with links to the code and with what was run."""

    def run(self) -> list[nodes.Node]:
        for path in (TABLES[0], *_files().values()):
            self.env.note_dependency(path)
        models = {model.name: model for path in _files().values() for model in _parse(path)[0]}
        table = [["Model", "Package", "Task", "What was run", *EXPORTERS]]
        for row in _rows(TABLES[0]):
            model = models[row["Model"]]
            what = model.what_was_run
            if model.name in TUTORIALS:
                what += f" See also {_tutorial(model, 'the tutorial')}."
            link = f":ref:`{model.title} <{model.label}>`"
            package = row["Package"]
            if len(package) > len("torch_geometric"):  # A browser breaks a line only at a hyphen.
                package = package.replace("_", "-")
            table.append([link, package, row["Task"], what, *map(row.get, EXPORTERS)])
        lines = "".join("   * - " + "\n     - ".join(cells) + "\n" for cells in table)
        options = "   :class: look-up\n   :header-rows: 1\n"
        return self.parse_text_to_nodes(f".. list-table::\n{options}\n{lines}")


def setup(app: Any) -> dict[str, bool]:
    app.add_directive("zoo-table", ZooTable)
    app.connect("builder-inited", write_pages)
    return {"parallel_read_safe": True}
