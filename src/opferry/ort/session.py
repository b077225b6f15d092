"""An ONNX Runtime session that can call Python kernels."""

import contextlib
import ctypes
import functools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from opferry.compat.sessions import SteadySession
from opferry.evaluator.kernels import Kernel, KernelError, Key, checked_kernels, describe
from opferry.evaluator.native_kernels import KERNELS as NATIVE_KERNELS
from opferry.graph.editing import every_node
from opferry.graph.loading import ModelLike, load_ir
from opferry.ort import bridge, options, weights
from opferry.ort.library import library_path
from opferry.ort.python_kernels import host_kernels
from opferry.ort.types import schemas

_NATIVE = "opferry"
# ORT computes with these types, but its `run` cannot convert them from or to arrays.
_EXOTIC = ("tensor(bfloat16", "tensor(float8")


class InferenceSession(SteadySession):
    """An ``onnxruntime.InferenceSession`` with the native operators, and with Python kernels.

    The graph runs in ONNX Runtime, which calls Python only for

    - the nodes that ``kernels`` serves, custom or standard;
    - standard nodes that it has no kernel for at their type, such as a float64 ``Conv``. These
      run on ``onnx.reference``, and one warning names them;
    - the nodes left to PyTorch by ``export(..., fallback=True)``, given ``allow_torch``.

    If a kernel fails, the run raises a ``RuntimeError`` that names the node and has the kernel's
    exception as its cause. The session remains usable. See :doc:`/kernels` for the contract.

    Args:
        model: A path, bytes, a ``ModelProto`` or an ``ONNXProgram``. It is not changed. A model
            in the ``.ort`` format runs too, but without Python kernels.
        sess_options: Your ``onnxruntime.SessionOptions``. They can be used again.
        providers: As for ``onnxruntime.InferenceSession``. Python kernels run on the CPU.
        provider_options: As for ``onnxruntime.InferenceSession``.
        kernels: Maps ``(domain, op_type)`` to a function ``kernel(node, *arrays)``.
        allow_torch: Import PyTorch, if the model has fallback nodes, and run them with it.
        path_or_bytes: ONNX Runtime's name for ``model``.
        ort_options: ONNX Runtime's other arguments, such as ``disabled_optimizers``.

    Raises:
        TypeError: If ``model`` or ``kernels`` has the wrong type.
        ValueError: If the model is truncated or is not ONNX.
        OSError: If the file cannot be read.
        RuntimeError: If a custom node has no kernel, or needs PyTorch without ``allow_torch``.

    Attributes:
        kernel_calls: A ``Counter`` from the name of a Python kernel to its calls so far.
    """

    def __init__(
        self,
        model: ModelLike = None,
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        kernels: Mapping[Key, Kernel] | None = None,
        allow_torch: bool = False,
        path_or_bytes: ModelLike = None,
        **ort_options: Any,
    ) -> None:
        if (model is None) == (path_or_bytes is None):
            raise TypeError("Give the model once: first, as model= or as path_or_bytes=.")
        model = path_or_bytes if model is None else model
        kernels = checked_kernels(kernels)
        own_options = options.copy_of(sess_options)
        self._host = bridge.Host()
        self.kernel_calls: Counter[str] = self._host.calls
        self.disabled_optimizers = list(ort_options.pop("disabled_optimizers", None) or ())
        start = functools.partial(
            self._start, providers=providers, provider_options=provider_options, **ort_options
        )
        if _is_in_ort_format(model):
            if kernels:
                raise ValueError("Python kernels need the .onnx file: an .ort file is compiled.")
            self._hosted = []
            with contextlib.suppress(FileNotFoundError):  # The file may not need the plugin.
                options.register(sess_options or own_options, [(library_path(), _NATIVE, "Log")])
            start(model, sess_options or own_options)
            return
        rewritten = load_ir(model)
        self._hosted = host_kernels(rewritten, kernels, self._host, providers, allow_torch)

        foreign = _foreign_nodes(rewritten)
        libraries = _libraries_for(rewritten)
        shared = sess_options is not None and bool(foreign or sess_options.has_providers())
        if shared:
            # A copy would lose the caller's library or providers.
            own_options = sess_options
            options.register(own_options, libraries)
        else:
            for path, _, _ in libraries:
                own_options.register_custom_ops_library(path)

        self.disabled_optimizers += options.unsafe_optimizers(rewritten, own_options)
        on_disk = weights.external_tensors(rewritten)
        if isinstance(model, str | os.PathLike | bytes) and not self._hosted:
            source = model
        else:
            source, self._weights = weights.hand_over(rewritten, None if shared else own_options)
        try:
            start(source, own_options)
        except Exception as error:
            weights.check_readable(on_disk)
            if unserved := [n for n in foreign if f":{n.op_type}(-1) is not a" in str(error)]:
                raise _no_kernel(unserved[0]) from error
            raise

    def _start(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        ends = (*self.get_inputs(), *self.get_overridable_initializers(), *self.get_outputs())
        self._exotic = any(end.type.startswith(_EXOTIC) for end in ends)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: onnxruntime.RunOptions | None = None,
    ) -> Any:
        """Run the model, as ONNX Runtime's ``run`` does. Arrays may be bfloat16 or float8 too.

        :return: A list with an array for each of ``output_names``, or for every output if ``None``.
        :raises RuntimeError: If a Python kernel fails. ONNX Runtime's own errors pass through.
        """
        if self._exotic:
            feed = {name: _to_ort(name, value) for name, value in input_feed.items()}
            return list(map(_from_ort, self.run_with_ort_values(output_names, feed, run_options)))
        if not self._hosted:
            return super().run(output_names, input_feed, run_options)
        return self._guard(super().run, input_feed.values(), output_names, input_feed, run_options)

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> Any:
        feeds = map(_array_behind, input_dict_ort_values.values())
        run = super().run_with_ort_values
        return self._guard(run, feeds, output_names, input_dict_ort_values, run_options)

    def run_with_iobinding(self, iobinding: onnxruntime.IOBinding, run_options: Any = None) -> None:
        feeds = (
            *getattr(iobinding, "_numpy_obj_references", {}).values(),
            *map(_array_behind, getattr(iobinding, "_bound_inputs", {}).values()),
        )
        self._guard(super().run_with_iobinding, feeds, iobinding, run_options)

    def run_with_ortvaluevector(self, *args: Any, **kwargs: Any) -> None:
        run = super().run_with_ortvaluevector
        self._guard(lambda: run(*args, **kwargs), ())

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[Any, Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        if not self._hosted:
            return super().run_async(output_names, input_feed, callback, user_data, run_options)

        def work(feed: Mapping[str, Any]) -> None:
            try:
                results, error = self.run(output_names, feed, run_options), ""
            except BaseException as failure:
                results, error = [], str(failure) or type(failure).__name__
            callback(results, user_data, error)

        # On ORT's own threads a kernel would wait for the GIL, while the thread that holds it,
        # freeing the session, waits for them.
        threading.Thread(target=work, args=(dict(input_feed),)).start()

    def _guard(self, run: Callable[..., Any], feeds: Iterable[Any], *arguments: Any) -> Any:
        """Run, and raise what a kernel raised in place of ORT's account of it."""
        loan = [x for x in feeds if isinstance(x, np.ndarray) and x.nbytes >= bridge.LARGE]
        try:
            if loan:
                self._host.loans[id(loan)] = loan
            return run(*arguments)
        except Exception as error:
            if (failure := bridge.failure_behind(error)) is None:
                raise
            if isinstance(failure, Exception) and not isinstance(failure, KernelError):
                # The bridge itself failed, and only ORT's message says at which node.
                raise KernelError(f"{error}: {failure}") from failure
        finally:
            if loan:
                self._host.loans.pop(id(loan), None)
        try:
            raise failure
        finally:
            del failure  # The traceback holds this frame.


def _libraries_for(model: ir.Model) -> list[tuple[str, str, str]]:
    """The path, domain and one operator of each that it needs. An installation may have neither."""
    domains = {node.domain for node in every_node(model)}
    ours = (library_path, _NATIVE, "Log"), (bridge.bridge_path, bridge.DOMAIN, bridge.OP_TYPE)
    return [(path(), domain, op_type) for path, domain, op_type in ours if domain in domains]


def _is_in_ort_format(model: ModelLike) -> bool:
    if isinstance(model, str | os.PathLike):
        with open(model, "rb") as file:
            model = file.read(8)
    return isinstance(model, bytes) and model[4:8] == b"ORTM"


def _foreign_nodes(model: ir.Model) -> list[ir.Node]:
    """The nodes that only a library of the caller's can serve."""
    known = {*schemas(), *NATIVE_KERNELS, (bridge.DOMAIN, bridge.OP_TYPE)}
    return [node for node in model.graph.all_nodes() if (node.domain, node.op_type) not in known]


def _no_kernel(node: ir.Node) -> KernelError:
    return KernelError(
        f"There is no kernel for {describe(ir.serde.serialize_node(node))}: it is not a registered "
        f"function/op. Pass kernels={{{(node.domain, node.op_type)!r}: kernel}}, or register its "
        "library on sess_options."
    )


def _array_behind(value: Any) -> np.ndarray | None:
    return getattr(value, "_numpy_obj", None)


def _to_ort(name: str, value: Any) -> onnxruntime.OrtValue:
    if isinstance(value, onnxruntime.OrtValue):
        return value
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind in "OSU":
        raise TypeError(
            f"Input {name!r} must be an array of numbers or an OrtValue, because this model takes "
            "or returns bfloat16 or float8."
        )
    return weights.ort_value(np.asarray(value))


def _from_ort(value: onnxruntime.OrtValue) -> np.ndarray:
    if not value.data_type().startswith(_EXOTIC):
        return value.numpy()
    array = np.empty(value.shape(), ir.DataType(value.element_type()).numpy())
    ctypes.memmove(array.ctypes.data, value.data_ptr() if array.size else 0, array.nbytes)
    return array
