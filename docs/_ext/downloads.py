"""Build the sdist and the wheel into the site, and write the commands that install them."""

import importlib.metadata
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import tutorials
from docutils import nodes
from sphinx.errors import ExtensionError
from sphinx.util.docutils import SphinxDirective

SDIST = f"opferry-{importlib.metadata.version('opferry')}.tar.gz"


def install_command(extra: str, file: str = SDIST) -> str:
    return f'pip install "./{file}[{extra}]"'


def build_packages(app: Any) -> None:
    folder = Path(app.outdir, "downloads")
    shutil.rmtree(folder, ignore_errors=True)
    # Without isolation, the wheel takes the plugin that _build/native already holds.
    command = [sys.executable, "-m", "build", "--no-isolation", "--sdist", "--wheel", "-o", folder]
    done = subprocess.run(command, cwd=tutorials.ROOT, capture_output=True, text=True)
    if done.returncode:
        raise ExtensionError(f"The packages did not build:\n{done.stdout}{done.stderr}")


class Install(SphinxDirective):
    """``.. install:: sdist torch`` shows the command for one package and extra, and its file.

    The site does not know its own address, so the command names the downloaded file. In a browser,
    site.js replaces that with the file's URL, and hides the advice to download it first.
    """

    required_arguments = 2

    def run(self) -> list[nodes.Node]:
        kind, extra = self.arguments
        self.env.note_reread()
        pattern = {"sdist": "*.tar.gz", "wheel": "*.whl"}[kind]
        (path,) = Path(self.config.downloads_folder).glob(pattern)
        built_for = (platform.system(), platform.machine(), *platform.libc_ver())
        about = "source package" if kind == "sdist" else "built on {} {} with {} {}"
        box = nodes.container(classes=["install"])
        box += self.parse_text_to_nodes(
            f".. code-block:: sh\n\n   {install_command(extra, path.name)}\n\n"
            f"Download: `{path.name} <downloads/{path.name}>`__ "
            f"({about.format(*built_for)}, {path.stat().st_size / 1e6:.1f} MB)\n\n"
            ".. container:: download-first\n\n"
            "   Run the command in the folder that you downloaded the file to.\n"
        )
        return [box]


def setup(app: Any) -> dict[str, bool]:
    app.add_config_value("downloads_folder", str(Path(app.outdir, "downloads")), "")
    app.add_directive("install", Install)
    app.connect("builder-inited", build_packages)
    return {"parallel_read_safe": True}
