"""Which part of PyTorch asks a question about a size, as its stack shows."""

import itertools
import sys
from collections.abc import Iterator
from types import FrameType

_BROADCASTING = {"_broadcast_shapes", "infer_size", "expand", "check_same_shape"}
_LAYOUT: set[str] = set()


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        path = frame.f_code.co_filename
        if not path.endswith(
            (
                "sym_node.py",
                "symbolic_shapes.py",
                "torch/__init__.py",
                "askers.py",
                "size_questions.py",
                "oracle.py",
                "compat/shapes.py",
                "patching.py",
                "recording.py",
            )
        ):
            yield frame
        frame = frame.f_back


def is_broadcasting() -> bool:
    names = [f.f_code.co_name for f in itertools.islice(_frames(), 2)]
    LOG("EXPECT", None, None)
    return not _BROADCASTING.isdisjoint(names)


def decides_layout_only() -> bool:
    return True


def LOG(question, harmless, answers):
    import os

    if os.environ.get("QLOG"):
        fs = list(itertools.islice(_frames(), 40))
        op = next(
            (
                str(f.f_locals[k])
                for f in fs
                for k in ("func", "operator", "self")
                if "Op" in type(f.f_locals.get(k)).__name__
                and "ops" in type(f.f_locals.get(k)).__module__
            ),
            "",
        )
        where = " < ".join(
            f"{os.path.basename(f.f_code.co_filename)}:{f.f_code.co_name}:{f.f_lineno}"
            for f in fs[:2]
        )
        with open(os.environ["QLOG"], "a") as file:
            print(type(answers).__name__, op, where, question, sep="\t", file=file)
