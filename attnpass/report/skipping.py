"""Which of a mask's hidden tiles each kernel really leaves out."""

import enum

import torch
from torch import Tensor

from attnpass.lowering.kernel import Kernel
from attnpass.lowering.sliced.plan import BLOCK
from attnpass.masks.describe import band
from attnpass.masks.terms import is_size
from attnpass.masks.tiles import TILE, State
from attnpass.site import Site

ROWS_PER_SLICE = BLOCK // TILE


class Skipping(enum.Enum):
    NONE = enum.auto()
    TILES = enum.auto()  # every hidden tile
    SLICES = enum.auto()  # those before the first and after the last key that a block of queries sees in any head
    UNLISTED = enum.auto()  # the blocks that a BlockMask does not list
    SOME = enum.auto()  # hidden tiles, as far as a kernel that we cannot see into manages
    UNKNOWN = enum.auto()


def skipping_of(site: Site, kernel: Kernel | None) -> Skipping:
    name = kernel.name if kernel else None
    if site.spelling == "flex" and name in ("flex", None):
        return Skipping.UNLISTED
    if name == "cpu_flash":
        return Skipping.TILES
    if name == "sliced_sdpa":
        return Skipping.SLICES
    if name in ("sdpa", None):
        return Skipping.SOME if site.causal and site.mask.is_empty else Skipping.NONE
    if name == "npu_fusion_attention":
        behind, ahead, others = band(site.whole_mask.keep, site.axes.query, site.axes.key)
        is_window = not others and all(limit is None or is_size(limit) for limit in (behind, ahead))
        return Skipping.SOME if is_window and (behind, ahead) != (None, None) else Skipping.NONE
    if name == "unfused" or site.whole_mask.is_empty:
        return Skipping.NONE
    return Skipping.SOME if kernel is not None and kernel.reads_mask_values else Skipping.UNKNOWN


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
