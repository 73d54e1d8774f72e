"""scaled_dot_product_attention for eager code: the pipeline on a graph of that one call, kept for calls like it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule

from attnpass import compat
from attnpass.backend import Backend
from attnpass.compat import shapes

_MOST_SHAPES, _MOST_KINDS = 1024, 256
_PLAIN = (Tensor, torch.nn.Parameter)


@dataclass
class _Lowered:
    run: Callable[..., Sequence[Tensor]]
    fits: Callable[[Sequence[Tensor]], bool]
    guards: list[Callable[[], bool]]
    known_to_fit: set[Hashable] = field(default_factory=set)  # looking a shape up is faster than `fits`


_lowered: dict[Hashable, list[_Lowered]] = {}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's function of that name, on the best kernel of the device. Options come from `use` and `set_defaults`."""
    tensors = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    settings = dropout_p, is_causal, scale, enable_gqa
    if not torch.compiler.is_compiling() and (lowered := _lowered_for(tensors, settings)) is not None:
        return lowered.run(*tensors)[0]
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _lowered_for(tensors: Sequence[Tensor], settings: tuple[Any, ...]) -> _Lowered | None:
    """None leaves the call to torch, which also knows best what is wrong with it."""
    kind: list[Hashable] = [settings, *map(type, settings), compat.sdpa_switches()]
    layout: list[Hashable] = []
    for x in tensors:
        if type(x) not in _PLAIN or x.is_nested or x.is_meta or x.layout is not torch.strided:
            return None
        kind += x.dtype, x.device, x.requires_grad, x.dim()
        layout += x.shape, x.stride(), x.storage_offset()
    if compat.is_observed() or not all(isinstance(x, float | int | None) for x in settings):
        return None
    if tensors[0].dim() < 2 or tensors[1].dim() < 2:
        return None
    # Kernels are chosen for the sizes of the first call, which must not decide for calls of another order.
    kind.append(max((tensors[0].size(-2) * tensors[1].size(-2)).bit_length() - 15, 0) // 4)
    known = tuple(layout)
    for lowered in _lowered.get(tuple(kind), ()):
        if all([guard() for guard in lowered.guards]) and (
            known in lowered.known_to_fit or _fits(lowered, tensors, known)
        ):
            return lowered
    if (made := _lower(tensors, settings)) is not None:
        if len(_lowered) > _MOST_KINDS:
            _lowered.clear()
        _lowered.setdefault(tuple(kind), []).append(made)
    return made


def _fits(lowered: _Lowered, tensors: Sequence[Tensor], layout: Hashable) -> bool:
    if not lowered.fits(tensors):
        return False
    if len(lowered.known_to_fit) > _MOST_SHAPES:
        lowered.known_to_fit.clear()
    lowered.known_to_fit.add(layout)
    return True


def _lower(tensors: Sequence[Tensor], settings: tuple[Any, ...]) -> _Lowered | None:
    options = dict(zip(("dropout_p", "is_causal", "scale", "enable_gqa"), settings, strict=True))
    if any(x.dim() < 2 or not x.numel() for x in tensors):
        return None
    fakes, records_gradients = shapes.symbolic_copies(tensors, [(-1, -3)] * 3 + [(-3,)]), torch.is_grad_enabled()
    bool(fakes[0].size(-2) == fakes[1].size(-2))  # a guard, so that kernels know self-attention
    try:
        with compat.faking(fakes[0].fake_mode), torch.set_grad_enabled(records_gradients):
            result = F.scaled_dot_product_attention(*fakes, **options)
    except Exception:
        return None
    graph = Graph()
    inputs = [graph.placeholder(name) for name in ("query", "key", "value", "attn_mask")[: len(fakes)]]
    call = graph.call_function(F.scaled_dot_product_attention, tuple(inputs), options)
    graph.output((call,))
    for node, fake in zip((*inputs, call), (*fakes, result), strict=True):
        node.meta["example_value"] = fake
    module = GraphModule(torch.nn.Module(), graph)
    with compat.collected_guards() as guards:
        Backend()(module, fakes, options={"compiler": "eager"})
    return _Lowered(module.forward, shapes.shape_guard(fakes), [shapes.global_state_guard(), *guards])
