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
NO_VIEW = ("Cannot view a tensor",)


def says(error: BaseException, texts: tuple[str, ...]) -> bool:
    return any(text in str(error) for text in texts)
