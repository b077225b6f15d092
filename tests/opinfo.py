"""Run samples from PyTorch's own OpInfo table through the exporter."""

import functools

import torch
from exporting import assert_matches, export, flat_tensors, plain_runner
from torch.utils import _pytree as pytree

TOLERANCE = {
    torch.float32: {"rtol": 1e-4, "atol": 1e-5},
    torch.float64: {"rtol": 1e-7, "atol": 1e-9},
}


@functools.cache
def table():
    from torch.testing._internal.common_methods_invocations import op_db

    return {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}


class Sample:
    """One call, as a function of its tensors alone."""

    def __init__(self, op, sample):
        self.op, self.text = op, sample.summary()
        self.leaves, self.structure = pytree.tree_flatten(
            ((sample.input, *sample.args), sample.kwargs), lambda x: isinstance(x, torch.Size)
        )
        self.inputs = [leaf.detach().clone() for leaf in self.leaves if torch.is_tensor(leaf)]

    def arguments(self, *inputs):
        remaining = iter(inputs)
        leaves = [next(remaining) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.structure)

    def __call__(self, *inputs):
        args, kwargs = self.arguments(*inputs)
        return self.op(*args, **kwargs)


def samples(name, dtype=torch.float32, seed=None):
    """With PyTorch's own fixed values, unless ``seed`` asks for others."""
    op = table()[name]
    torch.manual_seed(seed or 0)
    return [Sample(op, each) for each in op.sample_inputs("cpu", dtype, set_seed=seed is None)]


def as_one_call(chosen):
    """A function that returns a list of every sample's result, and its inputs."""

    def all_samples(*tensors):
        remaining = iter(tensors)
        return [sample(*(next(remaining) for _ in sample.inputs)) for sample in chosen]

    return all_samples, [tensor.clone() for sample in chosen for tensor in sample.inputs]


def assert_samples_export(chosen, invariant=None, fallback=False, **tolerance):
    """Export all samples as one model, which is much quicker than one model each.

    ``invariant(results, sample)`` maps a list of results to what is unique about them, such as
    the product of factors whose signs are free.
    """
    all_samples, inputs = as_one_call(chosen)
    program = export(all_samples, inputs, fallback=fallback)
    results = iter((program if fallback else plain_runner(program))(*inputs))
    for sample in chosen:
        expected = flat_tensors(sample(*(tensor.clone() for tensor in sample.inputs)))
        got = [next(results) for _ in expected]
        try:
            assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in expected]
            if invariant:
                got, expected = invariant(got, sample), invariant(expected, sample)
            assert_matches(got, expected, **tolerance)
        except AssertionError as error:
            raise AssertionError(f"{sample.op.name} on {sample.text}: {error}") from None


def assert_opinfo(name, dtype=torch.float32, invariant=None, fallback=False, **tolerance):
    """Every sample of one operator gives eager's result."""
    chosen = samples(name, dtype)
    assert chosen, f"{name} has no {dtype} samples"
    tolerance = tolerance or TOLERANCE.get(dtype, {})
    for start in range(0, len(chosen), 40):
        assert_samples_export(chosen[start : start + 40], invariant, fallback, **tolerance)
