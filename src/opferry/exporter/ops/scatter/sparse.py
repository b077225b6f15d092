"""Products with a sparse matrix, as a gather and a scatter over its entries.

ONNX has no sparse values. During capture a sparse tensor that the model builds is the dense one
that it stands for, with its entries noted beside it. A product reads the entries alone, so the
dense tensor is computed only if some other operator needs it.
"""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from opferry.compat.modules import own_tables
from opferry.compat.tracing import FakeTensor, untraced, version_of
from opferry.exporter.ops.scatter.extreme import group_count
from opferry.exporter.registry import capture_patch, during_capture


class _Entries(NamedTuple):
    indices: Tensor  # One row for each sparse axis.
    values: Tensor
    version: int  # An in-place change to the tensor leaves its entries behind.


_ENTRIES = WeakIdKeyDictionary()


@during_capture
def _sparse_state_as_constants(model: torch.nn.Module, stack: ExitStack) -> None:
    """Capture hides the data of buffers and parameters, but not those of plain attributes."""
    stack.callback(_ENTRIES.clear)
    for module in model.modules():
        for table in own_tables(module)[:2]:
            for name, tensor in list(table.items()):
                if tensor is not None and tensor.layout != torch.strided:
                    table[name], vars(module)[name] = None, tensor.detach()
                    stack.callback(table.__setitem__, name, tensor)
                    stack.callback(vars(module).pop, name)


def _entries(x: object) -> _Entries | None:
    if not isinstance(x, Tensor):
        return None
    if x not in _ENTRIES and x.layout != torch.strided and not isinstance(x, FakeTensor):
        with untraced():
            stored = x.detach().to_sparse_coo().coalesce()
            _ENTRIES[x] = _Entries(stored.indices().clone(), stored.values().clone(), version_of(x))
    entries = _ENTRIES.get(x)
    return entries if entries and entries.version == version_of(x) else None


@capture_patch(torch.sparse_coo_tensor)
def _from_entries(indices: Any, values: Any = None, size: Any = None, **options: Any) -> Any:
    if values is None:
        return NotImplemented
    indices = torch.as_tensor(indices, dtype=torch.int64)
    values = torch.as_tensor(values, dtype=options.get("dtype"))
    if size is None:
        size = [*map(group_count, indices.unbind()), *values.shape[1:]]
    dense = values.new_zeros(size).index_put(indices.unbind(), values, accumulate=True)
    _ENTRIES[dense] = _Entries(indices, values, version_of(dense))
    return dense


@capture_patch(Tensor.to_sparse)
def _to_sparse(x: Tensor, *args: object, **kwargs: object) -> Any:
    if args or kwargs or x.layout != torch.strided:
        return NotImplemented
    indices = x.nonzero().T
    return _from_entries(indices, x[indices.unbind()], x.shape)


@capture_patch(Tensor.coalesce)
def _coalesce(x: Tensor) -> Any:
    return x if _entries(x) else NotImplemented


@capture_patch(Tensor.to_dense)
def _to_dense(x: Tensor, *args: object, **kwargs: object) -> Any:
    entries = None if args or kwargs else _entries(x)
    return _from_entries(*entries[:2], x.shape).clone() if entries else NotImplemented


@capture_patch(Tensor.t, torch.t, Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]
def _transposed(x: Tensor) -> Any:
    entries = _matrix_entries(x)
    if not entries:
        return NotImplemented
    return _from_entries(entries.indices.flip(0), entries.values, x.shape[::-1])


def _matrix_entries(x: Any) -> _Entries | None:
    entries = _entries(x)
    return entries if entries and x.dim() == 2 and entries.values.dim() == 1 else None


def _spread(entries: _Entries, read: int, size: int, dense: Tensor, axis: int) -> Tensor:
    """Sum over the sparse matrix's axis ``read`` and the dense operand's ``axis``."""
    if dense.layout != torch.strided:
        dense = _to_dense(dense)
    values = entries.values[:, None] if axis == -2 else entries.values
    terms = dense.index_select(axis, entries.indices[read]) * values
    shape = list(terms.shape)
    shape[axis] = size
    return terms.new_zeros(shape).index_add(axis, entries.indices[1 - read], terms)


@capture_patch(torch.matmul, torch.mm, torch.mv, torch.sparse.mm)
@capture_patch(Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.mv)
def _product(*operands: Any, **options: Any) -> Any:
    if options or len(operands) != 2:
        return NotImplemented
    left, right = operands
    if entries := _matrix_entries(left):
        return _spread(entries, 1, left.shape[0], right, -2 if right.dim() > 1 else -1)
    if entries := _matrix_entries(right):
        return _spread(entries, 0, right.shape[1], left, -1)
    return NotImplemented


@capture_patch(torch.addmm, torch.sparse.addmm, Tensor.addmm)
def _add_product(*operands: Any, beta: complex = 1, alpha: complex = 1, **options: Any) -> Any:
    product = _product(*operands[1:], **options)
    if product is NotImplemented:
        return product
    return alpha * product if beta == 0 else alpha * product + beta * operands[0]
