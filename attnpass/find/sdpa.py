"""Calls of scaled_dot_product_attention."""

import math
from dataclasses import replace

import torch
from torch.fx import Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.find.operands import HeadLayout, scaled
from attnpass.find.surroundings import jagged_heads_at_break
from attnpass.graph.checks import require_plain, require_replaceable
from attnpass.graph.jagged import ragged_dim
from attnpass.graph.nodes import as_number, example, shape_of, torch_name
from attnpass.masks import pointwise, rules
from attnpass.masks.lift import Lifter
from attnpass.masks.scores import Mask, Scores, added_mask
from attnpass.site import Eager, Original, Output, Place, Problem, Site


def find(node: Node, lifter: Lifter) -> Site | None:
    if line := jagged_heads_at_break(node):
        raise Declined(f"Dynamo breaks the graph at {line}, so attention on this jagged tensor runs outside it.")
    if torch_name(node) != "scaled_dot_product_attention":
        return None
    if ragged_dim(node) == 2:  # Dynamo traces this only where torch has a fused kernel for it
        raise Declined("torch's own kernel for jagged tensors already takes each sequence by itself.")
    call = compat.named_arguments(torch.ops.aten.scaled_dot_product_attention.default, node.args, node.kwargs)
    inputs = [call[name] for name in ("query", "key", "value")]
    require_plain([node, *inputs, *filter(None, [call["attn_mask"]])])
    require_replaceable(node, lifter.index)
    out, dropout = example(node), as_number(call["dropout_p"])
    # Eager rejects some of these and not others, by kernel. Left alone, they behave as they do there.
    if call["attn_mask"] is not None and call["is_causal"]:
        raise Declined("Both attn_mask and is_causal are given.")
    if not 0 <= dropout <= 1 or not out.is_floating_point() or not isinstance(call["is_causal"], bool):
        raise Declined("dropout_p, is_causal or the dtype is not one that SDPA documents.")
    if len({example(x).device for x in node.all_input_nodes if isinstance(example(x), torch.Tensor)}) > 1:
        raise Declined("The operands are on different devices.")
    # First, because it may specialise a symbolic head size, which the shapes below should show.
    scale = _scale(call["scale"], example(inputs[0]).size(-1))
    layout = HeadLayout(inputs, out, node, lifter)
    mask = call["attn_mask"]
    problem = Problem(layout.axes, out.dtype, *layout.operands, 1.0 if scale is None else scale, dropout=dropout)
    problem = replace(problem, mask=_mask(mask, node, lifter, layout), causal=call["is_causal"])
    if scale is None:
        dtype = torch.promote_types(out.dtype, torch.float32)
        head_size = rules.stored(problem.query.axes[3].size, dtype).at(())
        factor = pointwise.apply(torch.ops.aten.rsqrt.default, [head_size], [dtype], dtype)
        problem = scaled(problem, Scores(dtype, factor=factor), node)
    is_fused = lifter.index.modes[node].allows_flash and compat.sdpa_is_fused(example(call), dropout)
    kept = frozenset(x for x in (node, *inputs, mask) if is_fused and x and example(x).dtype == out.dtype)
    eager = Eager(rows_as_sdpa=True, merged_statistics=is_fused and out.device.type == "cpu", kept=kept)
    original, producers = Original("sdpa", mask is not None), lifter.producers(mask) if mask else frozenset()
    return Site(problem, eager, Place(lifter, node, Output(node), frozenset([node]), original, producers=producers))


def _scale(given: Node | float | None, head_size: int) -> float | None:
    """None if it follows a head size that changes from call to call."""
    if given is not None:
        return as_number(given)
    varies = not compat.size_expr(head_size).is_Integer and compat.symbols_are_known_to_vary()
    return None if varies else 1 / math.sqrt(int(head_size))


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
    if lifter.index.modes[node].autocast_dtype(out.device.type) == out.dtype and formula.dtype != torch.float64:
        formula = formula.to(out.dtype)
    if formula.dtype not in (out.dtype, torch.float32) or (formula.dtype, out.dtype) == (torch.float32, torch.float64):
        raise Declined("The mask's dtype is not one that every SDPA kernel accepts.")
    return added_mask(formula.at(index))
