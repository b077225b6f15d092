"""Write an exported program to a path or a stream."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch

# One protobuf holds 2 GB, and the nodes need some of that.
_MOST_IN_ONE_FILE = 1900 << 20


def _is_special(path: Path) -> bool:
    """Whether it is a pipe, a device or the like, which a rename would destroy."""
    return path.exists() and not path.is_file()


def require_writable(f: Any) -> None:
    """Fail before the export, not after it."""
    if f is None or hasattr(f, "write"):
        return
    if not isinstance(f, str | os.PathLike):
        raise TypeError(f"f must be a path or a binary stream, not {type(f).__name__}.")
    if Path(f).is_dir():
        raise IsADirectoryError(f"Cannot save the model as {str(f)!r}: that is a folder.")
    if not Path(f).exists() and not Path(f).resolve().parent.is_dir():
        raise FileNotFoundError(f"Cannot save the model as {str(f)!r}: its folder does not exist.")


def _weights(program: Any, graph: ir.Graph) -> list[ir.Value]:
    signature = program.exported_program.graph_signature
    names = {*signature.parameters, *signature.buffers} - {*signature.non_persistent_buffers}
    return [value for name, value in graph.initializers.items() if name in names]


@contextlib.contextmanager
def weights_kept_apart(program: torch.onnx.ONNXProgram, options: dict[str, Any]) -> Iterator[None]:
    """No pass may fold a weight into a constant if the file is to take it as an input."""
    graph = program.model.graph
    weights = [] if options["export_params"] else _weights(program, graph)
    graph.inputs.extend(weights)
    yield
    del graph.inputs[len(graph.inputs) - len(weights) :]


def _as_saved(program: torch.onnx.ONNXProgram, options: dict[str, Any]) -> ir.Model:
    model = program.model.clone()
    graph = model.graph
    # An initializer that is an input already is the first value of some state, and stays.
    stored = [value for value in graph.initializers.values() if not value.is_graph_input()]
    if not options["dynamo"]:
        # Scripts for the old exporter do not feed an input that the model ignores.
        for value in list(graph.inputs):
            if not (value.uses() or value.is_graph_output() or value.is_initializer()):
                graph.inputs.remove(value)
    if not options["export_params"]:
        graph.inputs.extend(value for value in _weights(program, graph) if value in stored)
        for value in stored:
            del graph.initializers[value.name or ""]
            tensor, value.const_value = value.const_value, None
            if not value.is_graph_input():
                graph.append(ir.node("Constant", [], {"value": tensor}, outputs=[value]))
        graph.sort()
    elif options["keep_initializers_as_inputs"]:
        graph.inputs.extend(stored)
    return model


def save(program: torch.onnx.ONNXProgram, f: Any, options: dict[str, Any]) -> None:
    model = _as_saved(program, options)
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    is_large = sum(v.const_value.nbytes for v in values if v.const_value) > _MOST_IN_ONE_FILE
    if hasattr(f, "write") or _is_special(Path(f)):
        if is_large:
            raise ValueError(
                "The weights are too large for one ONNX file, and a stream or a pipe has no place "
                "for a second. Save the model to an ordinary path."
            )
        onnx.save(ir.to_proto(model), f)
        return
    # A runtime looks for the weights beside the path that it was given. If that is a link from
    # another folder, only a single file loads by both of its paths.
    path, folder = Path(f).resolve(), Path(f).parent.resolve()
    is_split = is_large or (options["external_data"] and folder == path.parent)
    _replace_files(model, path, folder / f"{path.name}.data" if is_split else None)


def _replace_files(model: ir.Model, path: Path, data: Path | None) -> None:
    """Write beside the destination and rename, so that a failure leaves the old files whole."""
    if data is not None and _is_special(data):
        raise FileExistsError(
            f"Cannot save the weights as {str(data)!r}: that is no ordinary file."
        )
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        ir.save(model, Path(folder, path.name), external_data=data and data.name)
        for target in filter(None, (data, path)):
            staged = Path(folder, target.name)
            if staged.exists() and staged.stat().st_size:
                # New weights are as private as the model that they belong to.
                if (old := target if target.exists() else path).exists():
                    with contextlib.suppress(PermissionError, AttributeError):
                        os.chown(staged, old.stat().st_uid, old.stat().st_gid)
                    shutil.copymode(old, staged)
                shutil.move(staged, target)
