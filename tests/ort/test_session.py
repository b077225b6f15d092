"""What is particular to Python kernels inside ONNX Runtime."""

import gc
import json
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
from kernel_models import abs_model, custom_model, parse

import opferry

X = np.array([-2, 3, -5], np.float32)
ABS = {("", "Abs"): lambda node, x: np.abs(x)}
NATIVE = "g (float[N] x) => (float[N] y) { a = Abs(x) y = opferry.Log(a) }"


def session_of(kernel, model=None, options=None):
    return opferry.InferenceSession(model or abs_model(), options, kernels={("", "Abs"): kernel})


def run_script(text):
    tests = os.path.dirname(os.path.dirname(__file__))
    script = f"import sys; sys.path.append({tests!r})\n{textwrap.dedent(text)}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()


def test_is_a_real_session_with_io_binding():
    session = opferry.InferenceSession(abs_model(), kernels=ABS)
    assert isinstance(session, onnxruntime.InferenceSession)
    assert [(i.name, i.shape) for i in session.get_inputs()] == [("x", ["N"])]
    session.set_providers(["CPUExecutionProvider"])
    out, binding = np.zeros(3, np.float32), session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cpu", 0, np.float32, [3], out.ctypes.data)
    session.run_with_iobinding(binding)
    assert out.tolist() == [2, 3, 5]
    binding.bind_cpu_input("x", np.ones(9, np.float32))
    with pytest.raises(RuntimeError, match="the_abs"):
        session.run_with_iobinding(binding)


def test_fusions_do_not_swallow_a_replaced_node():
    text = """g (float[2, 2] x) => (float[2, 2] y)
      <float[2, 2] w = {1, 0, 0, 1}, float[2] b = {1, 1}>
      { m = MatMul(x, w) a = Add(m, b) y = Relu(a) }"""
    kernels = {("", "Relu"): lambda node, x: -x}
    (y,) = opferry.InferenceSession(parse(text), kernels=kernels).run(
        None, {"x": np.eye(2, dtype="f")}
    )
    assert y.tolist() == [[-2, -1], [-1, -2]]


def test_options_apply_and_stay_reusable(tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.intra_op_num_threads = 2
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("N", 3)
    session = opferry.InferenceSession(parse(NATIVE), options, kernels=ABS)
    session.run(None, {"x": X})
    used = session.get_session_options()
    assert used.intra_op_num_threads == options.intra_op_num_threads == 2
    assert used.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert session.get_inputs()[0].shape == [3]
    with open(session.end_profiling()) as file:
        assert "Abs_a_kernel_time" in {event["name"] for event in json.load(file)}
    assert len(list(tmp_path.iterdir())) == 1 and options.enable_profiling

    options.enable_profiling = False
    with pytest.raises(Exception, match="not a registered"):
        onnxruntime.InferenceSession(parse(NATIVE).SerializeToString(), options)
    options.register_custom_ops_library(opferry.library_path())
    for each in (
        opferry.InferenceSession(parse(NATIVE), options, kernels=ABS),
        onnxruntime.InferenceSession(parse(NATIVE).SerializeToString(), options),
    ):
        np.testing.assert_allclose(each.run(None, {"x": X})[0], np.log([2, 3, 5]), rtol=1e-6)


@pytest.mark.parametrize("registered", [False, True])
def test_the_callers_own_library_works_beside_kernels(registered):
    extensions = pytest.importorskip("onnxruntime_extensions", reason="it supplies a third library")
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(extensions.get_library_path())
    if registered:
        options.register_custom_ops_library(opferry.library_path())
    model = parse("""g (float[3] x, string[1] s) => (float[3] y, string[1] t) {
      a = Abs(x) y = opferry.Log(a) t = ai.onnx.contrib.StringUpper(s) }""")
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    for scale in (1, 2):
        session = session_of(lambda node, x, scale=scale: scale * np.abs(x), model, options)
        y, t = session.run(None, {"x": X, "s": np.array(["a"])})
        np.testing.assert_allclose(y, np.log(scale * np.abs(X)), rtol=1e-6)
        assert t.tolist() == ["A"]


def test_a_saved_optimised_model_cannot_reach_another_sessions_kernel(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    owner = opferry.InferenceSession(abs_model(), options, kernels=ABS)
    with pytest.raises(ValueError, match="Load the original model"):
        opferry.InferenceSession(options.optimized_model_filepath)
    assert not owner.kernel_calls


def test_what_cannot_cross_is_refused_at_load():
    with pytest.raises(RuntimeError, match="node 'mine'.* only tensors of real numbers"):
        opferry.InferenceSession(custom_model("string"), kernels={("my", "Op"): print})


def test_a_feed_that_cannot_go_beside_bfloat16_is_named():
    text = "g (string[1] s, float[3] x) => (bfloat16[3] y) { y = Cast<to = 16>(x) }"
    with pytest.raises(TypeError, match="Input 's' must be an array of numbers"):
        opferry.InferenceSession(parse(text)).run(None, {"s": np.array(["a"]), "x": X})


def test_a_guessed_type_says_how_to_declare_it():
    text = "g (float[3] x) => (double[3] y) %s { t = my.Op(x) y = Cast<to = 11>(t) }"
    kernels = {("my", "Op"): lambda node, x: x > 0}
    with pytest.raises(RuntimeError, match="float32 was assumed. Declare its type"):
        opferry.InferenceSession(parse(text % ""), kernels=kernels).run(None, {"x": X})
    declared = opferry.InferenceSession(parse(text % "<bool[3] t>"), kernels=kernels)
    assert declared.run(None, {"x": X})[0].tolist() == [0, 1, 0]


@pytest.mark.parametrize("arena", [True, False])
@pytest.mark.parametrize("size", [4, 1 << 20])
def test_a_kept_input_stays_valid(size, arena):
    kept = []

    def keep(node, x):
        kept.extend([x[1:], memoryview(x)])
        return x

    text = "g (float[N] x) => (float[N] y) { a = Abs(x) n = Neg(a) b = Abs(n) y = Neg(b) }"
    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena = arena
    session = session_of(keep, parse(text), options)
    for value in (1, 2):
        session.run(None, {"x": np.full(size, value, np.float32)})
    del session
    gc.collect()
    scribbles = [np.full(size, 9, np.float32) for _ in range(8)]
    assert [np.unique(x).item() for x in kept] == [1, 1, -1, -1, 2, 2, -2, -2] and scribbles


def test_a_large_feed_is_not_copied():
    x, seen = np.ones(1 << 20, np.float32), []
    session = session_of(lambda node, view: seen.append(view) or view)
    session.run(None, {"x": x})
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    session.run_with_ort_values(None, {"x": onnxruntime.OrtValue.ortvalue_from_numpy(x)})
    assert [np.shares_memory(view, x) for view in seen] == [True] * 3
    strided = np.arange(1 << 21, dtype=np.float32)[::2]
    np.testing.assert_array_equal(session.run(None, {"x": strided})[0], strided)


def test_ctrl_c_interrupts_a_kernel():
    def kernel(node, x):
        if x[0] < 0:
            signal.raise_signal(signal.SIGINT)
            time.sleep(60)
        return x

    session = session_of(kernel)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            session.run(None, {"x": X})
    finally:
        signal.signal(signal.SIGINT, previous)
    assert session.run(None, {"x": -X})[0].tolist() == [2, -3, 5]


def test_a_kernel_may_run_sessions_even_its_own():
    inner = session_of(lambda node, x: np.abs(x) // x[1])

    def kernel(node, x):
        return outer.run(None, {"x": x[1:]})[0] if len(x) > 3 else inner.run(None, {"x": x})[0]

    outer = session_of(kernel, parse("g (float[] x) => (float[] y) { y = Abs(x) }"))
    assert outer.run(None, {"x": np.float32([7, 7, -4, 2, 6])})[0].tolist() == [2, 1, 3]
    with pytest.raises(RuntimeError) as caught:
        outer.run(None, {"x": X[:1]})
    assert isinstance(caught.value.__cause__.__cause__, IndexError)


def test_endless_recursion_is_an_error_not_a_crash():
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = session_of(lambda node, x: session.run(None, {"x": x})[0], options=options)
    with pytest.raises(RuntimeError, match="maximum recursion depth"):
        session.run(None, {"x": X})


@pytest.mark.parametrize("mode", ["ORT_SEQUENTIAL", "ORT_PARALLEL"])
def test_eight_threads_get_their_own_results_and_errors(mode):
    def kernel(node, x):
        time.sleep(0)
        if x[0] % 5 == 0:
            raise ValueError(int(x[0]))
        return 2 * x

    options = onnxruntime.SessionOptions()
    options.execution_mode = getattr(onnxruntime.ExecutionMode, mode)
    options.log_severity_level = 4
    text = "g (float[N] x) => (float[N] y) { a = Abs(x) b = Abs(x) y = Add(a, b) }"
    session = session_of(kernel, parse(text), options)

    def work(i):
        try:
            return session.run(None, {"x": np.full(70_000 if i % 7 else 2, i, np.float32)})[0][-1]
        except RuntimeError as error:
            return -error.__cause__.args[0]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(400))) == [4 * i if i % 5 else -i for i in range(400)]
    assert session.kernel_calls.total() == 320 * 2 + 80


def test_run_async_reports_results_and_errors():
    outcomes, done = {}, threading.Semaphore(0)

    def callback(results, key, error):
        outcomes[key] = [y.tolist() for y in results], error
        done.release()

    session = session_of(lambda node, x: x + x[2])
    session.run_async(None, {"x": X}, callback, "good")
    session.run_async(None, {"x": X[:1]}, callback, "bad")
    del session
    assert done.acquire(timeout=60) and done.acquire(timeout=60)
    assert outcomes["good"] == ([[-7, -2, -10]], "")
    assert "the_abs" in outcomes["bad"][1] and "IndexError" in outcomes["bad"][1]


def test_a_session_that_its_kernel_refers_to_is_freed():
    owner = []
    owner.append(session_of(lambda node, x, owner=owner: 1 / 0))
    with pytest.raises(RuntimeError):
        owner[0].run(None, {"x": X})
    alive = weakref.ref(owner[0])
    del owner
    gc.collect()
    assert alive() is None


def test_deployment_imports_no_torch_and_exits_cleanly_during_a_kernel():
    run_script("""
        import threading, time, numpy as np, opferry
        from kernel_models import abs_model
        started = threading.Event()
        def kernel(node, x):
            started.set()
            while True:
                time.sleep(0.0001)
        kernels = {("", "Abs"): kernel}
        session = opferry.InferenceSession(abs_model(), kernels=kernels, allow_torch=True)
        feeds = {"x": np.ones(2, np.float32)}
        threading.Thread(target=session.run, args=(None, feeds), daemon=True).start()
        started.wait()
        opferry.Evaluator(abs_model()).run(None, feeds)
        assert "torch" not in sys.modules
    """)


def resident_megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


@pytest.mark.parametrize(
    ("runs", "sessions"), [(10_000, 100), pytest.param(100_000, 1_000, marks=pytest.mark.slow)]
)
def test_memory_stays_flat(runs, sessions):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    good, bad = np.ones(1000, np.float32), np.ones(999, np.float32)

    def soak(runs, sessions):
        for _ in range(sessions):
            ballast = np.ones(100_000, np.float32)
            session = session_of(lambda node, x, b=ballast: x + b[:1000], options=options)
            session.run(None, {"x": good})
        for i in range(runs):
            session.run(None, {"x": good})
            if i % 10 == 0:
                with pytest.raises(RuntimeError):
                    session.run(None, {"x": bad})

    soak(500, 100)
    memory, blocks = resident_megabytes(), sys.getallocatedblocks()
    soak(runs, sessions)
    assert resident_megabytes() - memory < 10
    assert sys.getallocatedblocks() - blocks < 500


@pytest.mark.slow
def test_a_model_over_two_gigabytes(tmp_path):
    count = 600_000_000
    model = parse("g (int64[2] i) => (float[2] y) { a = Gather(w, i) y = Abs(a) }")
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[count], data_location=1)
    weight.external_data.add(key="location", value="w.bin")
    onnx.save(model, tmp_path / "big.onnx")
    data = np.memmap(tmp_path / "w.bin", np.float32, "w+", shape=count)
    data[[5, -1]] = -1, -2
    data.flush()
    feeds = {"i": np.array([5, count - 1])}
    session = opferry.InferenceSession(tmp_path / "big.onnx", kernels=ABS)
    assert session.run(None, feeds)[0].tolist() == [1, 2] and session.kernel_calls.total() == 1
    del session

    import onnx_ir as ir
    import torch

    program = torch.onnx.ONNXProgram(ir.load(tmp_path / "big.onnx"), None)
    program.model.graph.initializers["w"].const_value = ir.Tensor(np.asarray(data), name="w")
    assert opferry.InferenceSession(program, kernels=ABS).run(None, feeds)[0].tolist() == [1, 2]
    assert opferry.Evaluator(tmp_path / "big.onnx").run(None, feeds)[0].tolist() == [1, 2]
