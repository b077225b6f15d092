"""Group the tutorials by the reader's problem, and finish the pages that Sphinx-Gallery writes."""

import re
import sys
from collections.abc import Iterator
from typing import Any

import matplotlib
import tutorials
from docutils import nodes
from pygments.lexers import CppLexer, PythonLexer
from pygments.token import String

NOT_RUN = """
.. warning::

   This site was built without the ``{package}`` package, so this page shows the code but no output
   or figure. To run it, install the package with ``pip install --no-build-isolation {package}``.
   To rebuild the site with it, run ``make extensions html`` in a clone.

"""
CARD_TITLE = '<div class="sphx-glr-thumbnail-title">{}</div>'
NOT_RUN_MARK = '<div class="not-run">Not run in this build</div>'
_TOCTREE = re.compile(r"^\.\. toctree::\n(?:(?: .*)?\n)*", re.M)
_CPP_STRING = re.compile(r'(?<== """\n)(#include .*?)(?=""")', re.S)


class PythonWithCpp(PythonLexer):
    """A tutorial keeps its C++ in a string, so that the download stands alone."""

    def get_tokens_unprocessed(self, text: str, stack: Any = ("root",)) -> Iterator[Any]:
        parts = _CPP_STRING.split(text)
        for number, part in enumerate(parts):
            if number % 2:
                yield from CppLexer().get_tokens_unprocessed(part)
                yield 0, String, '"""'
            else:
                yield from super().get_tokens_unprocessed(part[3:] if number else part, stack)


def highlight_cpp(app: Any, doctree: nodes.document) -> None:
    for block in doctree.findall(nodes.literal_block):
        if _CPP_STRING.search(block.rawsource):
            block["language"] = "python-with-cpp"


def prepare_tutorial(gallery_conf: Any, file_name: str) -> None:
    # Figures are shown at the column's width, which is more than their size at 100 dpi.
    matplotlib.rcParams["savefig.dpi"] = 150
    # Only the tests need torchao. transformers imports it wherever it is, and it prints warnings.
    sys.modules.setdefault("torchao", None)


def _groups() -> str:
    text = ""
    for group, paths in tutorials.grouped().items():
        files = "".join(f"   ../{path.parent.name}/{path.name}\n" for path in paths)
        pages = "".join(f"   {tutorials.page_of(path)}\n" for path in paths)
        text += f"{group.title}\n{'-' * len(group.title)}\n\n{group.summary}\n\n"
        text += f".. minigallery::\n\n{files}\n"
        text += f".. toctree::\n   :hidden:\n   :caption: {group.title}\n\n{pages}\n"
    return text


def finish_source(app: Any, page: str, source: list[str]) -> None:
    folder, _, name = page.rpartition("/")
    if page == "tutorials":
        app.env.note_reread()
        source[0] = source[0].replace(".. groups\n", _groups())
    elif folder.startswith("auto_") and name == "index":
        # The navigation follows the groups, so a folder's own page must not claim its tutorials.
        source[0] = _TOCTREE.sub("", source[0])
    elif name in tutorials.NEEDS:
        app.env.note_reread()
        if name not in tutorials.runnable():
            notice = NOT_RUN.format(package=tutorials.NEEDS[name].replace("_", "-"))
            source[0] = re.sub(r"^=+\n", rf"\g<0>{notice}", source[0], count=1, flags=re.M)


def mark_cards(app: Any, doctree: nodes.document, page: str) -> None:
    """Say on each card of a tutorial that was not run that its picture is from another build."""
    for name in tutorials.paths().keys() - tutorials.runnable():
        title = CARD_TITLE.format(tutorials.title_of(tutorials.paths()[name]))
        for node in doctree.findall(nodes.raw):
            if title in (text := node.astext()):
                node[:] = [nodes.Text(text.replace(title, title + NOT_RUN_MARK))]


def setup(app: Any) -> dict[str, bool]:
    app.add_lexer("python-with-cpp", PythonWithCpp)
    app.connect("doctree-read", highlight_cpp)
    app.connect("doctree-resolved", mark_cards)
    app.connect("source-read", finish_source)
    return {"parallel_read_safe": True}
