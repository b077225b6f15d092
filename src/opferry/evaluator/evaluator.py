"""A NumPy evaluator of ONNX models in which any kernel can be replaced."""

import functools
import threading
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from opferry.evaluator import reference
from opferry.evaluator.control_flow import OPERATORS, Body
from opferry.evaluator.kernels import (
    BoundKernel,
    Expected,
    Kernel,
    KernelError,
    Key,
    checked_kernels,
    describe,
    key_of,
    name_of,
)
from opferry.evaluator.native_kernels import KERNELS as NATIVE_KERNELS
from opferry.evaluator.reference import ReferenceKernel
from opferry.graph.loading import ModelLike, all_nodes, densified, load_model


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {key_of(entry.domain, "")[0]: entry.version for entry in proto.opset_import}


class Graph:
    """A graph or a function body: its constants, and one step for each node."""

    def __init__(self, proto: onnx.GraphProto | onnx.FunctionProto, opsets: Mapping[str, int]):
        declared = {info.name: Expected.of(info.type) for info in proto.value_info}
        self.constants: dict[str, np.ndarray] = {}
        if isinstance(proto, onnx.FunctionProto):
            self.inputs, self.outputs = list(proto.input), list(proto.output)
        else:
            self.inputs = [info.name for info in proto.input]
            self.outputs = [info.name for info in proto.output]
            declared |= {info.name: Expected.of(info.type) for info in proto.output}
            for tensor in proto.initializer:
                self.constants[tensor.name] = onnx.numpy_helper.to_array(tensor)
        self.output_types = [declared.get(name, Expected()) for name in self.outputs]
        # Models often declare an output of unknown shape as a scalar, and runtimes let them.
        for name, expected in zip(self.outputs, self.output_types, strict=True):
            if expected.shape == ():
                declared[name] = Expected(expected.dtype)
        self.steps = [Step(node, opsets, declared) for node in proto.node]


class Step:
    """One node, with whatever may run it."""

    def __init__(
        self, node: onnx.NodeProto, opsets: Mapping[str, int], declared: Mapping[str, Expected]
    ) -> None:
        self.node, self.opsets = node, opsets
        self.key = key_of(node.domain, node.op_type)
        self.inputs, self.outputs = list(node.input), list(node.output)
        self.declared = [declared.get(name, Expected()) for name in node.output]
        self.subgraphs = {a.name: Graph(a.g, opsets) for a in node.attribute if a.HasField("g")}
        self._body: Graph | None = None

    @functools.cached_property
    def reference(self) -> ReferenceKernel:
        return ReferenceKernel(self.node, self.opsets)

    def body(self, function: onnx.FunctionProto) -> Graph:
        """The function's body, with this call's attributes in place of the references."""
        if self._body is None:
            body = onnx.FunctionProto()
            body.CopyFrom(function)
            given = {a.name: a for a in (*function.attribute_proto, *self.node.attribute)}
            for node in list(all_nodes(body.node)):
                _resolve(node, given)
            self._body = Graph(body, {**self.opsets, **opsets_of(function)})
        return self._body


def _resolve(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    for index, attribute in reversed(list(enumerate(node.attribute))):
        name, reference = attribute.name, attribute.ref_attr_name
        if reference in given:
            attribute.CopyFrom(given[reference])
            attribute.name = name
        elif reference:
            del node.attribute[index]


class Evaluator:
    """Run an ONNX model node by node in NumPy, on kernels that you can replace.

    Standard operators run on ``onnx.reference``, and those of domain ``opferry`` on NumPy
    versions of the native kernels. A kernel of your own wins over both, in the main graph, in
    subgraphs and in model-local functions. See :doc:`/kernels` for the contract.

    Args:
        model: A path, bytes, a ``ModelProto`` or an ``ONNXProgram``. It is not changed.
        kernels: Maps ``(domain, op_type)`` to a function ``kernel(node, *arrays)``.

    Raises:
        TypeError: If ``model`` or ``kernels`` has the wrong type.
        ValueError: If the model is truncated or is not ONNX.
        OSError: If the file cannot be read.

    Attributes:
        kernel_calls: A ``Counter`` from kernel name to the number of calls so far.
    """

    def __init__(self, model: ModelLike, kernels: Mapping[Key, Kernel] | None = None) -> None:
        self.kernel_calls: Counter[str] = Counter()
        self._counting = threading.Lock()
        self._kernels = checked_kernels(kernels)
        proto = densified(load_model(model))
        self._functions = {(*key_of(f.domain, f.name), f.overload): f for f in proto.functions}
        self._input_types = {info.name: info.type for info in proto.graph.input}
        self._graph = Graph(proto.graph, opsets_of(proto))

    def register_custom_kernel(self, domain: str, op_type: str, kernel: Kernel) -> None:
        """Run ``kernel(node, *arrays)`` for this operator from now on, in this evaluator only."""
        self._kernels.update(checked_kernels({(domain, op_type): kernel}))

    def unregister_custom_kernel(self, domain: str, op_type: str) -> None:
        """Remove your kernel, so that the built-in one, if there is any, runs again.

        :raises KeyError: If you have registered no kernel for this operator.
        """
        if self._kernels.pop(key_of(domain, op_type), None) is None:
            raise KeyError(f"No custom kernel is registered for ({domain!r}, {op_type!r}).")

    def kernel_name(self, domain: str, op_type: str) -> str:
        """Name the kernel that would run for this operator now.

        :return: A name of the form ``<library>:<device>:<domain>:<op_type>``.
        :raises KeyError: If the operator has no kernel.
        """
        key = key_of(domain, op_type)
        if key in self._kernels:
            return name_of(self._kernels[key], key)
        if key in NATIVE_KERNELS:
            return name_of(NATIVE_KERNELS[key], key, "opferry")
        if onnx.defs.has(key[1], key[0]):
            return name_of(None, key, reference.LIBRARY)
        if any(function[:2] == key for function in self._functions):
            return name_of(None, key, "model")
        raise KeyError(f"There is no kernel for ({domain!r}, {op_type!r}).")

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        """Compute the named values, or the model's outputs for ``None``.

        Any value of the main graph may be named, which helps to find where a number goes wrong.

        :return: A list with an array for each name.
        :raises ValueError: If a name is unknown, or an input is missing.
        :raises TypeError: If an input has the wrong type.
        :raises RuntimeError: If a node has no kernel, or its kernel fails.
        """
        if isinstance(output_names, str):
            raise TypeError(f"output_names is a list of names, such as [{output_names!r}].")
        graph = self._graph
        names = list(output_names or graph.outputs)
        known = {*graph.inputs, *graph.constants, *(n for s in graph.steps for n in s.outputs if n)}
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"The model has no value {unknown}; it returns {graph.outputs}.")
        values = self._walk(graph, self._checked_feeds(feeds), {})
        # A result may be a view of a feed or of a weight.
        return [_copy(values[name]) for name in names]

    def _checked_feeds(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if unknown := [name for name in feeds if name not in self._input_types]:
            raise ValueError(f"The model has no input {unknown}; it takes {self._graph.inputs}.")
        checked = {}
        for name, declared in self._input_types.items():
            value, dtype = feeds.get(name), Expected.of(declared).dtype
            if value is None and name in self._graph.constants:
                continue
            if value is None and not declared.HasField("optional_type"):
                raise ValueError(f"Input {name!r} is missing from the feeds.")
            if dtype is not None:
                typed = hasattr(value, "dtype") and dtype != np.dtype(object)
                value = np.asarray(value, None if typed else dtype)
                if value.dtype != dtype:
                    raise TypeError(f"Input {name!r} is {value.dtype}; the model expects {dtype}.")
            checked[name] = _copy(value)
        return checked

    def _walk(
        self, graph: Graph, inputs: Mapping[str, Any], outer: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        local = {**graph.constants, **inputs, "": None}
        values = ChainMap(local, outer)  # type: ignore[arg-type]
        for step in graph.steps:
            try:
                arguments = [values[name] for name in step.inputs]
            except KeyError as error:
                raise ValueError(
                    f"Nothing computes {error} before {describe(step.node)} reads it."
                ) from None
            results = self._run_step(step, arguments, values)
            if any(step.outputs[len(results) :]):
                raise KernelError(
                    f"Kernel {self.kernel_name(*step.key)!r} at {describe(step.node)} returned "
                    f"{len(results)} output(s), but the node has {len(step.outputs)}."
                )
            local.update(pair for pair in zip(step.outputs, results, strict=False) if pair[0])
        return values

    def _call(self, graph: Graph, outer: Mapping[str, Any], inputs: Sequence[Any]) -> list[Any]:
        # A call may leave out its last inputs: they are absent, or have an initializer.
        absent = {name: None for name in graph.inputs if name not in graph.constants}
        values = self._walk(graph, absent | dict(zip(graph.inputs, inputs, strict=False)), outer)
        return [values[name] for name in graph.outputs]

    def _run_step(self, step: Step, inputs: list[Any], scope: Mapping[str, Any]) -> Sequence[Any]:
        try:
            name = self.kernel_name(*step.key)
        except KeyError:
            raise KernelError(
                f"There is no kernel {name_of(None, step.key)!r} for {describe(step.node)}. Add "
                f"one with register_custom_kernel({step.key[0]!r}, {step.key[1]!r}, kernel)."
            ) from None
        with self._counting:
            self.kernel_calls[name] += 1
        kernel = self._kernels.get(step.key, NATIVE_KERNELS.get(step.key))
        if kernel is not None:
            return _run_kernel(step, kernel, name, inputs)
        try:
            return self._run_built_in(step, inputs, scope)
        except KernelError:
            raise
        except Exception as error:
            raise KernelError(
                f"Kernel {name!r} at {describe(step.node)} raised {type(error).__name__}: {error}"
            ) from error

    def _run_built_in(
        self, step: Step, inputs: list[Any], scope: Mapping[str, Any]
    ) -> Sequence[Any]:
        domain, op_type = step.key
        if not domain and op_type in OPERATORS:
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in step.node.attribute}
            for name, graph in step.subgraphs.items():
                run = functools.partial(self._call, graph, scope)
                attributes[name] = Body(run, len(graph.inputs), graph.output_types)
            return OPERATORS[op_type](attributes, *inputs)
        if onnx.defs.has(op_type, domain):
            return step.reference(step.node, *inputs)
        function = self._functions[domain, op_type, step.node.overload]
        return self._call(step.body(function), {}, inputs)


def _run_kernel(step: Step, kernel: Kernel, name: str, inputs: list[Any]) -> list[Any]:
    inferred = reference.inferred_outputs(step.node, step.opsets, inputs)
    expected = [
        b if b.dtype is not None else a for a, b in zip(step.declared, inferred, strict=True)
    ]
    # The kernel may keep its inputs, reuse its results or edit its node, and harm nothing.
    node = onnx.NodeProto()
    node.CopyFrom(step.node)
    results = BoundKernel(node, kernel, name, expected)([_copy(x, writeable=False) for x in inputs])
    return [_copy(result) for result in results]


def _copy(value: Any, writeable: bool = True) -> Any:
    if isinstance(value, list):
        return [_copy(item, writeable) for item in value]
    if isinstance(value, np.ndarray):
        value = value.copy()
        value.flags.writeable = writeable
        # NumPy refuses to make a view of a read-only array writeable.
        return value if writeable else value.view()
    return value
