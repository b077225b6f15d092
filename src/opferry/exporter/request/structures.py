"""Let dataclasses and caches travel among a model's arguments and results, as tuples do."""

import dataclasses
import functools
from typing import Any

import torch

from opferry.compat.operators import pytree
from opferry.compat.shapes import SYMBOLIC
from opferry.compat.tracing import FakeTensor, WrappedInt

# What torch.export takes as an input. Any other value of a field is part of the structure.
_PLAIN = (torch.Tensor, int, float, str, type(None), WrappedInt, *SYMBOLIC)
_REGISTERED: set[type] = set()


def is_cache(value: object) -> bool:
    """Whether it is a cache of transformers, a layer of one, or the class of either."""
    kind = value if isinstance(value, type) else type(value)
    return any(each.__module__ == "transformers.cache_utils" for each in kind.__mro__)


def register_dataclasses(tree: Any) -> None:
    """Make a pytree node of every dataclass and cache. This lasts, as programs refer to it."""
    for leaf in pytree.tree_leaves(tree, is_leaf=lambda node: type(node) in _REGISTERED):
        kind = type(leaf)
        is_stand_in = kind.__module__.startswith("opferry.")  # For a list of any length, say.
        is_record = dataclasses.is_dataclass(kind) or (
            is_cache(kind) and not isinstance(leaf, type)
        )
        if is_record and not is_stand_in and not isinstance(leaf, torch.nn.Module):
            if kind not in _REGISTERED:
                _REGISTERED.add(kind)
                pytree.register_pytree_node(
                    kind,
                    _flatten,
                    functools.partial(_unflatten, kind),
                    serialized_type_name=f"{kind.__module__}.{kind.__qualname__}",
                    flatten_with_keys_fn=_flatten_with_keys,
                )
            register_dataclasses(_attributes(leaf))


def _field_names(instance: Any) -> list[str]:
    return [] if is_cache(instance) else [field.name for field in dataclasses.fields(instance)]


def _attributes(instance: Any) -> dict[str, Any]:
    """Its fields, and whatever else ``__post_init__`` has set."""
    names = _field_names(instance)
    fields = {name: getattr(instance, name) for name in names if hasattr(instance, name)}
    return fields | getattr(instance, "__dict__", {})


def _flatten(instance: Any) -> tuple[list[Any], Any]:
    children: dict[str, Any] = {}
    fixed: dict[str, Any] = {}
    for name, value in _attributes(instance).items():
        leaves = pytree.tree_leaves(value)
        if is_cache(instance):  # Its counts and flags are no inputs, and no outputs.
            parts = pytree.tree_leaves(value, is_leaf=is_cache)
            is_data = any(torch.is_tensor(x) or type(x) in _REGISTERED for x in parts)
            is_child = is_data and not name.startswith("_")
        else:
            is_plain = value is not None and all(isinstance(leaf, _PLAIN) for leaf in leaves)
            is_child = is_plain or any(map(torch.is_tensor, leaves))
        (children if is_child else fixed)[name] = value if is_child else _settings(value)
    return list(children.values()), [list(children), fixed]


def _settings(value: object) -> Any:
    """A copy that the model may change, without the values that only tracing knows."""
    return pytree.tree_map_only((FakeTensor, *SYMBOLIC), lambda _: None, value)


def children_of(instance: object) -> list[Any]:
    """Those attributes of a dataclass or a cache that are inputs or outputs."""
    return _flatten(instance)[0]


def _flatten_with_keys(instance: Any) -> tuple[list[Any], Any]:
    children, context = _flatten(instance)
    return list(zip(map(pytree.GetAttrKey, context[0]), children, strict=True)), context


def _unflatten(kind: type, children: Any, context: Any) -> Any:
    # Without __init__, so that __post_init__ does not change the values a second time.
    instance: Any = object.__new__(kind)
    for name, value in (*zip(context[0], children, strict=True), *_settings(context[1]).items()):
        object.__setattr__(instance, name, value)
    return instance


def shapes_as_lists(value: Any, shapes: Any) -> Any:
    """``torch.export`` wants the shapes of a dataclass as a list. Take them by field name too."""
    if shapes is None and type(value) in (*_REGISTERED, dict, list, tuple):
        shapes = (
            {}
            if type(value) in _REGISTERED
            else pytree.tree_map(lambda _: None, value, is_leaf=lambda each: each is not value)
        )
    if type(value) in _REGISTERED:
        children, (names, _) = _flatten(value)
        fields = _field_names(value)
        if isinstance(shapes, type(value)):
            shapes = _attributes(shapes)
        elif isinstance(shapes, list | tuple) and len(shapes) in (len(names), len(fields)):
            shapes = dict(zip(names if len(shapes) == len(names) else fields, shapes, strict=True))
        if isinstance(shapes, dict) and shapes.keys() <= _attributes(value).keys():
            return list(map(shapes_as_lists, children, map(shapes.get, names)))
    elif type(value) is dict and type(shapes) is dict:
        return {key: shapes_as_lists(value.get(key), each) for key, each in shapes.items()}
    elif isinstance(value, list | tuple) and type(shapes) in (list, tuple):
        fits = len(value) == len(shapes)
        return type(shapes)(map(shapes_as_lists, value, shapes)) if fits else shapes
    return shapes
