"""Recognise PyTorch's errors that have no type of their own, by their text."""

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
# How a traced tensor, a size and a number that depends on data read once they are formatted.
TRACED_VALUE = ("FakeTensor(", *(f"{kind}{digit}" for kind in "su" for digit in range(10)))


def says(error: BaseException, texts: tuple[str, ...]) -> bool:
    return any(text in str(error) for text in texts)
