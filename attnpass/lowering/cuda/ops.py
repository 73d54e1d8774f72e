"""The varlen kernel's operators."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from attnpass.graph import operators
from attnpass.lowering.cuda.schedule import FlashSequences, Packed, Whole
from attnpass.lowering.varlen import Varlen
from attnpass.plans.varlen.plan import Planner

PLANNED = Varlen("varlen", Planner(FlashSequences, Packed.of, Whole.of), lambda query: math.prod(query.shape[:3]))


def _pack_keys(live_keys: Tensor, live_queries: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """From [batch, token] flags: an order of all keys that has the live ones first, which places in it are live,
    where each batch entry's keys start, and which queries have a key. No size depends on a value.
    """
    has_key = live_keys.any(1, keepdim=True)
    # An entry without keys gets one place, which holds zeros, so that the kernel has no empty sequence.
    placed = torch.cat([live_keys[:, :1] | ~has_key, live_keys[:, 1:]], dim=1)
    order = placed.flatten().to(torch.uint8).argsort(descending=True, stable=True)
    starts = F.pad(placed.sum(1).cumsum(0), (1, 0)).int()
    return order, live_keys.flatten()[order], starts, (has_key & live_queries).contiguous()


def _fake_pack_keys(live_keys: Tensor, live_queries: Tensor) -> tuple[Tensor, ...]:
    count, new = live_keys.numel(), live_keys.new_empty
    starts = new(live_keys.size(0) + 1, dtype=torch.int32)
    return new(count, dtype=torch.int64), new(count), starts, new(live_queries.shape)


pack_keys = operators.opaque(
    "pack_keys(Tensor live_keys, Tensor live_queries) -> (Tensor, Tensor, Tensor, Tensor)", _pack_keys, _fake_pack_keys
)
