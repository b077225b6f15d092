"""Which tutorials there are, in which order; as a script, check that a build ran them all."""

import argparse
import importlib.util
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]
# From first steps to advanced. A tutorial that is not listed comes last in its gallery.
GALLERIES = {
    "export": """
        numpy_function scatter_max variance every_blocker wrong_numbers control_flow from_symbolic
        index_add_race rigid_alignment median_filter spline_lookup count_likelihood
        audio_round_trip torch_scatter own_lowering
    """,
    "runtime": "replace_kernel kernel_tour debug_then_deploy",
    "ort": """
        native_operators python_kernel scipy_assignment torch_fallback float64_kernels
        python_kernel_cost log_speed fast_graph_network speed_up_onnx_file cpp_kernel
        deploy_without_python
    """,
}
_ORDER = [f"plot_{name}" for names in GALLERIES.values() for name in names.split()]


def reading_order(path: str) -> tuple[int, str]:
    name = Path(path).stem
    return _ORDER.index(name) if name in _ORDER else len(_ORDER), name


def paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted(ROOT.glob("examples_*/plot_*.py"))}


def runnable() -> set[str]:
    """All but the tutorial on torch-scatter, where ``make extensions`` has not compiled it."""
    absent = set() if importlib.util.find_spec("torch_scatter") else {"plot_torch_scatter"}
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
