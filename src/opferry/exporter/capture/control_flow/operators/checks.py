"""Failures that the file must share with PyTorch: assertions, and errors that the model catches."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opferry.compat.operators import ASSERTIONS, pytree
from opferry.exporter.capture.control_flow.operators.scalars import truth
from opferry.exporter.capture.control_flow.syntax import sources
from opferry.exporter.capture.control_flow.tracing import branches
from opferry.exporter.capture.control_flow.tracing.recording import CURRENT
from opferry.exporter.capture.control_flow.values import Value, condition_in, is_traced

# Where PyTorch's operator raises, ONNX's gives an answer. Others fail in ONNX Runtime too.
_SOLVING = re.compile(
    r".*(cholesky|inv|inverse|solve|eigh?|eigvalsh?|svd|lu_factor|lstsq|matrix_power)"
)
_EXTREMES = re.compile(r"(a|arg|nan)?(max|min|minmax|median|quantile|mode|kthvalue)")
_INDEXING = re.compile(
    r"embedding(_bag)?|gather|one_hot|bincount|index_.*|scatter.*|.*_loss|cross_entropy"
)
_DIVIDING = re.compile(r"_*[ri]?(floordiv|floor_divide|div|divide|mod|remainder|fmod)_*")
_WEIGHING = re.compile("multinomial|bernoulli|poisson|binary_cross_entropy")
_FAILING = (_SOLVING, _EXTREMES, _INDEXING, _DIVIDING, _WEIGHING)


def assertion(function: object) -> Callable[..., Any] | None:
    """What to call for ``torch._assert``, ``torch._check`` or one of their kin."""
    if (place := ASSERTIONS.get(id(function))) is None:
        return None

    def holds(*args: Value, **kwargs: Value) -> Value:
        claim = args[place] if len(args) > place else next(iter(kwargs.values()))
        if not is_traced(claim):
            return NotImplemented
        condition = truth(claim.all() if isinstance(claim, Tensor) else claim)
        if (known := CURRENT.get().known(condition)) is not None:
            return None if known else NotImplemented
        return branches.demand(condition, sources.here(), informs_tracing=True)

    return holds


def require_success(
    name: str, args: Sequence[Value], kwargs: Mapping[str, Value], result: Value
) -> None:
    """Make the file fail where a call in a ``try`` raises, since the file has no handler."""
    if not any(each.fullmatch(name) for each in _FAILING) or not sources.may_be_caught():
        return
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    whole = [x for x in tensors if not x.is_floating_point() and not x.is_complex()]
    results = [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor)]
    tests, are_whole = [], len(whole) == len(tensors)
    if _SOLVING.fullmatch(name):
        tests = [x.isfinite() for x in results]
    elif _EXTREMES.fullmatch(name) and len(tensors) == 1:
        tests = [torch.scalar_tensor(tensors[0].numel()) > 0]
    elif _INDEXING.fullmatch(name) and whole:
        tests = [whole[-(name != "embedding")] >= 0]
    elif _DIVIDING.fullmatch(name) and are_whole and not results[0].is_floating_point():
        tests = [torch.as_tensor(args[not name.startswith("__r")]) != 0]
    elif _WEIGHING.fullmatch(name):
        tests = [tensors[0] >= 0, tensors[0].isfinite(), tensors[0].sum(-1) > 0]
    for test in tests:
        branches.demand(condition_in(test.all()), sources.here())
