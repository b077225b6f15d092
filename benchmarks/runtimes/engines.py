"""Run ONNX files on one runtime: ``python engines.py RUNTIME FILE...``. It imports no PyTorch.

``name.onnx`` reads its calls from ``name.inputs.json``, and its results or its error go to
``name.RUNTIME.json``. A tensor is written as its name, type, shape and bytes.
"""

import base64
import json
import os
import sys
from pathlib import Path

import numpy as np


def encode(array, name=""):
    data = base64.b64encode(array.tobytes()).decode()
    return {"name": name, "type": array.dtype.name, "shape": array.shape, "data": data}


def decode(tensor):
    flat = np.frombuffer(base64.b64decode(tensor["data"]), tensor["type"])
    return flat.reshape(tensor["shape"]).copy()


def load_onnxruntime(onnxruntime, path, outputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)
    return lambda feeds: session.run(outputs, feeds)


def load_openvino(openvino, path, outputs):
    # Without the hint, a processor that has bfloat16 computes in it.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    model = openvino.Core().compile_model(path, "CPU", settings)
    return lambda feeds: list(model(feeds).to_tuple())


def load_tract(tract, path, outputs):
    model = tract.onnx().load(path).into_model().into_runnable()
    return lambda feeds: [result.to_numpy() for result in model.run(list(feeds.values()))]


def load_opencv(cv2, path, outputs):
    def run(feeds):
        network = cv2.dnn.readNetFromONNX(path)  # A network keeps the sizes of its first input.
        for name, array in feeds.items():
            network.setInput(array, name)
        return [np.array(result) for result in network.forward(outputs)]

    return run


LOADERS = {
    "onnxruntime": load_onnxruntime,
    "openvino": load_openvino,
    "tract": load_tract,
    "cv2": load_opencv,
}


def answer(package, path):
    job = json.loads(path.with_suffix(".inputs.json").read_text())
    try:
        run = LOADERS[package.__name__](package, str(path), job["outputs"])
        calls = ({each["name"]: decode(each) for each in call} for call in job["calls"])
        return {"results": [[encode(result) for result in run(feeds)] for feeds in calls]}
    except Exception as error:
        return {"error": " ".join(str(error).split())}


def main(runtime, *files):
    package = __import__(runtime)
    for path in map(Path, files):
        target = path.with_suffix(f".{runtime}.json")
        target.write_text(json.dumps({"error": "The runtime crashed."}))
        if not os.fork():  # A crash must not take the other files with it.
            target.write_text(json.dumps(answer(package, path)))
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
