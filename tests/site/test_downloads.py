"""Each download works alone, as a reader would run it."""

import importlib.util
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import nbclient
import nbformat
import pytest

pytestmark = pytest.mark.site

ROOT = Path(__file__).parents[2]
TUTORIALS = sorted(ROOT.glob("examples_*/plot_*.py"))
# A role, a directive, a double backtick, a link, an underlined title, or a page's metadata.
REST = re.compile(r":\w+:`|^\s*\.\. |(?<!`)``(?!`)|`_\b|^[-=~^]{4,}$|sphinx_gallery_|:html_", re.M)


def download(name):
    (path,) = ROOT.glob(f"_build/html/_downloads/*/{name}")
    return path


@pytest.fixture(params=[path.stem for path in TUTORIALS])
def name(request):
    if request.param == "plot_torch_scatter" and not importlib.util.find_spec("torch_scatter"):
        pytest.skip("needs torch-scatter: run make extensions")
    return request.param


def files_to_leave(name):
    return {"model.onnx"} if name == "plot_first_export" else set()


# Runs a script as Python does, and fails if a figure was made after the last call of plt.show().
SHOWING = """
import runpy, sys
import matplotlib.pyplot as plt
shown = set()
plt.show = lambda: shown.update(plt.get_fignums())
runpy.run_path(sys.argv[1], run_name="__main__")
assert shown and shown >= set(plt.get_fignums()), "A figure is never shown."
"""


@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_a_script_makes_no_figure_after_it_last_shows_them(path):
    _, shows, rest = download(path.name).read_text("utf-8").rpartition("plt.show()")
    assert shows and not re.search(r"^[^#\n]*(plt\.|gallery\.(?!expect_error))", rest, re.M)


# The build has run every script, and the notebooks run below.
@pytest.mark.parametrize("name", ["plot_first_export", "plot_cpp_kernel", "plot_replace_kernel"])
def test_a_script_runs_alone_and_shows_its_figures(name, tmp_path):
    script = tmp_path / f"{name}.py"
    script.write_bytes(download(script.name).read_bytes())
    done = subprocess.run(
        [sys.executable, "-c", SHOWING, script.name],
        cwd=tmp_path,
        env={**os.environ, "MPLBACKEND": "agg"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert set(os.listdir(tmp_path)) == {script.name} | files_to_leave(name)


@pytest.mark.slow
def test_a_notebook_runs_with_every_cell_twice(name, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(download(f"{name}.ipynb"), as_version=4)
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in sources for _ in range(2)]
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.outputs]
    assert any("image/png" in data for data in shown)
    assert set(os.listdir(tmp_path)) == files_to_leave(name)


@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_a_notebook_says_how_to_install_and_holds_no_rest(path):
    notebook = nbformat.read(download(f"{path.stem}.ipynb"), as_version=4)
    (sdist,) = ROOT.glob("_build/html/downloads/*.tar.gz")
    assert f'%pip install "./{sdist.name}[tutorials]"' in notebook.cells[0].source
    text = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert REST.findall(text) == []


@pytest.mark.parametrize("gallery", ["export", "runtime", "ort"])
@pytest.mark.parametrize(("kind", "suffix"), [("python", ".py"), ("jupyter", ".ipynb")])
def test_a_gallery_zip_holds_every_download(gallery, kind, suffix):
    names = [path.stem + suffix for path in TUTORIALS if path.parent.name == f"examples_{gallery}"]
    with zipfile.ZipFile(download(f"auto_{gallery}_{kind}.zip")) as archive:
        held = {name: archive.read(name) for name in archive.namelist()}
    assert held == {name: download(name).read_bytes() for name in names}
