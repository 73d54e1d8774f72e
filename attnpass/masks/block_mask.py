"""The blocks that a FlexAttention BlockMask lists, as a table."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnpass.graph import operators


def listed_blocks(lists: Sequence[Tensor], columns: int) -> Tensor:
    """Booleans [batch, head, row, column] from pairs of counts and indices. The last column takes unused entries."""
    table = lists[0].new_zeros((*lists[0].shape, columns), dtype=torch.bool)
    for counts, indices in zip(lists[::2], lists[1::2], strict=True):
        in_use = torch.arange(indices.size(-1), device=indices.device) < counts.unsqueeze(-1)
        table = table.scatter(-1, torch.where(in_use, indices.long().clamp(0, columns - 1), columns - 1), True)
    return table


LISTED_BLOCKS = operators.composite("listed_blocks(Tensor[] lists, SymInt columns) -> Tensor", listed_blocks)
