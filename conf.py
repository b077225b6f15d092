"""The Sphinx configuration. ``make html`` builds ``docs`` with it."""

import importlib.metadata
import logging
import sys
import warnings
from pathlib import Path

DOCS = Path(__file__).parent / "docs"
sys.path.insert(0, str(DOCS / "_ext"))

import tutorials  # noqa: E402

project = "opferry"
html_title = "opferry: export PyTorch models to ONNX, and check the result"
copyright = "the opferry authors, MIT licence"
release = importlib.metadata.version("opferry")

extensions = [
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "matplotlib.sphinxext.plot_directive",
    "sphinx_copybutton",
    "sphinx_design",
    "sphinx_gallery.gen_gallery",
    "downloads",
    "gallery_pages",
    "look_up",
    "notebooks",
    "zoo_pages",
]
templates_path = [str(DOCS / "_templates")]
exclude_patterns = ["_templates"]

# A link to one of our own names must resolve. There is no intersphinx, so the build works offline.
nitpicky = True
nitpick_ignore_regex = [("py:.*", r"(?!opferry\b).*")]
autodoc_typehints = "none"
autodoc_inherit_docstrings = False

html_theme = "pydata_sphinx_theme"
html_static_path = ["docs/_static"]
html_css_files = ["site.css"]
html_js_files = ["site.js"]
html_favicon = "docs/_static/favicon.svg"
html_context = {"default_mode": "auto"}
html_copy_source = False
html_sidebars = {"index": [], "install": [], "errors": []}
html_theme_options = {
    "logo": {"text": project},
    "navbar_align": "left",
    "header_links_before_dropdown": 6,
    "footer_end": [],
    "secondary_sidebar_items": {"**": ["page-toc", "sg_download_links"], "index": []},
}
copybutton_selector = "div:not(.sphx-glr-script-out) > div.highlight pre"
plot_formats = [("png", 150)]
plot_html_show_formats = plot_html_show_source_link = False

# Sphinx-Gallery warns of a space anywhere in the checkout's path, though no link holds that path.
logging.getLogger("sphinx.sphinx-gallery").addFilter(
    lambda line: "with spaces" not in str(line.msg)
)

# joblib replaces a worker whose memory has grown, as importing PyTorch makes it. Nothing is lost.
warnings.filterwarnings("ignore", "A worker stopped while some jobs")

sphinx_gallery_conf = {
    "examples_dirs": [f"../examples_{name}" for name in tutorials.FOLDERS],
    "gallery_dirs": [f"auto_{name}" for name in tutorials.FOLDERS],
    "filename_pattern": tutorials.pattern(tutorials.runnable()),
    "within_subsection_order": "tutorials.reading_order",
    "minigallery_sort_order": "tutorials.reading_order",
    # An unchanged tutorial runs too, since the library under it may have changed.
    "run_stale_examples": True,
    # A tutorial that measures a time opts out, with "# sphinx_gallery_parallel = False".
    "parallel": 2,
    "junit": "../tutorials.xml",
    "doc_module": ("opferry",),
    "backreferences_dir": "generated/backreferences",
    "first_notebook_cell": None,
    "remove_config_comments": True,
    "reset_modules": ("matplotlib", "gallery_pages.prepare_tutorial"),
    "capture_repr": (),
    "write_computation_times": False,
    "show_signature": False,
    # For the tutorial that is not run where torch-scatter is absent: its figure from a full build.
    "default_thumb_file": str(DOCS / "_static" / "torch_scatter.png"),
}
