"""Evaluates a mod outside the shader, on whole tensors, exactly as eager flex_attention does.

This happens inside an operator. Traced, a custom op without a vmap rule would become one node for each score.
"""

import copy
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from attnpass import compat
from attnpass.compat import mps as compat_mps
from attnpass.compat.flex import indexing_as_in_mods
from attnpass.graph.builder import Builder
from attnpass.graph.flex import FlexCall, body_of
from attnpass.graph.nodes import example
from attnpass.site import Site


@dataclass(frozen=True)
class _Mod:
    body: GraphModule
    captures: tuple[Any, ...]  # the type of each one that the operator is given, or else its value


# An operator takes no code, so it gets the name of an entry here. Equal mods share one.
_names: dict[Any, str] = {}
_mods: dict[str, _Mod] = {}


def operands_for(mod: Node, captures: Sequence[Any]) -> tuple[str, list[Node], list[Any]]:
    """A mod as arguments of an operator: its name, its tensors and its integers."""
    body, values = body_of(mod), example(tuple(captures))
    kinds = tuple(
        Tensor if isinstance(x, Tensor) else int if isinstance(x, int | torch.SymInt) else float(x) for x in values
    )
    modules = [module for module in body.modules() if isinstance(module, GraphModule)]
    text = repr(([module.code for module in modules], kinds))
    identity = text, tuple(node.target for module in modules for node in module.graph.nodes)
    if identity not in _names:
        _names[identity] = f"{hashlib.sha256(text.encode()).hexdigest()[:16]}_{len(_names)}"
        graph = copy.deepcopy(body.graph)
        for node in graph.nodes:
            node.meta.clear()  # the fake values would keep the whole compilation alive
        _mods[_names[identity]] = _Mod(GraphModule(body, graph), kinds)
    tensors, integers = ([x for x, own in zip(captures, kinds, strict=True) if own is kind] for kind in (Tensor, int))
    return _names[identity], tensors, integers


def axes_used(body: GraphModule) -> list[bool]:
    """Whether a mask_mod looks at its batch, head, query and key index."""
    return [bool(node.users) for node in body.graph.find_nodes(op="placeholder")[:4]]


def evaluate(
    name: str, tensors: Sequence[Tensor], integers: Sequence[int], indices: Sequence[Tensor], *scores: Tensor
) -> Tensor:
    """A mod's result as [batch, head, query, key]. A score_mod also gets the scores."""
    mod = _mods[name]
    given: dict[Any, Any] = {Tensor: iter(tensors), int: iter(integers)}
    captures = [next(given[kind]) if kind in given else kind for kind in mod.captures]

    def on_one_score(*args: Tensor) -> Tensor:
        return compat.tree_leaves(mod.body.forward(*args, *captures))[0].reshape(())

    function: Callable[..., Tensor] = on_one_score
    for axis in reversed(range(4)):
        function = torch.vmap(function, in_dims=(*[0] * len(scores), *(0 if n == axis else None for n in range(4))))
    device = indices[0].device.type
    with compat_mps.vmap_inside_op(), indexing_as_in_mods(), torch.autocast(device, enabled=False):
        return function(*scores, *indices)


@torch.library.custom_op("attnpass::mask_table", mutates_args=())
def _mask_table(mod: str, tensors: list[Tensor], integers: list[int], sizes: list[int], device: torch.device) -> Tensor:
    table = evaluate(mod, tensors, integers, [torch.arange(size, device=device) for size in sizes])
    return table.to(torch.bool, memory_format=torch.contiguous_format, copy=True)


@_mask_table.register_fake
def _(mod: str, tensors: list[Tensor], integers: list[int], sizes: list[int], device: torch.device) -> Tensor:
    return torch.empty(sizes, dtype=torch.bool, device=device)


def mask_table(site: Site, builder: Builder) -> Node:
    """The call's mask as [batch, head, query, key], with one entry along each axis that the mod ignores."""
    call = FlexCall.of(site.place.anchor)
    sizes = [axis.size if on else 1 for axis, on in zip(site.axes, axes_used(body_of(call.mask_mod)), strict=True)]
    name, tensors, integers = operands_for(call.mask_mod, call.mask_captures)
    # Layers share a table if they run the same code on the same values.
    last_writes = [builder.index.writers_around(x, site.place.anchor)[0] for x in tensors]
    return builder.shared(
        (name, *sizes, *tensors, *integers, *last_writes),
        lambda: builder.call(torch.ops.attnpass.mask_table.default, name, tensors, integers, sizes, builder.device),
    )
