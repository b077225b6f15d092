"""The layout that docs/contributing.rst describes.

The exporter is imported only inside tests, so that this file loads when a private name has gone.
"""

import ast
import collections
import functools
import graphlib
import importlib
import re
from pathlib import Path

import onnxruntime
import onnxscript
import pytest
import torch

from opferry.compat import messages

SOURCE = Path(__file__).parents[1] / "src" / "opferry"
TREES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in sorted(SOURCE.rglob("*.py"))
}
# A module imports from its own room and from the rows above it, and from no other.
STAGES = ["exporter.capture", "exporter.convert", "exporter.passes", "exporter.checking"]
ROOMS = [
    ["compat", "graph"],
    ["evaluator"],
    ["ort"],
    ["comparing"],
    ["exporter.diagnostics", "exporter.registry"],
    ["exporter.request", "exporter.custom_op", "exporter.saving"],
    ["exporter.program", "exporter.state"],
    STAGES,
    ["exporter.ops"],
    ["exporter.integrations"],
    ["exporter.pipeline"],
    ["exporter.api", "gallery"],
    ["verifying"],
    [""],
]
LEVEL = {room: level for level, row in enumerate(ROOMS) for room in row}


def room_of(module):
    return max((room for room in LEVEL if f"{module}.".startswith(f"{room}.")), key=len, default="")


def imports_of(tree):
    """The full name of all that a module imports, by its name in that module."""
    found = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            found |= {each.asname or each.name: prefix + each.name for each in node.names}
    return found


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_attributes(tree):
    """Those of other people's objects. An ATen operator's name may start with an underscore."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            is_ours = owner in ("self", "cls") or node.attr in ("_replace", "_asdict", "_fields")
            if not is_ours and not re.fullmatch(r"aten|sys|torch\.ops\.\w+", owner):
                yield node


def test_imports_go_one_way():
    wrong = []
    for module, tree in TREES.items():
        for name in imports_of(tree).values():
            if name.startswith("opferry."):
                own, other = room_of(module), room_of(name.removeprefix("opferry."))
                if own != other and LEVEL[other] >= LEVEL[own]:
                    wrong.append(f"{module} imports {name}")
    assert wrong == []


def test_no_modules_import_each_other_in_a_circle():
    def module_of(name):
        name = name.removeprefix("opferry.")
        return name if name in TREES else name.rpartition(".")[0]

    imported = {
        module: {module_of(x) for x in imports_of(tree).values() if x.startswith("opferry.")}
        for module, tree in TREES.items()
    }
    assert set(graphlib.TopologicalSorter(imported).static_order()) >= TREES.keys()


def test_no_folder_is_crowded():
    modules = (name for name in TREES if not name.endswith("__init__"))
    counts = collections.Counter(name.rpartition(".")[0] for name in modules)
    assert counts["exporter"] <= 6
    assert [folder for folder, count in counts.items() if count > 20] == []


def test_few_parameters_of_the_exporter_may_be_anything():
    trees = (tree for module, tree in TREES.items() if module.startswith("exporter."))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.arg))
    types = [ast.unparse(node.annotation) for node in nodes if node.annotation]
    assert types.count("Any") < len(types) / 10


def test_private_names_stand_in_compat_alone():
    wrong = []
    for module, tree in TREES.items():
        names = imports_of(tree).values()
        wrong += [f"{module}: {name}" for name in names if name.startswith("unittest")]
        if room_of(module) != "compat":
            theirs = (name for name in names if name.startswith(("torch.", "onnxscript.")))
            wrong += [f"{module}: {n}" for n in theirs if any(map(is_private, n.split(".")))]
            if room_of(module) != "evaluator":  # It uses neither package.
                wrong += [f"{module}: {ast.unparse(node)}" for node in private_attributes(tree)]
    assert wrong == []


def exists(name):
    found = importlib.import_module(name.partition(".")[0])
    for part in name.split(".")[1:]:
        try:
            has_it = hasattr(found, part)
            found = (
                getattr(found, part)
                if has_it
                else importlib.import_module(f"{found.__name__}.{part}")
            )
        except (ImportError, AttributeError):
            return False
    return True


@functools.cache
def their_source():
    folders = (Path(package.__file__).parent for package in (torch, onnxscript, onnxruntime))
    return b"\n".join(
        path.read_bytes()
        for folder in folders
        for path in folder.rglob("*.py*")
        if path.suffix != ".pyc"
    )


def missing_names(module):
    """It reads the source, so that a new version of torch gets a list and not one ImportError."""
    imported = imports_of(TREES[module])
    theirs = {k: v for k, v in imported.items() if v.startswith(("torch", "onnxscript"))}
    names, of_instances = set(theirs.values()), set()
    attributes = [node for node in ast.walk(TREES[module]) if isinstance(node, ast.Attribute)]
    patched = list(patched_attributes(TREES[module]))
    for node in (*private_attributes(TREES[module]), *patched):
        if ast.unparse(node).partition(".")[0] not in theirs:
            of_instances.add(node.attr)
    for node in (*attributes, *patched):
        root, _, rest = ast.unparse(node).partition(".")
        if root in theirs and re.fullmatch(r"[\w.]+", rest) and not rest.startswith("ops."):
            names.add(f"{theirs[root]}.{rest}")
    missing = [name for name in names if not exists(name)]
    return missing + [f".{name}" for name in of_instances if name.encode() not in their_source()]


def patched_attributes(tree):
    """``patched(owner, "name", ...)`` would add a name that has gone, without an error."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "patched":
            owner, name = node.args[:2]
            if isinstance(name, ast.Constant):
                yield ast.Attribute(owner, name.value)


@pytest.mark.parametrize("module", [name for name in TREES if name.startswith("compat.")])
def test_every_private_name_is_still_there(module):
    missing = missing_names(module)
    assert not missing, f"torch {torch.__version__} or onnxscript lacks {sorted(missing)}"


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("compat.tracing", "torch.export.dynamic_shapes._combine_args"),  # It is imported,
        (
            "compat.translation",
            "torch.onnx._internal.exporter._onnx_program._to_ort_value",
        ),  # read,
        ("compat.optimizer", "onnxscript.rewriter._DEFAULT_REWRITE_RULES"),  # or only patched.
    ],
)
def test_a_name_that_has_gone_is_named(monkeypatch, module, name):
    assert missing_names(module) == []
    monkeypatch.delattr(name)
    assert missing_names(module) == [name]


def test_every_error_text_is_still_there():
    texts = {text for name, each in vars(messages).items() if name.isupper() for text in each}
    from_cpp = {"Cannot access data pointer", "its data is not allocated"}
    from_cpp |= {*messages.NO_GRADIENT, "must implement either the backward", "no autograd formula"}
    assert [text for text in texts - from_cpp if text.encode() not in their_source()] == []


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        ("decomposition", torch.ops.aten.remainder.Scalar),
        ("translation", torch.ops.aten.linalg_inv_ex.default),
        ("capture_patch", torch.cov),
    ],
)
def test_a_second_rule_for_an_overload_is_an_error(kind, target):
    from opferry.exporter import registry

    registry.load_rules()
    with pytest.raises(ValueError, match="two rules"):
        getattr(registry, kind)(target)(lambda *args: None)


def test_every_pass_states_its_rule():
    from opferry.exporter.passes.order import passes_for
    from opferry.exporter.request.options import read_request

    request = read_request(torch.nn.ReLU(), (torch.ones(1),), native=True)
    assert all(getattr(each, "func", each).__doc__ for each in passes_for(request))
