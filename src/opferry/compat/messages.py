"""Recognise PyTorch's errors that have no type of their own, by their text."""

import re

NO_FAKE_KERNEL = ("no fake impl",)
NO_DATA = (*NO_FAKE_KERNEL, "Cannot access data pointer", "its data is not allocated")
NO_GRADIENT = ("does not require grad", "doesn't require grad")
NO_DERIVATIVE = (
    "is not implemented",
    "no autograd formula",
    "must implement either the backward",
    "trying to differentiate twice",
)
SIZES_REFINED = ("Suggested fixes",)
NO_VIEW = ("Cannot view a tensor",)
UNKNOWN_OUTPUT = ("in output, which is not a known type",)


def says(error: BaseException, texts: tuple[str, ...]) -> bool:
    return any(text in str(error) for text in texts)


def names_a_traced_value(error: BaseException) -> bool:
    """As a fake tensor, a size or a number that depends on data reads once it is formatted."""
    return bool(re.search(r"FakeTensor\(|[su]\d", str(error)))
