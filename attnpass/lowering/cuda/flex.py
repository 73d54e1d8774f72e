"""Any site as a call of FlexAttention, with mods and a BlockMask that are generated from its mask."""

import math
import operator
from collections.abc import Sequence

import sympy
import torch
import torch.nn.functional as F
from sympy.logic.boolalg import Boolean
from torch.fx import Node

from attnpass.compat import flex as compat_flex
from attnpass.errors import Declined
from attnpass.graph.nodes import example, shape_of
from attnpass.lowering import as_written, planned, repairs
from attnpass.lowering.backward import FIRST_ORDER_ONLY
from attnpass.lowering.cuda import weighing
from attnpass.lowering.cuda.limits import MAX_HEAD_SIZE, require_request
from attnpass.lowering.cuda.mods import Mod, check_inline
from attnpass.lowering.kernel import Attended, Choice, Kernel, require_device
from attnpass.masks import pointwise
from attnpass.masks.emit import Emitter
from attnpass.masks.terms import TRUE
from attnpass.plans.blocks import BLOCK, Grid
from attnpass.plans.skipping import Skipping
from attnpass.site import Operand, Site

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MIN_HEAD_SIZE = 16  # of Triton's matrix product


def select(site: Site, requested: bool) -> Choice:
    problem, reading = site.problem, site.problem.reading
    if problem.dropout:
        raise Declined("FlexAttention has no dropout.")
    if problem.wants_statistics:
        raise Declined("A generated call does not return the log-sum-exp.")
    if problem.dtype not in _DTYPES:
        raise Declined(f"FlexAttention does not take {problem.dtype}.")
    if max(site.hint(x.axes[3].size) for x in problem.operands) > MAX_HEAD_SIZE:
        raise Declined(f"FlexAttention's tiles are not known to fit a head size above {MAX_HEAD_SIZE}.")
    for term in problem.mask.terms:
        check_inline(term, site)
    compat_flex.require_all()
    require_request("flex", requested)
    is_there = site.result.device.type == "cuda" or site.place.destination.compiler != "inductor"
    require_device(site, is_there, "Inductor's kernel for these calls")
    # The gradient that the repair gives to an average is that of uncapped scores.
    capped_average = reading.averages and problem.softcap and site.differentiable and not reading.overwrites
    is_boolean = reading.is_boolean and not capped_average

    def emit(emitter: Emitter) -> Attended:
        call, route = emitter.call, _masked if is_boolean else _weighed
        out, log_sum_exp, seen = route(site, [_operand(x, site, emitter) for x in problem.operands], emitter)
        out = repairs.restored(out, seen, site, emitter, is_boolean and reading.averages, zeroed=True)
        if (sinks := planned.sinks(site, emitter)) is not None:
            out = call(torch.mul, out, call(torch.sigmoid, call(torch.sub, log_sum_exp, sinks)))
        return Attended(out)

    return Choice(emit, Skipping.SOME, reads_mask_values=True)


def _operand(operand: Operand, site: Site, emitter: Emitter) -> Node:
    """With the heads and the head size fixed, as `flex_attention` fixes them."""
    for axis in operand.axes[1::2]:
        site.holds(sympy.Eq(axis.size, site.hint(axis.size)))
    node, missing = emitter.whole(operand.term, operand.axes), _MIN_HEAD_SIZE - site.hint(operand.axes[3].size)
    node = emitter.call(F.pad, node, (0, missing)) if missing > 0 else node
    return emitter.call(FIRST_ORDER_ONLY, node) if example(node).requires_grad else node


def _capped_score(site: Site, mod: Mod) -> Node:
    if not site.problem.softcap:
        return mod.score()
    return mod.call(
        torch.mul, mod.call(torch.tanh, mod.call(torch.div, mod.score(), site.problem.softcap)), site.problem.softcap
    )


def _masked(site: Site, operands: Sequence[Node], emitter: Emitter) -> tuple[Node, Node | None, Node | None]:
    """The predicate is the mask_mod. Returns the output, the log-sum-exp if needed, and which rows have a key."""
    reading, mod = site.problem.reading, Mod(site, emitter, takes_score=True)
    keep = reading.keep
    with mod.writing():
        score = _capped_score(site, mod)
        if reading.bias is not None:
            score = mod.call(torch.add, score, mod.element(pointwise.as_float(reading.bias, torch.float32)))

    def block_lists() -> list[Node]:
        grid = Grid(site.axes, emitter)
        return grid.lists(grid.partial_and_full(keep), site.differentiable)

    key = block_lists.__qualname__, keep, emitter.leaf_nodes(keep), site.axes[2:], site.differentiable
    lists = emitter.builder.shared(key, block_lists)
    needs_repair = reading.may_be_empty and (reading.averages or site.eager.empty_rows == "nan")
    out, log_sum_exp = _attend(site, operands, (mod, score), keep, lists, needs_repair, emitter)
    return out, log_sum_exp, emitter.call(torch.ne, log_sum_exp, -math.inf) if needs_repair else None


def _weighed(site: Site, operands: Sequence[Node], emitter: Emitter) -> tuple[Node, Node | None, Node]:
    """The fill and the bias are the score_mod, in eager's order, so that they swallow what they swallow there."""
    mask, mod = site.problem.reading.mask, Mod(site, emitter, takes_score=True)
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
    wants_statistics |= site.problem.sinks is not None
    lengths = site.axes.query.size, site.axes.key.size
    blocks = compat_flex.block_mask_tuple(
        lengths, [*lists, *[None] * (8 - len(lists))], BLOCK, mask_mod.returning(visible)
    )
    options = compat_flex.kernel_options(example(operands), log_sum_exp=wants_statistics or site.differentiable)
    captures = tuple(score_mod.captures), tuple(mask_mod.captures)
    with compat_flex.in_operands_fake_mode():
        results = call(
            compat_flex.operator(),
            *operands,
            score_mod.returning(score),
            blocks,
            site.problem.scale,
            options,
            *captures,
        )
    out = call(operator.getitem, results, 0)
    if (size := site.hint(site.problem.value.axes[3].size)) < _MIN_HEAD_SIZE:
        out = call("narrow", out, 3, 0, size)
    if not wants_statistics:
        return out, None
    return out, call(torch.mul, call("unsqueeze", call(operator.getitem, results, 1), -1), math.log(2))


FLEX = Kernel(
    "flex",
    "FlexAttention, with mods and a BlockMask generated from the mask; no host sync.",
    as_written.or_else("flex", select),
)
