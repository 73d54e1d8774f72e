"""Counts and draws the tiles of one mask, from the values that it has in one call."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from sympy.logic.boolalg import Boolean
from torch import Tensor

from attnpass.masks import algebra, pointwise
from attnpass.masks.block_mask import listed_blocks
from attnpass.masks.evaluate import Values
from attnpass.masks.program import by_distance
from attnpass.masks.scores import Mask
from attnpass.masks.terms import TRUE, Axes, Axis, Const, Term, axes_in, float_dtype, leaves_in
from attnpass.masks.thresholds import FAINT, SWALLOWING
from attnpass.masks.tiles import TILE, State, TileSorter, positions
from attnpass.plans.skipping import Skipping
from attnpass.report import facts
from attnpass.report.pictures import Canvas, Ink, Picture
from attnpass.report.records import Tiles
from attnpass.report.skipping import ROWS_PER_SLICE, skipped

WORK = 2.0**31  # elementwise operations for one mask, which take a few seconds
_AT_ONCE = 1 << 19  # tiles or elements
_MOST_PICTURES = 4
_MANY_SLICES, _SMALL_SLICE = 32, 1 << 16  # batch entries times heads; scores in one of them
_INKS = torch.tensor([Ink.COMPUTED, Ink.PARTIAL, Ink.FULL], dtype=torch.uint8, device="cpu")  # by State


@dataclass(frozen=True)
class Subject:
    """What there is to know of a site at compile time."""

    mask: Mask
    axes: Axes
    skipping: Skipping
    nan_rows: bool
    has_sinks: bool
    has_terms: bool  # false for a mod that could not be expressed


class BlockLists(NamedTuple):
    size: tuple[int, int]
    lists: Sequence[Tensor]  # counts and indices of the partial blocks, and perhaps of the full ones


@dataclass(frozen=True)
class Measurement:
    tiles: Tiles
    pictures: list[Picture]
    warnings: list[str]


class _Strip(NamedTuple):
    """Some rows of tiles of one batch entry."""

    batch: int
    first_row: int
    states: Tensor  # [head, row, column]
    reopened: Tensor  # [head, row]: hidden keys have weight, because some query has no other
    exact: bool


def measure(subject: Subject, values: Values, blocks: BlockLists | None, draws: bool) -> Measurement:
    axes = subject.axes
    batch, heads, queries, keys = (values.size(axis.size) for axis in axes)
    visible = _visible(subject, values)
    if blocks is None:
        varying = (batch if axes.batch in axes_in(visible) else 1), (heads if axes.head in axes_in(visible) else 1)
        # Windowed vision models have thousands of small masks, and sorting each on its own would take minutes.
        together = math.prod(varying) > _MANY_SLICES and queries * keys <= _SMALL_SLICE
        size, strips = (TILE, TILE), (_built if together else _evaluated)(subject, visible, values, *varying)
    else:
        varying = min(blocks.lists[0].size(0), batch), min(blocks.lists[0].size(1), heads)
        size, strips = blocks.size, _listed(blocks, *varying, queries, keys)
    # Batch entries first: they differ by their padding, which is what people look for.
    shown = itertools.islice(itertools.product(range(varying[1]), range(varying[0])), _MOST_PICTURES * draws)
    canvases = {(b, h): Canvas((queries, keys), size) for h, b in shown}
    counts, skips, exact = torch.zeros(len(State), dtype=torch.int64), 0, True
    for strip in strips:
        left_out = skipped(subject.skipping, strip.states, strip.reopened)
        counts += strip.states.flatten().bincount(minlength=len(State))
        skips, exact = skips + int(left_out.sum()), exact and strip.exact
        for (b, h), canvas in canvases.items():
            if b == strip.batch:
                canvas.draw(strip.first_row, _INKS[strip.states[h].long()].masked_fill(left_out[h], Ink.SKIPPED))
    copies = batch * heads // math.prod(varying)
    hidden, partial, full = (counts * copies).tolist()
    known = None if subject.skipping is Skipping.UNKNOWN else skips * copies
    tiles = Tiles(size, hidden, partial, full, known, subject.skipping is Skipping.SOME, estimated=not exact)

    def picture(b: int, h: int) -> Picture:
        def detail(rows: Tensor, columns: Tensor) -> Tensor:
            return _in_head(values, axes, b, h).at({axes.query: rows, axes.key: columns}).of(visible)

        which = [f"{name} {n}" for name, n, count in zip(("batch", "head"), (b, h), varying, strict=True) if count > 1]
        return Picture(
            ", ".join([*which, f"{queries:,} x {keys:,}"]), canvases[b, h].png(detail if subject.has_terms else None)
        )

    added = (values.unexpanded(term) for term in facts.summands(subject.mask.bias) if leaves_in(term))
    warnings = [facts.ZEROS_AND_ONES] if any(_is_zeros_and_ones(term, axes, values) for term in added) else []
    return Measurement(tiles, [picture(b, h) for b, h in canvases], warnings)


def _in_head(values: Values, axes: Axes, batch: int, head: int) -> Values:
    return values.at({axes.batch: torch.tensor(batch), axes.head: torch.tensor(head)})


def _below(term: Term, limit: float) -> Boolean:
    dtype = torch.promote_types(float_dtype(term) or torch.float32, torch.float32)
    operands = [pointwise.as_float(term, dtype), Const(limit, None)]
    return pointwise.apply(torch.ops.aten.lt.Scalar, operands, [dtype, None], torch.bool)


def _visible(subject: Subject, values: Values) -> Boolean:
    """By the kernels' own rule: a fill or a bias hides a key only if it is far below zero."""
    mask, axes = subject.mask, subject.axes
    keep = values.unexpanded(mask.keep) if mask.hides else TRUE
    if mask.bias is None:
        return keep
    bias = values.unexpanded(mask.bias)
    # Most biases hide nothing, and then the heads need not be sorted one by one.
    is_cheap = not {axes.query, axes.key} <= axes_in(_reduced(bias, axes))
    if is_cheap and not any((chunk < FAINT).any() for chunk in _chunks(_reduced(bias, axes), values)):
        return keep
    return algebra.all_of([keep, algebra.negation(_below(bias, FAINT))])


def _evaluated(subject: Subject, visible: Boolean, values: Values, batch: int, heads: int) -> Iterator[_Strip]:
    axes = subject.axes
    rows, columns = (math.ceil(values.size(axis.size) / TILE) for axis in axes[2:])
    step = max(_AT_ONCE // (columns * heads * ROWS_PER_SLICE), 1) * ROWS_PER_SLICE
    sorter, counts = TileSorter(visible, axes.query, axes.key), _counts_in_empty_row(subject)
    every_key = {axes.key: torch.arange(values.size(axes.key.size))}
    for b, first in itertools.product(range(batch), range(0, rows, step)):
        strip = range(first, min(first + step, rows))
        work = WORK * len(strip) / (rows * batch * heads)
        slices = [_in_head(values, axes, b, h) for h in range(heads)]
        results = [sorter.sort(x, strip, work, finds_empty_rows=counts is not None) for x in slices]
        reopened = torch.stack([result.empty_rows.any(1) for result in results])
        for h in reopened.any(1).nonzero().flatten().tolist():
            # The empty rows of one mask are filled alike, so the first speaks for all.
            row = first * TILE + results[h].empty_rows.flatten().byte().argmax()
            reopened[h] &= slices[h].at({axes.query: row, **every_key}).of(counts).any()
        yield _Strip(b, first, torch.stack([x.states for x in results]), reopened, all(x.exact for x in results))


def _built(subject: Subject, visible: Boolean, values: Values, batch: int, heads: int) -> Iterator[_Strip]:
    """The same as `_evaluated`, from the whole masks of a few batch entries at a time."""
    axes, counts = subject.axes, _counts_in_empty_row(subject)
    queries, keys = (values.size(axis.size) for axis in axes[2:])
    rows, columns = (positions(range(math.ceil(length / TILE)), length) for length in (queries, keys))
    inner = {axes.head: torch.arange(heads).view(-1, 1, 1), axes.query: rows.view(-1, 1), axes.key: columns.flatten()}
    for entries in torch.arange(batch).split(max(_AT_ONCE // (heads * rows.numel() * columns.numel()), 1)):
        here = values.at({axes.batch: entries.view(-1, 1, 1, 1), **inner})
        shape = len(entries), heads, rows.numel(), columns.numel()
        tiled = here.of(visible).expand(shape).reshape(*shape[:2], *rows.shape, *columns.shape).view(torch.uint8)
        some = tiled.amax(5)
        states, empty = some.amax(3) + tiled.amin(5).amin(3), some.amax(4) == 0
        if counts is not None and empty.any():
            reopened = (empty & here.of(counts).expand(shape).any(3).view_as(empty)).any(3)
        else:
            reopened = torch.zeros(states.shape[:3], dtype=torch.bool)
        yield from (_Strip(b, 0, states[n], reopened[n], True) for n, b in enumerate(entries.tolist()))


def _counts_in_empty_row(subject: Subject) -> Boolean | None:
    """Whether a hidden key makes the kernel compute a row that has no visible one. None if no key can."""
    mask = subject.mask
    if subject.skipping is Skipping.SLICES:
        if subject.nan_rows:
            return TRUE
        floor = torch.finfo(torch.float32).min
    elif subject.skipping in (Skipping.TILES, Skipping.CELLS) and subject.has_sinks:
        return None  # the sink takes the row's weight
    elif subject.skipping is Skipping.CELLS:
        floor = torch.finfo(torch.float32).min
    elif subject.skipping in (Skipping.TILES, Skipping.SOME):
        floor = SWALLOWING  # below it the answer is the mean of V, which needs no scores
    else:
        return None
    if mask.bias is None:
        return TRUE if mask.keep is not TRUE and mask.fill >= floor else None
    return algebra.negation(_below(mask.as_bias(torch.float32), floor))


def _listed(blocks: BlockLists, batch: int, heads: int, queries: int, keys: int) -> Iterator[_Strip]:
    rows, columns = (math.ceil(length / size) for length, size in zip((queries, keys), blocks.size, strict=True))
    step = max(_AT_ONCE // (columns * heads), 1)
    for b, first in itertools.product(range(batch), range(0, rows, step)):
        lists = [x[b, :heads, first : min(first + step, rows)].cpu() for x in blocks.lists]
        states = listed_blocks(lists, columns + 1).byte()
        if lists[2:]:
            states += listed_blocks(lists[2:], columns + 1)  # from PARTIAL to FULL
        yield _Strip(b, first, states[..., :columns], torch.zeros(lists[0].shape, dtype=torch.bool), True)


def _reduced(term: Term, axes: Axes) -> Term:
    """The same values, over fewer elements if it depends only on the distance."""
    relative = by_distance(term, axes.query, axes.key)
    return term if relative is None else relative[0]


def _chunks(term: Term, values: Values) -> Iterator[Tensor]:
    """All of the term's values."""
    axes: list[Axis] = sorted(axes_in(term), key=lambda axis: values.size(axis.size))
    sizes = [values.size(axis.size) for axis in axes] or [1]
    step, lines = max(_AT_ONCE // sizes[-1], 1), math.prod(sizes[:-1])
    for first in range(0, lines, step):
        outer = torch.unravel_index(torch.arange(first, min(first + step, lines))[:, None], (*sizes[:-1], 1))[:-1]
        yield values.at(dict(zip(axes, [*outer, torch.arange(sizes[-1])], strict=False))).of(term)


def _is_zeros_and_ones(term: Term, axes: Axes, values: Values) -> bool:
    has_one = False
    for chunk in itertools.islice(_chunks(_reduced(term, axes), values), max(int(WORK) // (8 * _AT_ONCE), 1)):
        if ((chunk != 0) & (chunk != 1)).any():
            return False
        has_one = has_one or bool(chunk.any())
    return has_one
