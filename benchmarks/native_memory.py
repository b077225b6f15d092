"""For native.py: print the peak bytes that one run of FOLDER/model.onnx adds. Linux only."""

import re
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort

import opferry


def peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


folder = Path(sys.argv[1])
options = ort.SessionOptions()
options.register_custom_ops_library(opferry.library_path())
options.intra_op_num_threads = 1
session = ort.InferenceSession(folder / "model.onnx", options)
arrays = np.load(folder / "inputs.npz").values()
feeds = {each.name: array for each, array in zip(session.get_inputs(), arrays, strict=True)}
before = peak()
session.run(None, feeds)
print(peak() - before)
