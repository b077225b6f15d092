"""Hold an export with default options to the rule: it is right, it raises, or it is refused."""

import importlib.util
import textwrap
import warnings

import torch
from exporting import Function, assert_matches, plain_runner
from flowing import as_module

import opferry
from opferry.exporter.diagnostics import advice

RIGHT, RAISES, REFUSED = "right", "raises", "refused"


def imported(folder, source, name="layers"):
    """A module that is made from the source, in a file within the folder."""
    path = folder / f"{name}.py"
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(f"import functools\nimport torch\n{textwrap.dedent(source)}")
    spec = importlib.util.spec_from_file_location(name, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def ramp(*shape, low=-1.0, high=1.0):
    return torch.linspace(low, high, torch.Size(shape).numel()).reshape(shape)


def _or_none(function, inputs):
    try:
        return function(*(x.clone() for x in inputs))
    except Exception:
        return None


def outcome(model, example, *others, **options):
    """Fails if the file gives a number that PyTorch does not. Axes that vary are dynamic.

    ``RAISES`` says that the file fails on an input that PyTorch takes.
    """
    model = as_module(model)
    calls = [each if isinstance(each, tuple) else (each,) for each in (example, *others)]
    axes = tuple(
        {k: torch.export.Dim.DYNAMIC for k in range(x.dim()) if len({y.shape[k] for y in xs}) > 1}
        for xs in zip(*calls, strict=True)
        for x in xs[:1]
    )
    if any(axes):
        options.setdefault("dynamic_shapes", (axes,) if isinstance(model, Function) else axes)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = opferry.export(model, calls[0], **options)
    except opferry.ExportError as error:
        assert error.report.findings[0].advice != advice.OUR_BUG
        print(error)
        return REFUSED
    run, verdict = plain_runner(program), RIGHT
    for inputs in calls:
        got, expected = _or_none(run, inputs), _or_none(model, inputs)
        if got is not None:
            assert expected is not None, "The file answers where PyTorch raises."
            assert_matches(got, expected, rtol=1e-4, atol=1e-5)
        elif expected is not None:
            verdict = RAISES
    return verdict
