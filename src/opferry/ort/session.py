"""An ONNX Runtime session that can call Python kernels."""

import contextlib
import ctypes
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


# Each with an operator that it serves. An installation may have neither.
_LIBRARIES = (library_path, (_NATIVE, "Log")), (bridge.bridge_path, (bridge.DOMAIN, bridge.OP_TYPE))
_BOUND_FEEDS = ("_numpy_obj_references", "_bound_inputs")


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
        ort_options.update(providers=providers, provider_options=provider_options)
        if _is_in_ort_format(model):
            if kernels:
                raise ValueError("Python kernels need the .onnx file: an .ort file is compiled.")
            self._hosted = []
            with contextlib.suppress(FileNotFoundError):  # The file may not need the plugin.
                options.register(sess_options or own_options, [(library_path(), _NATIVE, "Log")])
            self._start(model, sess_options or own_options, **ort_options)
            return
        rewritten = load_ir(model)
        self._hosted = host_kernels(rewritten, kernels, self._host, providers, allow_torch)

        # Only a library of the caller's can serve these.
        known = {*schemas(), *NATIVE_KERNELS, (bridge.DOMAIN, bridge.OP_TYPE)}
        foreign = [n for n in rewritten.graph.all_nodes() if (n.domain, n.op_type) not in known]
        domains = {node.domain for node in every_node(rewritten)}
        libraries = [(path(), *served) for path, served in _LIBRARIES if served[0] in domains]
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
        source = model
        if self._hosted or not isinstance(model, str | os.PathLike | bytes):
            source, self._weights = weights.hand_over(rewritten, None if shared else own_options)
        try:
            self._start(source, own_options, **ort_options)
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
        feeds = input_dict_ort_values.values()
        run = super().run_with_ort_values
        return self._guard(run, feeds, output_names, input_dict_ort_values, run_options)

    def run_with_iobinding(self, iobinding: onnxruntime.IOBinding, run_options: Any = None) -> None:
        tables = (getattr(iobinding, name, {}) for name in _BOUND_FEEDS)
        feeds = (feed for table in tables for feed in table.values())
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
        arrays = (getattr(feed, "_numpy_obj", feed) for feed in feeds)  # An OrtValue may wrap one.
        loan = [x for x in arrays if isinstance(x, np.ndarray) and x.nbytes >= bridge.LARGE]
        self._host.loans[id(loan)] = loan
        try:
            return run(*arguments)
        except Exception as error:
            if (failure := bridge.failure_behind(error)) is None:
                raise
            if isinstance(failure, Exception) and not isinstance(failure, KernelError):
                # The bridge itself failed, and only ORT's message says at which node.
                raise KernelError(f"{error}: {failure}") from failure
        finally:
            del self._host.loans[id(loan)]
        try:
            raise failure
        finally:
            del failure  # The traceback holds this frame.


def _is_in_ort_format(model: ModelLike) -> bool:
    if isinstance(model, str | os.PathLike):
        with open(model, "rb") as file:
            model = file.read(8)
    return isinstance(model, bytes) and model[4:8] == b"ORTM"


def _no_kernel(node: ir.Node) -> KernelError:
    return KernelError(
        f"There is no kernel for {describe(ir.serde.serialize_node(node))}: it is not a registered "
        f"function/op. Pass kernels={{{(node.domain, node.op_type)!r}: kernel}}, or register its "
        "library on sess_options."
    )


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
