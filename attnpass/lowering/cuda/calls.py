"""Calls of SDPA in the form that CUDA's fused kernels take. Given another, they raise or SDPA runs unfused."""

import torch
import torch.nn.functional as F
from torch.fx import Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.graph.nodes import example, shape_of
from attnpass.lowering import sdpa
from attnpass.masks.emit import Emitter
from attnpass.site import Site

_ALIGNMENT = 16  # bytes


def operands(site: Site, emitter: Emitter, shares_heads: bool = False) -> list[Node]:
    keys_and_values = [site.key, site.value] if shares_heads else sdpa.repeated_heads(site)
    return [emitter.whole(x.term, x.axes) for x in (site.query, *keys_and_values)]


def aligned(node: Node, emitter: Emitter, any_strides: bool = False) -> Node:
    """The kernels load 16 bytes at a time along the last axis, whereas a matrix product takes any view."""
    value = example(node)
    steps = [value.storage_offset(), *([] if any_strides else value.stride()[:-1])]
    hints = (compat.size_hint(compat.size_expr(step), emitter.builder.fake_mode) for step in steps)
    if compat.size_expr(value.stride(-1)) == 1 and not any(hint * value.itemsize % _ALIGNMENT for hint in hints):
        return node
    return emitter.call("clone", node, memory_format=torch.contiguous_format)


def _with_whole_loads(node: Node, emitter: Emitter) -> Node:
    """Features of zero change no score."""
    size = shape_of(example(node))[-1]
    missing = -int(size) % (_ALIGNMENT // example(node).itemsize) if size.is_Integer else 0
    return aligned(emitter.call(F.pad, node, (0, missing)) if missing else node, emitter)


def _along_keys(mask: Node, site: Site, emitter: Emitter) -> Node:
    """A mask cannot broadcast along the keys. SDPA itself aligns its strides, but not its start."""
    shape = (*shape_of(example(mask))[:-1], site.axes.key.size)
    return emitter.builder.shared(
        (_along_keys, mask, shape), lambda: aligned(emitter.builder.expand(mask, shape), emitter, any_strides=True)
    )


def attend(site: Site, inputs: list[Node], mask: Node | None, emitter: Emitter, is_causal: bool = False) -> Node:
    if mask is not None and example(mask).requires_grad and not any(example(x).requires_grad for x in inputs):
        raise Declined("Only the bias has a gradient, for which SDPA's fused kernel does not keep its statistics.")
    out = emitter.call(
        F.scaled_dot_product_attention,
        *(_with_whole_loads(x, emitter) for x in inputs),
        mask and _along_keys(mask, site, emitter),
        dropout_p=site.dropout,
        is_causal=is_causal,
        scale=site.scale,
        enable_gqa=shape_of(example(inputs[1]))[1] != shape_of(example(inputs[0]))[1],
    )
    size = shape_of(example(inputs[2]))[-1]
    return out if shape_of(example(out))[-1] == size else emitter.call("narrow", out, 3, 0, size)
