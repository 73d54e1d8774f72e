"""Calls of flex_attention: its mods are lifted into the same terms as any other mask."""

import operator
from dataclasses import replace
from typing import Any

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch.fx import GraphModule, Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.find.operands import HeadLayout, require_plain, require_replaceable, scaled
from attnpass.graph.builder import Builder
from attnpass.graph.nodes import as_number, example, is_flex, shape_of, submodule
from attnpass.masks import algebra
from attnpass.masks.formula import Formula
from attnpass.masks.lift import Lifter
from attnpass.masks.scores import Peeler, Scores
from attnpass.masks.terms import TRUE, BlockTable, Leaf, Load
from attnpass.site import Axes, Output, Site

_NO_BLOCK_MASK = 1 << 30  # the block size of the stand-in that flex_attention makes when it is given none


def find(node: Node, lifter: Lifter) -> Site | None:
    if not is_flex(node):
        return None
    arguments: Any = node.args
    *inputs, score_mod, blocks, scale, options = arguments[:7]
    results = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    if 0 not in results or len(results) != len(node.users):
        raise Declined("The call's output is not used in the usual way.")
    require_plain([results[0], *inputs])
    require_replaceable(results[0], lifter.index)
    out = example(results[0])
    layout = HeadLayout(inputs, out, node, lifter)
    statistics = [results[i] if i in results and results[i].users else None for i in (1, 2)]
    site = Site(
        lifter,
        node,
        "flex",
        layout.axes,
        out.dtype,
        *layout.operands,
        Output(results[0]),
        scale=as_number(scale),
        kept=frozenset(x for x in (results[0], *inputs) if example(x).dtype == out.dtype),
        log2_sum_exp=statistics[0],
        log2_max=statistics[1],
        producers=frozenset(inner for mod in (score_mod, blocks[-1]) for inner in _body(mod).graph.nodes),
        consumed=frozenset([node, *results.values(), score_mod, blocks[-1]]),
    )
    try:
        if options.get("BACKEND") == "FLASH" and site.wants_statistics:
            raise Declined("The FLASH backend returns its statistics in other units.")
        return _with_mods(site)
    except Declined as reason:
        return replace(site, unexpressed=f"A mod could not be expressed: {reason}")


def _body(mod: Node) -> GraphModule:
    body = submodule(mod)
    assert body is not None
    return body


def _with_mods(site: Site) -> Site:
    node, lifter, axes = site.anchor, site.lifter, site.axes
    arguments: Any = node.args
    score_mod, blocks, _, _, score_captures, mask_captures = arguments[3:9]
    indices = [Formula.filled((), torch.int64, axis.value) for axis in axes]

    def call(mod: Node, leading: list[Formula], captures: tuple[Node, ...]) -> Formula:
        lifted = [lifter.read(x, node) if isinstance(example(x), torch.Tensor) else x for x in captures]
        result = lifter.call_mod(_body(mod), [*leading, *indices, *lifted])
        if result.shape:
            raise Declined("The mod does not return one value.")
        return result

    dtype = torch.promote_types(site.dtype, torch.float32)
    product = Leaf("<score>", dtype, ())
    modified = call(score_mod, [Formula.of_leaf(product)], score_captures)
    modified = modified.to(torch.promote_types(modified.dtype, dtype))
    scores = Peeler(Load(product), Scores(dtype), lifter.number).peel(modified.at(()))
    keep = algebra.all_of([call(blocks[-1], [], mask_captures).to(torch.bool).at(()), _listed(blocks, axes, site)])
    scores.check(axes.key, site.differentiable)
    mask = scores.mask.hidden_by(keep, -torch.inf, modified.dtype)
    return replace(scaled(site, scores), mask=mask, given_mask=not mask.is_empty)


def _listed(blocks: tuple[Any, ...], axes: Axes, site: Site) -> Boolean:
    """Whether the BlockMask lists the block of (query, key), as partial or as full."""
    rows_per_block, keys_per_block = (compat.size_expr(example(size)) for size in blocks[-3:-1])
    if rows_per_block == keys_per_block == _NO_BLOCK_MASK:
        return TRUE
    lists = [site.lifter.leaf(tensor, site.anchor) for tensor in blocks[2:6] if tensor is not None]
    # A spare column takes the entries that are not in use.
    columns = algebra.floor_div(axes.key.size, keys_per_block) + 2
    name = "blocks_" + "_".join(map(str, lists))
    table = site.lifter.derived(
        BlockTable(name, torch.bool, (*lists[0].shape, columns)),
        lists,
        lambda builder, *nodes: _table(builder, nodes, columns),
    )
    row, column = algebra.floor_div(axes.query.value, rows_per_block), algebra.floor_div(axes.key.value, keys_per_block)
    return table.at((axes.batch.value, axes.head.value, row, column))


def _table(builder: Builder, lists: tuple[Node, ...], columns: sympy.Expr) -> Node:
    call = builder.call
    table = call(torch.zeros, (*shape_of(example(lists[0])), columns), dtype=torch.bool, device=builder.device)
    for counts, indices in zip(lists[::2], lists[1::2], strict=True):
        slots = call(torch.arange, shape_of(example(indices))[-1], device=builder.device)
        in_use = call(torch.lt, slots, call("unsqueeze", counts, -1))
        column = call(
            torch.where, in_use, call("clamp_max", builder.cast(indices, torch.int64), columns - 1), columns - 1
        )
        table = call("scatter", table, -1, column, True)
    return table
