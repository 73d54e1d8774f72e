"""Any site as a call of FlexAttention, with mods and a BlockMask that are generated from its mask."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace

import sympy
import torch
import torch.nn.functional as F
from sympy.logic.boolalg import Boolean
from torch.fx import Node

from attnpass import compat
from attnpass.compat import flex as compat_flex
from attnpass.errors import Declined
from attnpass.graph.nodes import example, shape_of
from attnpass.lowering import empty_rows, flex, planned
from attnpass.lowering.cuda import weighing
from attnpass.lowering.cuda.blocks import BLOCK, Grid
from attnpass.lowering.cuda.limits import MAX_HEAD_SIZE, require_request
from attnpass.lowering.cuda.mods import Mod, check_inline, fenced
from attnpass.lowering.cuda.reading import Reading, plain_mask, read
from attnpass.lowering.kernel import Attended, Skipping
from attnpass.masks import pointwise
from attnpass.masks.emit import Emitter
from attnpass.masks.terms import TRUE
from attnpass.site import Site

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MIN_HEAD_SIZE = 16  # of Triton's matrix product


def check(site: Site, requested: bool) -> None:
    if site.spelling == "flex":
        return
    if site.dropout:
        raise Declined("FlexAttention has no dropout.")
    if site.dtype not in _DTYPES:
        raise Declined(f"FlexAttention does not take {site.dtype}.")
    if max(planned.hint(site, x.axes[3].size) for x in (site.query, site.value)) > MAX_HEAD_SIZE:
        raise Declined(f"FlexAttention's tiles are not known to fit a head size above {MAX_HEAD_SIZE}.")
    if any(axis.size == 0 for axis in site.axes):
        raise Declined("FlexAttention does not take empty tensors.")
    for term in site.mask.terms:
        check_inline(term, site)
    compat_flex.require(
        compat_flex.OPERATOR, compat_flex.INDEXING, compat_flex.BLOCK_MASK, compat_flex.OPTIONS, compat_flex.TRACING
    )
    require_request("flex", requested)


def emit(site: Site, emitter: Emitter) -> Attended | None:
    if site.spelling == "flex":
        return None
    call, reading, operands = emitter.call, read(site), _operands(site, emitter)
    seen: Node | None
    # The gradient that `empty_rows` gives to an average is that of uncapped scores.
    if reading is None or (reading.averages and site.softcap and site.differentiable and site.mask.adds_score):
        out, log_sum_exp, seen = _weighed(site, operands, emitter)
        averages = False
    else:
        out, log_sum_exp, seen = _masked(site, reading, operands, emitter)
        averages = reading.averages
    if seen is not None and (averages or (site.empty_rows == "nan" and site.sinks is None)):
        out = empty_rows.restored(out, seen, site, averages, emitter)
    if (sinks := planned.sinks(site, emitter)) is not None:
        if seen is not None and averages:
            log_sum_exp = call(torch.where, seen, log_sum_exp, site.mask.fill)
        out = call(torch.mul, out, call(torch.sigmoid, call(torch.sub, log_sum_exp, sinks)))
    return Attended(out)


def _operands(site: Site, emitter: Emitter) -> list[Node]:
    """Q, K and V, with the heads and head sizes fixed as `flex_attention` fixes them."""
    operands = []
    for operand in (site.query, site.key, site.value):
        for axis in operand.axes[1::2]:
            compat.guard(sympy.Eq(axis.size, planned.hint(site, axis.size)), site.result)
        node, missing = (
            emitter.whole(operand.term, operand.axes),
            _MIN_HEAD_SIZE - planned.hint(site, operand.axes[3].size),
        )
        operands.append(emitter.call(F.pad, node, (0, missing)) if missing > 0 else node)
    return operands


def _capped_score(site: Site, mod: Mod) -> Node:
    if not site.softcap:
        return mod.score()
    return mod.call(torch.mul, mod.call(torch.tanh, mod.call(torch.div, mod.score(), site.softcap)), site.softcap)


def _masked(
    site: Site, reading: Reading, operands: Sequence[Node], emitter: Emitter
) -> tuple[Node, Node | None, Node | None]:
    """The predicate is the mask_mod. Returns the output, the log-sum-exp if needed, and which rows have a key."""
    call, keep, mod = emitter.call, reading.keep, Mod(site, emitter, takes_score=True)
    with mod.writing():
        score = _capped_score(site, mod)
        if reading.bias is not None:
            score = mod.call(torch.add, score, mod.element(pointwise.as_float(reading.bias, torch.float32)))

    def block_lists() -> list[Node]:
        grid = Grid(site.axes, emitter)
        return grid.lists(grid.partial_and_full(keep), site.differentiable)

    key = block_lists.__qualname__, keep, emitter.leaf_nodes(keep), site.axes[2:], site.differentiable
    lists = emitter.builder.shared(key, block_lists)
    repairs = reading.may_be_empty and (reading.averages or site.empty_rows == "nan")
    # Inductor's kernel for the CPU has no log-sum-exp.
    by_statistics = repairs and (site.differentiable or site.result.device.type != "cpu")
    out, log_sum_exp = _attend(site, operands, (mod, score), keep, lists, by_statistics, emitter)
    if repairs and log_sum_exp is None:
        return out, None, call(torch.any, emitter.tensor(keep, site.axes), -1, keepdim=True)
    return out, log_sum_exp, call(torch.ne, log_sum_exp, -math.inf) if repairs else None


def _weighed(site: Site, operands: Sequence[Node], emitter: Emitter) -> tuple[Node, Node | None, Node]:
    """The fill and the bias are the score_mod, in eager's order, so that they swallow what they swallow there."""
    mask, mod = plain_mask(site), Mod(site, emitter, takes_score=True)
    added, call = mask.as_bias(torch.float32), mod.call
    weighed = weighing.weigh(site, added, emitter)
    with mod.writing():
        score = _capped_score(site, mod)
        if not mask.adds_score:
            score = call(torch.where, mod.element(mask.keep), score, 0.0)
        score = call(torch.add, score, mod.element(added))
        score = call(torch.sub, score, _of_row(weighed.shift, site, mod, emitter))
        if weighed.spacing is not None:
            score = _rounded(score, _of_row(weighed.spacing, site, mod, emitter), mod)
    lists = weighing.lists_for(weighed, operands[0], operands[1], site, emitter)
    partial_only = [x for pair in zip(lists[::2], lists[1::2], strict=True) for x in (*pair, None, None)]
    out, log_sum_exp = _attend(site, operands, (mod, score), TRUE, partial_only, False, emitter)
    return out, log_sum_exp and emitter.call(torch.add, log_sum_exp, weighed.shift), weighed.seen


def _of_row(per_query: Node, site: Site, mod: Mod, emitter: Emitter) -> Node:
    shape = shape_of(example(per_query))
    axes = [axis for axis, size in zip(site.axes, shape, strict=True) if size != 1] or [site.axes.head]

    def squeezed() -> Node:
        kept = emitter.builder.reshape(per_query, [size for size in shape if size != 1] or [sympy.S.One])
        return emitter.builder.expand(kept, [axis.size for axis in axes])

    return mod.look_up(emitter.builder.shared((_of_row, per_query, site.axes), squeezed), axes)


def _rounded(score: Node, spacing: Node, mod: Mod) -> Node:
    """To a multiple of `spacing` unless that is zero, with the gradient of a cast. Inductor would skip a real cast."""
    call = mod.call
    fixed = call("detach", score)
    change = call(torch.sub, call(torch.mul, call(torch.round, call(torch.div, fixed, spacing)), spacing), fixed)
    applies = call(torch.logical_and, call(torch.gt, spacing, 0.0), call(torch.gt, fixed, -math.inf))
    return call(torch.add, score, call(torch.where, applies, change, 0.0))


def _attend(
    site: Site,
    operands: Sequence[Node],
    scored: tuple[Mod, Node],
    keep: Boolean,
    lists: Sequence[Node | None],
    wants_statistics: bool,
    emitter: Emitter,
) -> tuple[Node, Node | None]:
    """The output and, if it is wanted or there are sinks, each row's log-sum-exp as [batch, head, query, 1]."""
    call, (score_mod, score), mask_mod = emitter.call, scored, Mod(site, emitter, takes_score=False)
    with mask_mod.writing():
        visible = mask_mod.element(keep)
    wants_statistics |= site.sinks is not None
    lengths = site.axes.query.size, site.axes.key.size
    blocks = compat_flex.block_mask_tuple(
        lengths, [*lists, *[None] * (8 - len(lists))], BLOCK, mask_mod.returning(visible)
    )
    options = compat_flex.kernel_options(example(operands), log_sum_exp=wants_statistics or site.differentiable)
    captures = tuple(score_mod.captures), tuple(mask_mod.captures)
    with compat_flex.in_operands_fake_mode():
        results = call(
            compat_flex.operator(), *operands, score_mod.returning(score), blocks, site.scale, options, *captures
        )
    out = call(operator.getitem, results, 0)
    if site.result.device.type == "cpu" and not site.differentiable:
        out = fenced(out, emitter)  # Inductor's kernel for the CPU fails if it is fused with what follows
    if (size := planned.hint(site, site.value.axes[3].size)) < _MIN_HEAD_SIZE:
        out = call("narrow", out, 3, 0, size)
    if not wants_statistics:
        return out, None
    return out, call(torch.mul, call("unsqueeze", call(operator.getitem, results, 1), -1), math.log(2))


FLEX = replace(
    flex.FLEX,
    help="FlexAttention, with mods and a BlockMask generated from the mask; no host sync.",
    check=check,
    emit=emit,
    reads_mask_values=True,
    skips=lambda site: Skipping.UNLISTED if site.spelling == "flex" else Skipping.SOME,
)
