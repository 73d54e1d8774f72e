"""Calls of scaled_dot_product_attention."""

import math

import torch
from torch.fx import Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.find.operands import HeadLayout, require_plain
from attnpass.graph.nodes import as_number, example, shape_of, torch_name
from attnpass.masks.lift import Lifter
from attnpass.masks.scores import Mask, added_mask
from attnpass.site import Output, Site


def find(node: Node, lifter: Lifter) -> Site | None:
    if torch_name(node) != "scaled_dot_product_attention":
        return None
    call = compat.named_arguments(torch.ops.aten.scaled_dot_product_attention.default, node.args, node.kwargs)
    inputs = [call[name] for name in ("query", "key", "value")]
    require_plain([node, *inputs, *filter(None, [call["attn_mask"]])])
    out, dropout = example(node), as_number(call["dropout_p"])
    # Eager rejects some of these and not others, by kernel. Left alone, they behave as they do there.
    if call["attn_mask"] is not None and call["is_causal"]:
        raise Declined("Both attn_mask and is_causal are given.")
    if not 0 <= dropout <= 1 or not out.is_floating_point() or not isinstance(call["is_causal"], bool):
        raise Declined("dropout_p, is_causal or the dtype is not one that SDPA documents.")
    if len({example(x).device for x in node.all_input_nodes if isinstance(example(x), torch.Tensor)}) > 1:
        raise Declined("The operands are on different devices.")
    # First, because it specialises a symbolic head size, which the shapes below should show.
    scale = 1 / math.sqrt(int(example(inputs[0]).size(-1))) if call["scale"] is None else as_number(call["scale"])
    layout = HeadLayout(inputs, out, node, lifter)
    return Site(
        lifter,
        node,
        "sdpa",
        layout.axes,
        out.dtype,
        *layout.operands,
        Output(node),
        scale=scale,
        mask=_mask(call["attn_mask"], node, lifter, layout),
        given_mask=call["attn_mask"] is not None,
        causal=call["is_causal"],
        dropout=dropout,
        merged_statistics=not dropout and compat.sdpa_takes_cpu_flash(example(call)),
        producers=lifter.producers(call["attn_mask"]) if call["attn_mask"] else frozenset(),
        consumed=frozenset([node]),
    )


def _mask(source: Node | None, node: Node, lifter: Lifter, layout: HeadLayout) -> Mask:
    if source is None:
        return Mask()
    formula, out = lifter.read(source, node), example(node)
    scores = (*shape_of(out)[:-1], layout.axes.key.size)
    sizes = zip(reversed(formula.shape), reversed(scores), strict=False)
    if not 2 <= len(formula.shape) <= len(scores) or any(a != 1 and (a - b).is_zero is False for a, b in sizes):
        raise Declined("The mask's shape is not one that every SDPA kernel accepts.")
    index = layout.index(*layout.axes[1:])
    if formula.dtype == torch.bool:
        return Mask(keep=formula.at(index))
    if lifter.index.autocast_dtype(node, out.device.type) == out.dtype and formula.dtype != torch.float64:
        formula = formula.to(out.dtype)
    if formula.dtype not in (out.dtype, torch.float32) or (formula.dtype, out.dtype) == (torch.float32, torch.float64):
        raise Declined("The mask's dtype is not one that every SDPA kernel accepts.")
    return added_mask(formula.at(index))
