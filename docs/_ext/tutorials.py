"""Which tutorials there are, in which order; as a script, check that a build ran them all."""

import argparse
import importlib.util
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]
FOLDERS = ("export", "runtime", "ort")
# A tutorial that needs a package outside the "tutorials" extra runs only where that is installed.
NEEDS = {"plot_torch_scatter": "torch_scatter"}


class Group(NamedTuple):
    title: str
    summary: str
    names: str


# The gallery, in reading order. A tutorial that is not listed appears last, under "More tutorials".
GROUPS = [
    Group(
        "First steps",
        "Export a model, run the file, and learn what to do when an export fails.",
        "first_export every_blocker",
    ),
    Group(
        "Ship a pretrained model",
        "Export a model from Hugging Face, make it small and fast, and keep its accuracy.",
        "quantised_embeddings key_value_cache speech_to_text image_classifier",
    ),
    Group(
        "The exporter cannot follow my code",
        "The model branches, loops, or calls code outside PyTorch.",
        "control_flow decoding_loop numpy_function torch_scatter",
    ),
    Group(
        "I did not write the model",
        "A detector or a script for the old exporter must work without an edit.",
        "detector from_torchscript from_symbolic",
    ),
    Group(
        "Gradients, complex values and state",
        "The model differentiates in forward, computes with complex numbers, or remembers.",
        "forces spectral_layer streaming_filter",
    ),
    Group(
        "An operator is not supported",
        "ONNX has no operator for a function that the model calls.",
        """rigid_alignment median_filter spline_lookup count_likelihood audio_round_trip scatter_max
        own_lowering""",
    ),
    Group(
        "The numbers are wrong",
        "The export succeeds, but ONNX Runtime's results differ from PyTorch's.",
        "wrong_numbers index_add_race variance",
    ),
    Group(
        "I need Python at run time",
        "Standard ONNX cannot express a node, or ONNX Runtime has no kernel for it.",
        "torch_fallback scipy_assignment float64_kernels python_kernel python_kernel_cost",
    ),
    Group(
        "The model is too slow",
        "opferry's native C++ kernels replace the nodes that ONNX Runtime runs slowly.",
        """fast_graph_network batched_svd point_cloud_network speed_up_onnx_file native_operators
        log_speed deploy_without_python""",
    ),
    Group(
        "I want to write a kernel",
        "Write and debug the code behind an ONNX node in Python, and then in C++.",
        "replace_kernel kernel_tour debug_then_deploy cpp_kernel",
    ),
]
_ORDER = [f"plot_{name}" for group in GROUPS for name in group.names.split()]


def reading_order(path: str) -> tuple[int, str]:
    name = Path(path).stem
    return _ORDER.index(name) if name in _ORDER else len(_ORDER), name


def paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted(ROOT.glob("examples_*/plot_*.py"))}


def grouped() -> dict[Group, list[Path]]:
    files = paths()
    groups = {group: [files[f"plot_{name}"] for name in group.names.split()] for group in GROUPS}
    if unlisted := [path for name, path in files.items() if name not in _ORDER]:
        groups[Group("More tutorials", "", "")] = unlisted
    return groups


def page_of(path: Path) -> str:
    return f"{path.parent.name.replace('examples_', 'auto_')}/{path.stem}"


def title_of(path: Path) -> str:
    """The title of a tutorial, or of a page of the manual."""
    return re.findall(r"^(.+)\n=+$", path.read_text("utf-8"), re.M)[0]


def runnable() -> set[str]:
    absent = {name for name, package in NEEDS.items() if not importlib.util.find_spec(package)}
    return paths().keys() - absent


def pattern(names: Iterable[str]) -> str:
    return rf"[/\\]({'|'.join(map(re.escape, sorted(names)))})\.py$"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("junit", nargs="?", type=Path, help="the report that the build wrote")
    parser.add_argument("--only", help="the one tutorial that was to run")
    parser.add_argument("--pattern", help="print the filename_pattern for this tutorial")
    options = parser.parse_args()
    if options.pattern is not None:
        if (name := Path(options.pattern).stem) not in paths():
            sys.exit(f"Give NAME one of: {', '.join(paths())}")
        print(pattern([name]))
        return
    # A tutorial that calls sys.exit(0) ends Sphinx with status 0, and without a report.
    if not options.junit.exists():
        sys.exit("The build ended early: a tutorial must not exit the process.")
    cases = ElementTree.parse(options.junit).iter("testcase")
    ran = {Path(case.attrib["file"]).stem for case in cases if len(case) == 0}
    wanted = {Path(options.only).stem} if options.only else runnable()
    if wanted - ran:
        sys.exit(f"These tutorials did not run: {', '.join(sorted(wanted - ran))}")
    print(f"Tutorials run: {len(wanted)} of {len(paths())}. Open _build/html/index.html.")


if __name__ == "__main__":
    main()
