"""A fill or a bias that must be computed as written: each row's highest value, and the blocks that have no weight."""

import math
from typing import NamedTuple

import torch
from torch.fx import Node

from attnpass.masks import pointwise
from attnpass.masks.emit import Emitter
from attnpass.masks.terms import Term
from attnpass.masks.thresholds import FAINT
from attnpass.plans.blocks import Grid
from attnpass.site import Site

# Blocks that lie this far below their rows' highest bias are skipped, if Q and K turn out small enough.
_FAR_BELOW = 5000.0
_UNDERFLOW = 110.0  # exp(-x) is zero in float32 from here on


class Weighed(NamedTuple):
    """What all sites with one bias share. The first three are [batch, head, query, 1]."""

    seen: Node  # whether the row has a bias above -inf
    # Taken off the row's scores. Left on, finfo.min would overflow in the kernel's base 2, and absorb the row's sum
    # in the log-sum-exp, which the gradient needs.
    shift: Node
    spacing: Node | None  # of the 16-bit numbers to which eager rounds a row that a fill hides, or else zero
    weighty: list[Node]  # block lists
    finite: list[Node]
    margin: Node  # how far below its rows the highest block lies that is finite but not weighty


def weigh(site: Site, added: Term, emitter: Emitter) -> Weighed:
    added = pointwise.detached(added, torch.float32) if site.differentiable else added
    leaves = emitter.leaf_nodes(added)
    key = weigh, added, leaves, site.axes, site.eager.score_dtype, site.differentiable
    return emitter.builder.shared(key, lambda: _weigh(site, added, emitter))


def _weigh(site: Site, added: Term, emitter: Emitter) -> Weighed:
    # Each of the two reductions has an expression of its own, so that Inductor fuses it and stores neither.
    call, grid = emitter.call, Grid(site.axes, emitter)
    highest = call(torch.amax, emitter.tensor(added, site.axes), -1, keepdim=True)
    seen = call(torch.ne, highest, -math.inf)
    shift, spacing = call(torch.where, seen, highest, 0.0), None
    gap = call(torch.neg, grid.highest(call(torch.sub, grid.tiled(added), grid.by_row(shift))))
    if site.eager.score_dtype is not None:
        is_hidden = call(torch.lt, shift, FAINT)
        exponent = call(torch.floor, call(torch.log2, call(torch.neg, call("clamp_max", shift, FAINT))))
        step = call(torch.exp2, call(torch.add, exponent, math.log2(torch.finfo(site.eager.score_dtype).eps)))
        shift = call(
            torch.where, is_hidden, call(torch.mul, call(torch.round, call(torch.div, shift, step)), step), shift
        )
        spacing = call(torch.where, is_hidden, step, 0.0)
    # Both tests keep a block with a NaN.
    is_far = call(torch.ge, gap, _FAR_BELOW)
    weighty, finite = (
        grid.lists([grid.holding(1, listed)], site.differentiable)
        for listed in (call(torch.logical_not, is_far), call(torch.ne, gap, math.inf))
    )
    return Weighed(seen, shift, spacing, weighty, finite, call(torch.amin, call(torch.where, is_far, gap, math.inf)))


def lists_for(weighed: Weighed, query: Node, key: Node, site: Site, emitter: Emitter) -> list[Node]:
    """The weighty blocks if no score that this Q and K can give would lift another one, or else all finite ones."""
    call = emitter.call
    bound: Node | float = site.problem.softcap
    if not site.problem.softcap:
        norms = [call(torch.linalg.vector_norm, call("detach", x), dim=-1, dtype=torch.float32) for x in (query, key)]
        bound = call(torch.mul, call(torch.mul, *(call(torch.amax, x) for x in norms)), abs(site.problem.scale))
    # Two scores differ by twice the bound, and beside a large bias each may be rounded by its own size.
    is_safe = call(torch.gt, call(torch.div, call(torch.sub, weighed.margin, _UNDERFLOW), 4), bound)
    return [call(torch.where, is_safe, *pair) for pair in zip(weighed.weighty, weighed.finite, strict=True)]
