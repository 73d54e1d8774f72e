"""A float mask that is data, for SDPA. Any of its rows may turn out to be all finfo.min.

The fused kernels overflow on such a row, as they work in base 2, so its highest value is taken off. Eager rounds the
row's scores away, so the caller sets them to zero.
"""

import math
from typing import NamedTuple

import torch
from torch.fx import Node

from attnpass.errors import Declined
from attnpass.lowering.cuda.reading import SWALLOWING_FILL, plain_mask
from attnpass.masks.emit import Emitter
from attnpass.site import Site


class Rows(NamedTuple):
    """What all sites with one mask share. The last two are [batch, head, query, 1]."""

    lowered: Node  # the mask, with the rows that are all -inf opened
    seen: Node  # whether the row has a value above -inf
    keeps_scores: Node


def check(site: Site) -> None:
    mask = plain_mask(site)
    if not mask.adds_score and mask.fill != -math.inf:
        raise Declined(f"Hidden scores are overwritten with {mask.fill:g}, and SDPA can only add to them.")
    if site.score_dtype is not None or site.dtype.itemsize == 2:
        raise Declined("In a row without a visible key eager rounds away part of each score, which SDPA does not.")
    if site.differentiable:
        raise Declined("SDPA's fused gradient is wrong for a row that only a large finite bias hides.")


def rows(site: Site, emitter: Emitter) -> Rows:
    call, added = emitter.call, emitter.tensor(plain_mask(site).as_bias(site.dtype), site.axes)

    def make() -> Rows:
        highest = call(torch.amax, added, -1, keepdim=True)
        seen, overflows = call(torch.ne, highest, -math.inf), call(torch.le, highest, SWALLOWING_FILL)
        shifted = call(torch.where, seen, call(torch.sub, added, highest), 0.0)
        return Rows(call(torch.where, overflows, shifted, added), seen, call(torch.logical_not, overflows))

    return emitter.builder.shared((rows, added), make)
