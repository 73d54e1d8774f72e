"""Draws a mask's tiles, in memory that does not grow with the mask."""

import enum
import io
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

SIDE, _SHORTEST_SIDE = 256, 32  # in pixels
_LEAST_FOR_DETAIL, _LEAST_FOR_LINES = 4, 8  # pixels across a tile


class Ink(enum.IntEnum):
    """A pixel that covers several tiles takes the last of their inks, so that a thin band stays in sight."""

    SKIPPED = 0
    COMPUTED = 1  # hidden, and not skipped
    FULL = 2
    PARTIAL = 3
    PARTIAL_HIDDEN = 4  # the hidden keys of a partial tile
    LINE = 5


COLOURS = {
    Ink.SKIPPED: "#e9edf2",
    Ink.COMPUTED: "#c9a7d1",
    Ink.FULL: "#2b6cb0",
    Ink.PARTIAL: "#e8890c",
    Ink.PARTIAL_HIDDEN: "#fbdcae",
    Ink.LINE: "#ffffff",
}


@dataclass(frozen=True)
class Picture:
    caption: str
    png: bytes


class Canvas:
    """One batch entry and head. Each pair is (queries, keys)."""

    def __init__(self, lengths: tuple[int, int], tile: tuple[int, int]) -> None:
        self._lengths, self._tile = lengths, tile
        self._tiles = [-(-length // size) for length, size in zip(lengths, tile, strict=True)]
        self._pixels = [max(SIDE * length // max(lengths), _SHORTEST_SIDE) for length in lengths]
        self._cells = torch.zeros(*map(min, self._tiles, self._pixels), dtype=torch.uint8)

    def draw(self, first_row: int, inks: Tensor) -> None:
        rows, columns = self._cell(0, first_row + torch.arange(len(inks))), self._cell(1, torch.arange(inks.size(1)))
        narrow = inks.new_zeros(len(inks), self._cells.size(1))
        narrow.scatter_reduce_(1, columns.expand_as(inks), inks, "amax")
        self._cells.scatter_reduce_(0, rows[:, None].expand_as(narrow), narrow, "amax")

    def png(self, visible: Callable[[Tensor, Tensor], Tensor] | None) -> bytes:
        """`visible(queries, keys)` fills in the partial tiles, if they are large enough to show it."""
        from PIL import Image, ImageColor  # only dumps pay for the import

        tokens = [
            (2 * torch.arange(n) + 1) * size // (2 * n) for n, size in zip(self._pixels, self._lengths, strict=True)
        ]
        tiles = [positions // size for positions, size in zip(tokens, self._tile, strict=True)]
        rows, columns = (
            torch.arange(self._pixels[dim]) if self._tiles[dim] >= self._pixels[dim] else tiles[dim] for dim in (0, 1)
        )
        inks = self._cells[rows[:, None], columns]
        across = min(pixels // count for pixels, count in zip(self._pixels, self._tiles, strict=True))
        if visible is not None and across >= _LEAST_FOR_DETAIL:
            inks[(inks == Ink.PARTIAL) & ~visible(tokens[0][:, None], tokens[1][None])] = Ink.PARTIAL_HIDDEN
        if across >= _LEAST_FOR_LINES:
            inks[1:][tiles[0].diff() != 0] = Ink.LINE
            inks[:, 1:][:, tiles[1].diff() != 0] = Ink.LINE
        image = Image.frombytes("P", (inks.size(1), inks.size(0)), bytes(inks.flatten().tolist()))
        image.putpalette([channel for ink in Ink for channel in ImageColor.getrgb(COLOURS[ink])])
        file = io.BytesIO()
        image.save(file, "PNG")
        return file.getvalue()

    def _cell(self, dim: int, tiles: Tensor) -> Tensor:
        return tiles * self._cells.size(dim) // self._tiles[dim]
