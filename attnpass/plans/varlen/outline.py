"""A mask as a few vectors, small enough to bring to the host."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain copy to a CUDA device would wait for everything that the device has queued."""
    return tensor.to(device, non_blocking=device.type == "cuda")


class Outline(NamedTuple):
    """A query sees the live keys from `first` to `last` that have its id. Each field is [batch, tokens]."""

    first: Tensor
    last: Tensor
    query_ids: Tensor
    key_ids: Tensor
    live_keys: Tensor

    @classmethod
    def around(cls, table: Tensor) -> "Outline":
        """The outline that a [batch, head, query, key] mask has, if it has any: compare `table()` to find out."""
        keep = table[:, 0]
        counted = keep.to(torch.uint8)
        last = torch.where(keep.any(-1), keep.size(-1) - 1 - counted.flip(-1).argmax(-1), -1)
        no_ids = last.new_zeros(1, 1)
        return cls(counted.argmax(-1), last, no_ids, no_ids, keep.any(-2))

    @staticmethod
    def widths(queries: int, keys: int) -> list[int]:
        return [queries] * 3 + [keys] * 2

    @classmethod
    def unpacked(cls, packed: Tensor, batch: int, queries: int, keys: int) -> "Outline":
        return cls(*packed.view(batch, -1).split(cls.widths(queries, keys), dim=1))

    def packed(self, batch: int, queries: int, keys: int) -> Tensor:
        fields = zip(self, self.widths(queries, keys), strict=True)
        return torch.cat([field.long().expand(batch, width) for field, width in fields], dim=1).flatten()

    def table(self, device: torch.device) -> Tensor:
        first, last, query_ids, key_ids, live_keys = (sent(field, device) for field in self)
        position = torch.arange(live_keys.size(1), device=device)
        keep = (first[..., None] <= position) & (position <= last[..., None]) & live_keys.bool()[:, None]
        return (keep & (query_ids[..., None] == key_ids[:, None]))[:, None]


class Blocks(NamedTuple):
    """The blocks that flex_attention's BlockMask lists. It hides the others, whatever its mask_mod says."""

    listed: Tensor  # [batch or 1, head or 1, rows, columns]
    queries: int  # in one block
    keys: int

    def cover(self, live_keys: Tensor, queries: Tensor, first: Tensor, last: Tensor) -> bool:
        """Whether they hide no live key from `first` to `last`, for each (batch, position) in `queries`."""
        in_use = live_keys.new_zeros(len(live_keys), self.listed.size(3))
        in_use.index_add_(1, torch.arange(live_keys.size(1)) // self.keys, live_keys)
        hidden_before = F.pad((in_use.bool()[:, None] & ~self.listed.all(1)).cumsum(-1), (1, 0))
        rows = queries[0], queries[1] // self.queries
        return hidden_before[*rows, first // self.keys].equal(hidden_before[*rows, last // self.keys + 1])

    def table(self, queries: int, keys: int, device: torch.device) -> Tensor:
        rows = sent(self.listed, device).index_select(2, torch.arange(queries, device=device) // self.queries)
        return rows.index_select(3, torch.arange(keys, device=device) // self.keys)
