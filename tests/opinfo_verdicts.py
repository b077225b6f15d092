"""Judge one OpInfo operator: is its export right, refused with an error, or silently wrong?

Nothing here uses opferry's own check to decide that a result is right.
"""

import random
from typing import NamedTuple
from unittest import mock

import numpy as np
import opinfo
import torch
from exporting import Function, export, flat_tensors, plain_runner
from opinfo_invariants import INVARIANTS
from torch.utils import _pytree as pytree

import opferry

RTOL, ATOL = 1e-3, 1e-4
_HALF_TOLERANCE = 1e-2
# OpInfo flags the other operators that return uninitialised memory.
_UNINITIALISED = {"resize_", "resize_as_"}


class Verdict(NamedTuple):
    result: str  # "right", "refused" or "wrong".
    stage: str = ""
    detail: str = ""

    def __str__(self):
        return f"{self.result} ({self.stage})" if self.stage else self.result

    @classmethod
    def parse(cls, text):
        return cls(*text.removesuffix(")").split(" ("))


def unseeded():
    """OpInfo wraps some operators in a fixed seed, which would hide that they are random."""
    return mock.patch(
        "torch.testing._internal.common_methods_invocations.wrapper_set_seed",
        lambda function, *args, **kwargs: function(*args, **kwargs),
    )


def pick_samples(name, seed, count, dtype=torch.float32):
    """Up to ``count`` dense, deterministic samples. None of them if the operator is left out."""
    op = opinfo.table()[name]
    if op.has_nondeterministic_output or name in _UNINITIALISED:
        return []
    if dtype not in op.supported_dtypes("cpu"):
        return []
    random.seed(seed)
    np.random.seed(seed)
    every = opinfo.samples(name, dtype, seed)
    random.Random(f"{seed} {name}").shuffle(every)
    usable, has_values = [], False
    for sample in every:
        if results := _repeatable(sample):
            usable.append(sample)
            # A random operator draws nothing when its result is empty.
            has_values |= any(result.numel() for result in results)
        if has_values and len(usable) >= count:
            break
    return usable[:count] if has_values else []


def _repeatable(sample):
    """The eager results, if there are any, all is dense, and no random number was drawn."""
    state = torch.get_rng_state()
    try:
        results = flat_tensors(_eager(sample))
    except Exception:
        return None
    is_dense = all(x.layout == torch.strided for x in (*sample.inputs, *results))
    return results if is_dense and torch.equal(state, torch.get_rng_state()) else None


def _widened(x):
    return x.cdouble() if x.is_complex() else x.double() if x.is_floating_point() else x


def _eager(sample, widen=False):
    inputs = [x.clone() for x in sample.inputs]
    return sample(*(_widened(x) if widen else x for x in inputs))


def judge(chosen, mode, check=True):
    """A verdict for each sample. They are exported as one model, and split only on an error."""
    function, inputs = opinfo.as_one_call(chosen)
    stage = "translate"
    try:
        if mode == "stock":
            program = torch.onnx.export(Function(function).eval(), tuple(inputs), verbose=False)
        else:
            program = export(function, inputs, fallback=mode == "fallback", check=check)
        stage = "load"
        run = program if mode == "fallback" else plain_runner(program)
        stage = "run"
        results = iter(run(*opinfo.as_one_call(chosen)[1]))
    except Exception as error:
        if len(chosen) == 1:
            return [_refusal(error, stage)]
        step = 1 if len(chosen) <= 6 else len(chosen) // 3
        parts = (chosen[start : start + step] for start in range(0, len(chosen), step))
        return [verdict for part in parts for verdict in judge(part, mode, check)]
    return [compare(results, sample) for sample in chosen]


def _refusal(error, stage):
    if isinstance(error, opferry.ExportError):
        finding = error.report.findings[0]
        return Verdict("refused", finding.stage, finding.message)
    if type(error).__name__ == "TorchExportError":
        stage = "capture"
    return Verdict("refused", stage, str(error.__cause__ or error))


def compare(results, sample):
    """Take this sample's share of the iterator ``results``, and hold it against eager PyTorch."""
    leaves = [leaf for leaf in pytree.tree_leaves(_eager(sample)) if leaf is not None]
    expected, got = flat_tensors(leaves), [next(results, None) for _ in leaves]
    for index, (leaf, ours, theirs) in enumerate(zip(leaves, got, expected, strict=True)):
        if ours is None:
            return Verdict("wrong", detail="a result is missing")
        if not torch.is_tensor(leaf):  # A Python number has no width.
            got[index] = ours = ours.to(theirs.dtype)
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            detail = f"{ours.dtype} {list(ours.shape)}, not {theirs.dtype} {list(theirs.shape)}"
            return Verdict("wrong", detail=detail)
    detail = _difference(got, lambda: expected, sample)
    # Eager float32 has rounding errors of its own, which an export need not repeat.
    if detail and _difference(got, lambda: flat_tensors(_eager(sample, widen=True)), sample):
        return Verdict("wrong", detail=detail)
    return Verdict("right")


def _difference(got, reference, sample):
    invariant = INVARIANTS.get(sample.op.name, lambda results, sample: results)
    try:
        expected = [theirs.to(ours.dtype) for ours, theirs in zip(got, reference(), strict=True)]
        for ours, theirs in zip(invariant(got, sample), invariant(expected, sample), strict=True):
            rtol, atol = RTOL, ATOL
            if not ours.is_floating_point():
                rtol = atol = 0
            elif ours.itemsize == 2:
                rtol = atol = _HALF_TOLERANCE
            torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)
    except Exception as error:
        return str(error)
    return ""
