"""Applies a kernel's way of skipping to the tiles of a mask."""

import torch
from torch import Tensor

from attnpass.masks.tiles import TILE, State
from attnpass.plans.skipping import Skipping
from attnpass.plans.slices import BLOCK

ROWS_PER_SLICE = BLOCK // TILE


def skipped(skipping: Skipping, states: Tensor, reopened: Tensor) -> Tensor:
    """`states` are [head, row, column]. In the rows that are `reopened`, [head, row], hidden keys have weight."""
    if skipping in (Skipping.NONE, Skipping.UNKNOWN):
        return torch.zeros_like(states, dtype=torch.bool)
    visited = (states != State.HIDDEN) | reopened[:, :, None]
    if skipping is not Skipping.SLICES:
        return ~visited
    rows = torch.arange(states.size(1)) // ROWS_PER_SLICE
    counts = torch.zeros(int(rows[-1]) + 1, states.size(2), dtype=torch.int32)
    before = counts.index_add_(0, rows, visited.any(0).int()).cumsum(1, dtype=torch.int32)
    return ((before == 0) | (before - counts == before[:, -1:]))[rows].expand_as(states)
