"""Compare the outputs of an exported model with PyTorch's, on one set of inputs."""

from typing import NamedTuple

from torch import Tensor

from opferry.comparing.report import Report
from opferry.exporter.checking.eager import EagerRun
from opferry.exporter.checking.subject import Subject, as_tensor
from opferry.exporter.checking.tolerance import Tolerance
from opferry.exporter.request.options import Inputs


class Mismatch(NamedTuple):
    """Outputs that differ. Whether that is a fault is for ``locate`` to say."""

    subject: Subject
    inputs: Inputs
    tolerance: Tolerance
    got: list[Tensor]
    expected: list[Tensor]
    random_state: Tensor | None  # After the run in PyTorch.


def compare(
    subject: Subject,
    inputs: Inputs,
    eager: EagerRun,
    tolerance: Tolerance,
    seconds: float | None = None,
) -> Report | Mismatch:
    """Raises a ``TimeoutError`` if ONNX Runtime takes longer than ``seconds``."""
    if eager.wrong_shapes:
        return Report(eager.wrong_shapes)
    feeds = subject.feeds(inputs)
    try:
        subject.load()
    except Exception as error:
        return Report(subject.explain("load", error))
    try:
        got = subject.run(feeds, seconds=seconds)
    except TimeoutError:
        raise
    except Exception as error:
        return Report(subject.explain("run", error))
    expected = [as_tensor(leaf) for leaf in subject.outputs_among(eager.leaves)]
    if tolerance.accepts_all(got, expected):
        return Report()
    return Mismatch(subject, inputs, tolerance, got, expected, eager.random_state)
