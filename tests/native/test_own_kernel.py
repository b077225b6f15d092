"""A reader's kernel, compiled against the installed headers."""

import os
import subprocess
import sys

import numpy as np
import pytest
from native_cases import one_node, session

import opferry

SOURCE = """
#include <opferry/kernel.h>

struct Scale {
  float factor;
  std::string fault;
  explicit Scale(const opferry::Attributes& attributes)
      : factor(attributes.number("factor", 1)), fault(attributes.text("fault", "")) {}
  void operator()(const opferry::Context& context) const {
    if (fault == "input") context.input<double>(0);
    if (fault == "missing") context.input<float>(1);
    if (fault == "output") context.output<double>(0, {1});
    if (fault == "shape") context.output<float>(0, {-1});
    if (fault == "throw") context.parallel_for(4, [](size_t) { throw 1; });
    auto x = context.input<float>(0);
    float* y = context.output<float>(0, x.shape);
    context.parallel_for(x.size, [&](size_t i) { y[i] = factor * x.data[i]; });
  }
};

OPFERRY_OPERATORS("reader", domain) {
  domain.add<Scale>("Scale", {opferry::tensor<float>}, {opferry::tensor<float>});
}
"""


@pytest.fixture(scope="module")
def scale(tmp_path_factory):
    library = str(tmp_path_factory.mktemp("à kernel") / "scale.so")
    flags = [
        "-std=c++17",
        "-Wall",
        "-Wextra",
        "-Wpedantic",
        "-Werror",
        "-shared",
        "-fPIC",
        "-x",
        "c++",
        "-",
    ]
    command = [os.environ.get("CXX", "c++"), "-I", opferry.get_include(), *flags, "-o", library]
    subprocess.run(command, input=SOURCE, text=True, check=True)

    def run(x, **attributes):
        model, feeds = one_node("Scale", [x], **attributes)
        model.graph.node[0].domain = model.opset_import[1].domain = "reader"
        return session(model, threads=2, library=library).run(None, feeds)[0]

    return run


def test_kernel_reads_its_attribute_and_uses_the_threads(scale):
    assert scale(np.float32([[1, 2], [3, 4]]), factor=2.5).tolist() == [[2.5, 5], [7.5, 10]]
    assert scale(np.empty((0, 2), np.float32)).shape == (0, 2)


@pytest.mark.parametrize(
    ("fault", "match"),
    [
        ("input", "input 0 has ONNX element type 1, but the kernel asks for 11"),
        ("missing", "input 1 is missing"),
        ("output", "output 0 has ONNX element type 1"),
        ("shape", r"shape \[-1\] is negative"),
        ("throw", "unknown exception"),
    ],
)
def test_mistake_in_a_kernel_is_an_error(scale, fault, match):
    with pytest.raises(Exception, match=match):
        scale(np.float32([1]), fault=fault)


def test_finding_the_library_loads_neither_torch_nor_onnx():
    program = (
        "import opferry, sys; opferry.library_path(); opferry.get_include();"
        "sys.exit(bool({'torch', 'onnx', 'onnxruntime'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
