"""The last resort for a flex_attention call: all scores as one tensor, on which any mod can run."""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from attnpass.errors import Declined
from attnpass.graph.nodes import as_number
from attnpass.lowering import flex
from attnpass.lowering.kernel import Attended, Kernel, skips_nothing
from attnpass.lowering.mps import dense
from attnpass.lowering.mps.call import FlexCall
from attnpass.lowering.mps.statistics import ignoring_unread_statistics
from attnpass.lowering.sliced.attend import empty_rows, statistics_dtype
from attnpass.masks.emit import Emitter
from attnpass.site import Site


def check(site: Site, requested: bool) -> None:
    flex.check(site, requested)
    if site.differentiable:
        raise Declined("The kernel has no backward pass.")


def _listed(lists: list[Tensor], block_size: list[int], queries: int, keys: int) -> Tensor:
    """Whether the BlockMask lists the block of each score. The fused kernels visit no other."""
    device = lists[0].device
    rows, columns = (
        torch.arange(n, device=device) // size for n, size in zip((queries, keys), block_size, strict=True)
    )
    spare = (keys - 1) // block_size[1] + 1  # the column that takes the entries not in use
    table = torch.zeros((*lists[0].shape, spare + 1), dtype=torch.bool, device=device)
    for counts, indices in zip(lists[::2], lists[1::2], strict=True):
        in_use = torch.arange(indices.size(-1), device=device) < counts.unsqueeze(-1)
        table = table.scatter(-1, torch.where(in_use, indices.long().clamp_max(spare), spare), True)
    return table.index_select(-2, rows).index_select(-1, columns)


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
        scores = torch.where(keep & _listed(block_lists, block_size, *scores.shape[2:]), scores, -math.inf).contiguous()
        row_max = scores.amax(-1)
        weights = torch.where(row_max.unsqueeze(-1) == -math.inf, 0, scores.softmax(-1))
        return (weights.to(query.dtype) @ value).contiguous(), scores.logsumexp(-1), row_max


@_attend.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(*query.shape[:3], value.size(3)), empty_rows(query), empty_rows(query)


def emit(site: Site, emitter: Emitter) -> Attended:
    call = FlexCall.of(site.anchor)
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


UNFUSED = ignoring_unread_statistics(
    Kernel(
        "unfused",
        "A flex_attention call as plain tensor ops, for mods that no kernel takes.",
        check,
        emit,
        skips=skips_nothing,
    )
)
