"""Which part of PyTorch asks a question about a size, as the stack shows."""

import itertools
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from opferry.compat.operators import OpOverload, short_name

# The files through which a question travels from whoever asks it.
_ON_THE_WAY = (
    *("sym_node.py", "symbolic_shapes.py", "recording.py", "askers.py", "patching.py"),
    *("_questions.py", "python_numbers.py", os.path.join("compat", "shapes.py")),
    *(os.path.join("torch", "__init__.py"), "_ops.py", "_stats.py"),
)
_BROADCASTING = {"_broadcast_shapes", "infer_size", "expand", "_broadcast_in_dim_meta"}
_ABOUT_LAYOUT = r"contiguous|_stride|strides|\.stride\(|memory_format|overlap|channels_last"
#: The sizes and values of these follow one formula. What they ask only picks a layout or a kernel.
_ONE_FORMULA = {
    *("convolution", "convolution_backward", "linear", "matmul", "scaled_dot_product_attention"),
    *("view", "_unsafe_view", "reshape", "reshape_as", "flatten", "unflatten", "contiguous"),
    *("clone", "copy", "copy_", "to", "_to_copy", "slice_scatter", "select_scatter", "repeat"),
    *("mean", "batch_norm", "instance_norm", "group_norm", "layer_norm"),
    *("_fft_c2c", "_fft_c2r", "_fft_r2c", "pinv", "pinverse", "linalg_pinv"),
    *("matrix_rank", "linalg_matrix_rank", "diagonal_scatter"),
    *("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "interpolate"),
}


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()))


def asker() -> FrameType:
    """The Python function that asks, or that called the C++ code which does."""
    return next(frame for frame in _frames() if not frame.f_code.co_filename.endswith(_ON_THE_WAY))


def _operator() -> str:
    """The innermost operator that is being traced."""
    for frame in itertools.takewhile(lambda each: each.f_code.co_name != "traced_call", _frames()):
        names = {"func", "operator", "target"}.intersection(frame.f_code.co_varnames)
        for value in map(frame.f_locals.get, names):
            if isinstance(value, OpOverload):
                return short_name(value)
    return ""


def is_broadcasting() -> bool:
    """Whether an operator wants two sizes equal, where PyTorch would also take a 1."""
    return asker().f_code.co_name in _BROADCASTING or _operator() in ("einsum", "expand", "copy_")


def decides_layout_only(called: str) -> bool:
    """Whether no answer changes a size or a value. ``called`` is the model's present call."""
    frame = asker()
    code = frame.f_code.co_name + linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    is_of_layout = bool(re.search(_ABOUT_LAYOUT, code))
    names = re.sub("_?upsample.*", "interpolate", _operator()), called.rpartition(".")[2]
    return is_of_layout or not _ONE_FORMULA.isdisjoint(names)
