"""The last resort for a flex_attention call: all scores as one tensor, on which any mod can run."""

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor

from attnpass.compat.flex import indexing_as_in_mods
from attnpass.errors import Declined
from attnpass.graph.flex import FlexCall
from attnpass.graph.nodes import as_number
from attnpass.lowering import as_written
from attnpass.lowering.kernel import Attended, Choice, Kernel
from attnpass.lowering.planned import empty_rows
from attnpass.lowering.sliced.attend import statistics_dtype
from attnpass.lowering.unfused import dense
from attnpass.masks.block_mask import listed_blocks
from attnpass.masks.emit import Emitter
from attnpass.plans.skipping import Skipping
from attnpass.plans.varlen.outline import Blocks
from attnpass.site import Site


def select(site: Site, requested: bool) -> Choice:
    as_written.flex_call(site)  # whose mods it runs
    if site.differentiable:
        raise Declined("The kernel has no backward pass.")
    indexing_as_in_mods()  # declines if torch lacks it
    return Choice(functools.partial(_emit, site), Skipping.NONE)


@torch.library.custom_op("attnpass::attend_unfused", mutates_args=())
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    block_lists: list[Tensor],
    block_size: list[int],
    score_mod: str,
    score_tensors: list[Tensor],
    score_integers: list[int],
    keep: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    wide = statistics_dtype(query)
    key, value = (x.repeat_interleave(query.size(1) // x.size(1), dim=1) for x in (key, value))
    with torch.autocast(query.device.type, enabled=False):
        scores = query.to(wide) @ key.to(wide).mT * scale
        indices = [torch.arange(size, device=query.device) for size in scores.shape]
        scores = dense.evaluate(score_mod, score_tensors, score_integers, indices, scores).to(wide)
        # The fused kernels visit only the blocks that the BlockMask lists.
        blocks = Blocks(listed_blocks(block_lists, key.size(2) // block_size[1] + 2), *block_size)
        scores = torch.where(
            keep & blocks.table(query.size(2), key.size(2), query.device), scores, -math.inf
        ).contiguous()
        row_max = scores.amax(-1)
        weights = torch.where(row_max.unsqueeze(-1) == -math.inf, 0, scores.softmax(-1))
        return (weights.to(query.dtype) @ value).contiguous(), scores.logsumexp(-1), row_max


@_attend.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(*query.shape[:3], value.size(3)), empty_rows(query), empty_rows(query)


def _emit(site: Site, emitter: Emitter) -> Attended:
    call = FlexCall.of(site.place.anchor)
    results = emitter.call(
        torch.ops.attnpass.attend_unfused.default,
        *(emitter.builder.cast(x, site.result.dtype) for x in (call.query, call.key, call.value)),
        as_number(call.scale),  # the site's own includes what the score_mod multiplies by
        list(call.block_lists),
        list(call.block_size),
        *dense.operands_for(call.score_mod, call.score_captures),
        dense.mask_table(site, emitter.builder),
    )
    return Attended(*(emitter.call(operator.getitem, results, position) for position in range(3)))


UNFUSED = Kernel("unfused", "A flex_attention call as plain tensor ops, for mods that no kernel takes.", select)
