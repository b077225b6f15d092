"""Write a model to a stream, or to a path so that a failure leaves the old model or the new one."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import onnx_ir as ir

#: A path or a binary stream.
Destination = Any
# One protobuf holds 2 GB, and the nodes need some of that.
_MOST_IN_ONE_FILE = 1900 << 20


def _is_special(path: Path) -> bool:
    """Whether it is a pipe, a device or the like, which a rename would destroy."""
    return path.exists() and not path.is_file()


def require_writable(f: Destination) -> None:
    """Raise the error that writing to ``f`` would, and that a rename over it would not."""
    if f is None or hasattr(f, "write"):
        return
    if not isinstance(f, str | os.PathLike):
        raise TypeError(f"f must be a path or a binary stream, not {type(f).__name__}.")
    if Path(f).is_dir():
        raise IsADirectoryError(f"Cannot save the model as {str(f)!r}: that is a folder.")
    if not Path(f).exists() and not Path(f).resolve().parent.is_dir():
        raise FileNotFoundError(f"Cannot save the model as {str(f)!r}: its folder does not exist.")
    if Path(f).is_file():
        os.close(os.open(f, os.O_WRONLY))


def write_model(model: ir.Model, f: Destination, external_data: bool) -> None:
    """The weights go to ``<name>.data`` if that is asked for and possible, or if they must."""
    require_writable(f)
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    is_large = sum(v.const_value.nbytes for v in values if v.const_value) > _MOST_IN_ONE_FILE
    if hasattr(f, "write") or _is_special(Path(f)):
        if is_large:
            raise ValueError(
                "The weights are too large for one ONNX file, and a stream or a pipe has no place "
                "for a second. Save the model to an ordinary path."
            )
        with contextlib.nullcontext(f) if hasattr(f, "write") else open(f, "wb") as stream:
            stream.write(ir.to_proto(model).SerializeToString())
        return
    # A runtime looks for the weights beside the path that it was given. If that is a link from
    # another folder, only a single file loads by both of its paths.
    path, folder = Path(f).resolve(), Path(f).parent.resolve()
    data = folder / f"{path.name}.data"
    is_split = is_large or (external_data and folder == path.parent)
    if is_split and _is_special(data):
        raise FileExistsError(f"Cannot save the weights as {str(data)!r}: it is no ordinary file.")
    require_writable(data if is_split else None)
    prefix = f".{path.name}.saving-"
    with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as staging:
        moves = _stage(model, Path(staging, "final"), path, data if is_split else None)
        if len(moves) > 1 and path.exists():
            # No rename replaces two files at once. So the new model first takes over with its
            # weights under a spare name, which frees the name that the old one read from.
            spare = folder / f"{Path(staging).name}.data"
            moves = _stage(model, Path(staging, "interim"), path, spare) + moves
        for staged, target in moves:
            shutil.move(staged, target)
    for left in (each for each in folder.iterdir() if each.name.startswith(prefix)):
        with contextlib.suppress(OSError):  # Also what an earlier save left when it died.
            (shutil.rmtree if left.is_dir() else os.remove)(left)


def _stage(model: ir.Model, folder: Path, path: Path, data: Path | None) -> list[tuple[Path, Path]]:
    """Write the files into a new folder. Return each with its destination, the weights first."""
    folder.mkdir()
    ir.save(model, folder / path.name, external_data=data and data.name)
    moves = [(folder / target.name, target) for target in filter(None, (data, path))]
    moves = [move for move in moves if move[0].exists() and move[0].stat().st_size]
    for staged, target in moves:
        # New weights are as private as the model that they belong to.
        if (old := target if target.exists() else path).exists():
            with contextlib.suppress(PermissionError, AttributeError):
                os.chown(staged, old.stat().st_uid, old.stat().st_gid)
            shutil.copymode(old, staged)
    return moves
