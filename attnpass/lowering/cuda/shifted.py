"""A float mask that is data, for SDPA. Any of its rows may turn out to be all finfo.min.

The fused kernels overflow on such a row, as they work in base 2, and lose its sum in the log-sum-exp. So each row's
highest value is taken off. That would uncover the scores that eager rounds away, so those are set to zero.
"""

import math
from typing import NamedTuple

import sympy
import torch
from torch.fx import Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.lowering.cuda.reading import SWALLOWING_FILL, plain_mask
from attnpass.masks.emit import Emitter
from attnpass.masks.scores import FAINT
from attnpass.masks.terms import TRUE
from attnpass.site import Site

# The gradient of swallowed scores doubles the head size, and the kernels that take a mask are fast up to 128.
_MAX_HEAD_SIZE_IN_TRAINING = 64
_ROUNDING_MARGIN = 1.02  # eager's scores are rounded, and may lie above their exact bound


class Rows(NamedTuple):
    """What all sites with one mask share. The last two are [batch, head, query, 1]."""

    lowered: Node  # the mask less each row's highest value, with the rows that are all -inf opened
    seen: Node  # whether the row has a value above -inf
    swallows: Node  # adding a score smaller than this changes no value of the row


def check(site: Site) -> None:
    mask = plain_mask(site)
    if not mask.adds_score and mask.fill != -math.inf:
        raise Declined(f"Hidden scores are overwritten with {mask.fill:g}, and SDPA can only add to them.")
    if site.score_dtype == torch.float16 or (
        mask.keep is not TRUE and mask.fill > SWALLOWING_FILL and not _rounds_as_eager(site)
    ):
        raise Declined("In a row without a visible key eager rounds away part of each score, which SDPA does not.")
    large = sympy.Gt(site.query.axes[3].size, _MAX_HEAD_SIZE_IN_TRAINING)
    if site.differentiable and compat.guard(large, site.result):
        raise Declined(
            "SDPA's fused gradient for a row that only a large finite bias hides needs twice the head size, "
            f"which is slow above {_MAX_HEAD_SIZE_IN_TRAINING}."
        )


def _rounds_as_eager(site: Site) -> bool:
    """Whether the kernel can be left to add a row that does not overflow."""
    return not site.differentiable and site.score_dtype is None and site.dtype.itemsize > 2


def rows(site: Site, emitter: Emitter) -> Rows:
    call, dtype = emitter.call, site.score_dtype or torch.promote_types(site.dtype, torch.float32)
    added = emitter.tensor(plain_mask(site).as_bias(dtype), site.axes)

    def make() -> Rows:
        highest = emitter.builder.cast(
            call(torch.amax, call("detach", added), -1, keepdim=True), torch.promote_types(dtype, torch.float32)
        )
        seen = call(torch.ne, highest, -math.inf)
        lowered = emitter.builder.cast(call(torch.where, seen, call(torch.sub, added, highest), 0.0), site.dtype)
        # Half of the step from the highest value to the next number towards zero.
        exponent = call(torch.ceil, call(torch.log2, call(torch.neg, call("clamp_max", highest, FAINT))))
        half_step = call(torch.exp2, call(torch.add, exponent, math.log2(torch.finfo(dtype).eps) - 2))
        swallows = call(torch.where, call(torch.lt, highest, FAINT), half_step, 0.0)
        if _rounds_as_eager(site):
            overflows = call(torch.le, highest, SWALLOWING_FILL)
            lowered = call(torch.where, overflows, lowered, added)
        return Rows(lowered, seen, swallows)

    return emitter.builder.shared((rows, added, site.dtype, _rounds_as_eager(site)), make)


def keeps_scores(query: Node, key: Node, swallows: Node, site: Site, emitter: Emitter) -> Node:
    """The rows for which the norms of Q and K do not prove that every score is swallowed."""
    call, wide = emitter.call, torch.promote_types(site.dtype, torch.float32)
    of_query, of_key = (
        call(torch.linalg.vector_norm, call("detach", x), dim=-1, keepdim=True, dtype=wide) for x in (query, key)
    )
    largest = call(torch.mul, call(torch.amax, of_key, -2, keepdim=True), abs(site.scale) * _ROUNDING_MARGIN)
    return call(torch.logical_not, call(torch.lt, call(torch.mul, of_query, largest), swallows))
