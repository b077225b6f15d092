"""Compare the outputs of two ONNX files, and after a mismatch say which layers are to blame."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from opferry.comparing.layers import Held, compare_layers, leading_to
from opferry.comparing.report import Finding, Report, Stage, Step, one_line
from opferry.graph.loading import ModelLike, load_ir
from opferry.ort.options import quiet_options
from opferry.ort.session import InferenceSession
from opferry.ort.types import infer_types, type_name

Arrays = dict[str, np.ndarray]

RTOL = {"float64": 1e-7, "float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
_FLOATS = {type_name(dtype): dtype.numpy() for dtype in ir.DataType if dtype.is_floating_point()}
_ROUNDING = 1e-6
_HIDDEN_OVERFLOW = "The outputs agree only because the processor computes float16 as float32."
_CHANGE_THE_TOOL = "Make the file again with other settings, or pass a session that can run it."
_KEEP_IN_FLOAT = (
    "Give the nodes to blame to nodes_to_exclude or node_block_list, or raise rtol and atol. "
    "For quantize_dynamic, add _MatMul to the name of a Gemm. "
    "See examples_export/plot_quantised_embeddings.py."
)


def compare_files(
    reference: ModelLike, other: ModelLike, args: tuple, rtol: float | None, atol: float | None
) -> Report:
    """As :func:`opferry.verify`. A fault of the reference or of the inputs is an exception."""
    try:
        session = _session(reference)
        calls = _calls(args, [each.name for each in session.get_inputs()])
        our_feeds, expected = zip(*(_run(session, call) for call in calls), strict=True)
    except (OSError, TypeError, ValueError):
        raise
    except Exception as error:
        raise ValueError(f"ONNX Runtime cannot run the reference: {one_line(error)}") from error
    stage: Stage = "load"
    try:
        session, stage = _session(other), "run"
        their_feeds, got = zip(*(_run(session, call) for call in calls), strict=True)
        names = _matched(list(expected[0]), list(got[0]), "outputs")
    except Exception as error:
        if stage == "load" and isinstance(error, OSError | TypeError | ValueError):
            raise
        message = f"ONNX Runtime cannot {stage} the model: {one_line(error)}"
        return Report([Finding(stage, "", "", message, _CHANGE_THE_TOOL, error)])
    del session

    report, wrong, counts = Report(), {}, np.zeros(len(calls))
    for name, alias in names.items():
        pairs = [(a[alias], b[name]) for a, b in zip(got, expected, strict=True)]
        words, differing = _describe(pairs, rtol, atol)
        counts += differing
        if any(differing):
            wrong[name] = f"Output {name!r} is wrong: {words}."
        else:
            report.notes.append(f"Output {name!r} agrees: {words}.")
    steps: dict[ir.Value, Step] = {}
    sources, worst = {}, counts.argmax()
    try:
        theirs, their_inputs = _with_inputs(other, their_feeds[worst])
        if wrong or any(x.dtype == ir.DataType.FLOAT16 for n in theirs.graph for x in n.outputs):
            ours, our_inputs = _with_inputs(reference, our_feeds[worst])
            steps = compare_layers(ours, our_inputs, theirs, their_inputs, names)
            ends = ((value.name, value.producer()) for value in ours.graph.outputs)
            sources = {name: set(leading_to(node, ())) for name, node in ends if node}
    except Exception as error:
        report.notes.append(f"The layers could not be compared: {one_line(error)}")
    report.steps = list(steps.values())
    for name, message in wrong.items():
        nodes = sources.get(name, ())
        operator, blame = _blame([step for x, step in steps.items() if x.producer() in nodes])
        report.findings.append(Finding("mismatch", operator, "", message + blame, _KEEP_IN_FLOAT))
    if report.ok and any(step.own_error == np.inf for step in report.steps):
        report.notes.append(_HIDDEN_OVERFLOW + _blame(report.steps)[1])
    return report


def _session(model: ModelLike) -> onnxruntime.InferenceSession:
    is_given = isinstance(model, onnxruntime.InferenceSession)
    return model if is_given else InferenceSession(model, quiet_options())


def _calls(args: tuple, names: list[str]) -> list[dict[str, Any]]:
    """Each call's inputs by name. A call is a tuple, a dict, or a tuple that ends in a dict."""
    if names and not args:
        raise ValueError("A file holds no example inputs: pass them, as in verify(model, f, (x,)).")
    is_one_call = len(args) == len(names) and not any(isinstance(x, tuple | Mapping) for x in args)
    calls = []
    for call in [args] if is_one_call and len(names) != 1 else args:
        values = list(call) if isinstance(call, tuple | list) else [call]
        named = dict(values.pop()) if values and isinstance(values[-1], Mapping) else {}
        if len(values) > len(names) or set(named) != set(names[len(values) :]):
            given = " and ".join([f"{len(values)} by position", *named])
            raise ValueError(f"The reference takes {', '.join(names)}, but was given {given}.")
        calls.append(dict(zip(names, values, strict=False)) | named)
    return calls


def _matched(needed: list[str], offered: list[str], what: str) -> dict[str, str]:
    """By name if that finds them all, and otherwise by position."""
    if not set(needed) <= set(offered) and len(needed) != len(offered):
        raise ValueError(f"One file has the {what} {needed}, and the other {offered}.")
    return dict(zip(needed, needed if set(needed) <= set(offered) else offered, strict=True))


def _run(session: onnxruntime.InferenceSession, call: dict[str, Any]) -> tuple[Arrays, Arrays]:
    """The feeds, with each float in the precision that this file takes, and the outputs."""
    types, feeds = {each.name: each.type for each in session.get_inputs()}, {}
    for name, key in _matched(list(types), list(call), "inputs").items():
        value = call[key]
        if hasattr(value, "detach"):  # A tensor of PyTorch's, whose bfloat16 NumPy cannot read.
            value = (value.double() if value.is_floating_point() else value).numpy(force=True)
        is_tensor = types[name].startswith("tensor")
        feeds[name] = np.asarray(value, _FLOATS.get(types[name])) if is_tensor else value
    results = map(_as_array, session.run(None, feeds))
    return feeds, dict(zip((each.name for each in session.get_outputs()), results, strict=True))


def _as_array(result: Any) -> np.ndarray:
    """A sequence or a map becomes one vector."""
    if isinstance(result, dict | list):
        items = result.values() if isinstance(result, dict) else result
        return np.concatenate([_as_array(item).ravel() for item in items] or [np.empty(0)])
    return np.asarray(result)


def _with_inputs(source: ModelLike, feeds: Arrays) -> tuple[ir.Model, Held]:
    infer_types(model := load_ir(source), is_served=lambda node: False)
    return model, {value: feeds[value.name] for value in model.graph.inputs if value.name in feeds}


@np.errstate(all="ignore")
def _describe(
    pairs: Sequence[tuple[np.ndarray, np.ndarray]], rtol: float | None, atol: float | None
) -> tuple[str, list[int]]:
    """How one output differs over all the calls, and how many of its values do in each."""
    counts, largest, cosine = [], 0.0, 1.0
    for got, expected in pairs:
        defaults = [RTOL.get(x.dtype.name, 0.0) for x in (got, expected)]
        if got.shape != expected.shape or (got.dtype != expected.dtype and not all(defaults)):
            kinds = [f"{x.dtype}{list(x.shape)}" for x in (got, expected)]
            return "it is {}, and {} in the reference".format(*kinds), [1] * len(pairs)
        differs = (got != expected) & ((got == got) | (expected == expected))
        if got.dtype.kind not in "OU" and differs.any():
            a, b = got.astype(float), expected.astype(float)
            errors = np.where(differs, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf), 0)
            a, b = (np.where(differs | np.isfinite(b), x, 0) for x in (a, b))
            largest, cosine = max(largest, errors.max()), min(cosine, _worst_cosine(a, b))
            if all(defaults):
                relative, sizes = max(defaults) if rtol is None else rtol, abs(b)
                sizes = np.where(np.isfinite(sizes), sizes, 0)
                typical = np.median(sizes[sizes > 0]) if sizes.any() else 0.0
                differs = errors > relative * sizes + (relative * typical if atol is None else atol)
        counts.append(int(differs.sum()))
    words = f"{sum(counts)} of {sum(got.size for got, _ in pairs)} values differ"
    return f"{words}, the largest error is {largest:.3g}, and the worst cosine {cosine:.6g}", counts


def _worst_cosine(got: np.ndarray, expected: np.ndarray) -> float:
    """Among the vectors along the last axis that is longer than 1. A NaN counts as 0."""
    a, b = np.atleast_1d(got.squeeze(), expected.squeeze())
    cosines = np.vecdot(a, b) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)
    return float(np.where((a == b).all(-1), 1, np.nan_to_num(cosines)).min())


def _blame(steps: list[Step]) -> tuple[str, str]:
    """The operator that is most to blame, and a sentence that names the worst layers."""
    worst = sorted((s for s in steps if s.own_error > _ROUNDING), key=lambda s: -s.own_error)[:3]
    if not worst:
        return "", " No layer is off by more than rounding when it runs alone." * bool(steps)
    places = [" at ".join(filter(None, (s.module, s.node or s.operator))) for s in worst]
    if worst[0].own_error == np.inf:
        return worst[0].operator, f" The first node that overflows or gives NaN: {places[0]}."
    listed = (f"{place} ({s.own_error:.2g})" for place, s in zip(places, worst, strict=True))
    return worst[0].operator, f" Most to blame, with their own errors: {', '.join(listed)}."
