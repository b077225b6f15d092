"""Make the downloaded notebooks stand alone: say how to install, and turn reST into Markdown."""

import re
from typing import Any

import downloads
import tutorials
from sphinx_gallery import gen_rst
from sphinx_gallery.gen_rst import generate_file_rst
from sphinx_gallery.notebook import jupyter_notebook

INSTALL = f"""\
**Install opferry first.** It is not on PyPI. Download `{downloads.SDIST}` from the Installation
page of the site that this notebook came from, put it in this notebook's folder, and run this in a
cell. It also installs PyTorch and what the tutorials use, and needs Python 3.11 or later.

```
%{downloads.install_command("tutorials")}
```

In a clone of the repository, run `pip install ".[tutorials]"` instead.
"""
_ROLE = re.compile(r":(\w+):`(?:([^`<]+?)\s*<([^`>]+)>|([^`]+))`")


def _without_role(match: re.Match[str]) -> str:
    """A download has no pages beside it, so a link becomes the name of its target."""
    role, label, target = match[1], match[2], match[3] or match[4]
    if role == "doc":
        page = tutorials.ROOT / "docs" / f"{target.lstrip('/')}.rst"
        return f"*{label or tutorials.title_of(page)}* (`docs/{page.name}`)"
    if found := re.search(r"(plot_\w+)\.py", target):
        path = tutorials.paths()[found[1]]
        return f"*{label or tutorials.title_of(path)}* (`{path.parent.name}/{path.name}`)"
    return label or f"`{target.rpartition('.')[2] if target[0] == '~' else target}`"


def _inline_markdown(text: str) -> str:
    return _ROLE.sub(_without_role, text).replace("``", "`")


def _make_notebook(blocks: Any, *args: Any, **kwargs: Any) -> Any:
    plain = [
        block._replace(content=_inline_markdown(block.content)) if block.type == "text" else block
        for block in blocks
    ]
    notebook = jupyter_notebook(plain, *args, **kwargs)
    notebook["cells"].insert(0, {"cell_type": "markdown", "metadata": {}, "source": [INSTALL]})
    return notebook


def generate_tutorial(*args: Any, **kwargs: Any) -> Any:
    """It patches at each call, since a worker process of the build never runs ``setup``."""
    gen_rst.jupyter_notebook = _make_notebook
    return generate_file_rst(*args, **kwargs)


def setup(app: Any) -> dict[str, bool]:
    # Sphinx-Gallery has no hook between making a notebook and putting it into the zip files.
    gen_rst.generate_file_rst = generate_tutorial
    return {"parallel_read_safe": True}
