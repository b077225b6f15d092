"""The cache objects of transformers, among a model's arguments and results.

Their tensors become inputs and outputs, under the names that other ONNX tools use.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch.export import Dim

from opferry.compat.operators import pytree
from opferry.compat.tracing import arguments_by_name
from opferry.exporter.program.onnx_program import Program, carried
from opferry.exporter.registry import SHORTCUTS
from opferry.exporter.request.options import Request
from opferry.exporter.request.structures import children_of, is_cache

# ``generate`` drops a mask that hides nothing, which only saves time.
SHORTCUTS.append("generation_config._mask_length = ")
_WORDS = {"keys": "key", "values": "value"}
_PARTS = {"self_attention_cache": "decoder", "cross_attention_cache": "encoder"}


def _caches_in(tree: object) -> Iterator[Any]:
    """The caches at any depth, each followed by its parts and layers."""
    for cache in filter(is_cache, pytree.tree_leaves(tree, is_leaf=is_cache)):
        yield cache
        yield from _caches_in(children_of(cache))


def _axes_of(part: object) -> object:
    """Keys and values vary in batch and length. Any other state varies in its batch alone."""
    if not is_cache(part):
        return pytree.tree_map(_axes_of, part, is_leaf=is_cache) if _holds_cache(part) else None
    attention = [vars(part).get(name) for name in _WORDS]

    def axes(leaf: Any) -> object:
        if not torch.is_tensor(leaf):
            return _axes_of(leaf)
        has_length = leaf.dim() == 4 and any(leaf is each for each in attention)
        return dict.fromkeys((0, 2)[: min(leaf.dim(), 1 + has_length)], Dim.AUTO)

    return pytree.tree_map(axes, children_of(part), is_leaf=is_cache)


def _holds_cache(tree: object) -> bool:
    return any(True for _ in _caches_in(tree))


def _tokens_before(arguments: dict[str, Any]) -> Any:
    """How many tokens the cache has seen, by the mask of all tokens. ``None`` without one."""
    prefix = "decoder_" * any(name.startswith("decoder_") for name in arguments)
    names = "attention_mask", "input_ids", "inputs_embeds"
    shapes: list[Any] = [getattr(arguments.get(prefix + name), "shape", ()) for name in names]
    mask, *new = shapes
    return mask[1] - next(filter(len, new))[1] if len(mask) == 2 and any(map(len, new)) else None


def _counting(arguments: dict[str, Any]) -> list[Any]:
    """The layers that keep a window of the tokens, and count all of them in Python."""
    layers = (each for each in _caches_in(arguments) if getattr(each, "is_initialized", False))
    return [each for each in layers if isinstance(vars(each).get("cumulative_length", ""), int)]


def _restate(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Let what a cache keeps in Python follow from the tensors that the file gets."""
    arguments = arguments_by_name(model, args, kwargs)
    for layer in _counting(arguments):
        layer.cumulative_length = _tokens_before(arguments)
    for cache in (each for each in _caches_in(arguments) if hasattr(each, "is_updated")):
        for place, layer in enumerate(cache.cross_attention_cache.layers):
            if layer.is_initialized:  # By way of a tensor, since tracing takes no size for 0.
                cache.is_updated[place] = (torch.scalar_tensor(layer.keys.shape[-2]) > 0).item()


@contextlib.contextmanager
def caches_as_tensors(request: Request) -> Iterator[Request]:
    """The request, with dynamic axes for each cache whose axes the reader has not named."""
    model, shapes = request.model, request.dynamic_shapes or {}
    if not isinstance(model, torch.nn.Module) or not _holds_cache(tuple(request.inputs)):
        yield request
        return
    arguments = arguments_by_name(model, *request.inputs)
    if any(each.cumulative_length != _tokens_before(arguments) for each in _counting(arguments)):
        raise ValueError(
            "A cache with a sliding window holds only the last tokens, so the file counts them by "
            "the mask. Pass an attention_mask that covers the cached tokens and the new ones."
        )
    shapes = shapes if isinstance(shapes, dict) else dict(zip(arguments, shapes, strict=False))
    for name, value in arguments.items():
        if not any(pytree.tree_leaves(shapes.get(name))):
            shapes = {**shapes, name: _axes_of(value)}
    shapes = {name: shapes[name] for name in (*arguments, *shapes)}
    with model.register_forward_pre_hook(_restate, with_kwargs=True):
        yield dataclasses.replace(request, dynamic_shapes=shapes)


def _names_in(tree: object, cache_name: str) -> list[str | None]:
    """For each leaf: its name, if it is in a cache or has a key."""
    names: list[str | None] = []
    for path, part in pytree.tree_leaves_with_path(tree, is_leaf=is_cache):
        if not is_cache(part):
            names.append(getattr(path[-1], "key", None) if path else None)
            continue
        for inner, _ in pytree.tree_leaves_with_path(part):
            words = re.findall(r"\w+", pytree.keystr(inner))
            layer = words.index("layers") + 1
            parts = (_PARTS.get(word, word) for word in words[: layer - 1])
            rest = (_WORDS.get(word, word) for word in words[layer + 1 :])
            names.append(".".join((cache_name, words[layer], *parts, *rest)))
    return names


def names_with_caches(program: Program) -> dict[ir.Value, str]:
    """The names of a file's inputs and outputs, if it takes or returns one cache."""
    graph, exported = program.model.graph, program.exported_program
    names: dict[ir.Value, object] = {}
    signature, specs = exported.graph_signature, exported.call_spec
    for spec, kinds, values, word in (
        (specs.in_spec, signature.input_specs, graph.inputs, "past_key_values"),
        (specs.out_spec, signature.output_specs, graph.outputs, "present"),
    ):
        if any(map(is_cache, _types_in(spec))):
            tree = spec.unflatten([torch.empty(0)] * spec.num_leaves)
            found = carried(_names_in(tree, word), kinds, len(values))
            names |= {
                x: name for x, name in zip(values, found, strict=False) if found.count(name) == 1
            }
    return {value: name for value, name in names.items() if isinstance(name, str)}


def _types_in(spec: pytree.TreeSpec) -> Iterator[object]:
    yield spec.type
    for child in spec.children():
        yield from _types_in(child)
