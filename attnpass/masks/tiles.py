"""Sorts the tiles of a predicate into hidden, partial and full, in bounded memory and without building the mask.

The ranges of the compared values settle most tiles. Only the others are evaluated, a few at a time.
"""

import enum
import functools
import math
from dataclasses import dataclass

import sympy
import torch
from sympy import And, Not, Or
from sympy.logic.boolalg import Boolean
from torch import Tensor

from attnpass.masks.evaluate import Values
from attnpass.masks.program import by_distance, is_view
from attnpass.masks.terms import (
    Axis,
    Floor,
    Holds,
    IsZero,
    Load,
    Max,
    Min,
    Mod,
    NonNegative,
    Select,
    Term,
    Wrapped,
    axes_in,
)

TILE = 64
_TILES_AT_ONCE = 256
# Where a tile is sampled. The gaps are uneven, so that a periodic mask does not look constant.
_SAMPLED_ROWS, _SAMPLED_KEYS = (0, 13, 38, TILE - 1), (0, 22, 41, TILE - 1)
_EXACT_IN_FLOAT64 = 2.0**40  # with room for sums and small factors
Range = tuple[Tensor, Tensor]  # the least and the greatest value in each tile; a test counts as 0 or 1


class State(enum.IntEnum):
    HIDDEN = 0
    PARTIAL = 1
    FULL = 2


@dataclass(frozen=True)
class Sorted:
    states: Tensor  # [row of tiles, column of tiles]
    empty_rows: Tensor  # [row of tiles, query in it]: no key is visible. All false unless it was asked for.
    exact: bool  # false if some tiles were only sampled


class TileSorter:
    def __init__(self, visible: Boolean, query: Axis, key: Axis) -> None:
        self.visible, self.query, self.key = visible, query, key
        mixed = [part for part in sympy.preorder_traversal(visible) if {query, key} <= axes_in(part)]
        # A mask that exists as a tensor is no larger than memory, so it is always read in full.
        exists = any(isinstance(x, Load) and is_view(x, query, key) and not x.has(Floor, Mod) for x in mixed)
        self._work_per_tile = 0 if exists else len(mixed) * TILE * TILE

    def sort(self, values: Values, rows: range, work: float, finds_empty_rows: bool) -> Sorted:
        """`values` fixes the batch entry and the head. Past `work` operations, open tiles are only sampled."""
        queries = positions(rows, values.size(self.query.size))
        keys = positions(range(math.ceil(values.size(self.key.size) / TILE)), values.size(self.key.size))
        low, high = _Ranges(values, self.query, self.key, queries, keys).of(self.visible)
        states = (low + high).to(torch.uint8).expand(len(queries), len(keys)).clone()
        seen = (states == State.FULL).any(1, keepdim=True).repeat(1, TILE)
        pending = (states == State.PARTIAL).nonzero()
        exact = True
        if len(pending) * self._work_per_tile > work:
            self._evaluate(values, queries[:, _SAMPLED_ROWS], keys[:, _SAMPLED_KEYS], pending, states, None)
            seen |= (states == State.PARTIAL).any(1, keepdim=True)
            # Two samples that differ prove a tile partial.
            pending = pending[states[pending.unbind(1)] != State.PARTIAL]
            affordable = len(pending) * self._work_per_tile <= work
            pending, exact = pending if affordable else pending[:0], affordable and not finds_empty_rows
            seen |= (states == State.FULL).any(1, keepdim=True)
        self._evaluate(values, queries, keys, pending, states, seen)
        return Sorted(states, ~seen & finds_empty_rows, exact)

    def _evaluate(
        self, values: Values, queries: Tensor, keys: Tensor, tiles: Tensor, states: Tensor, seen: Tensor | None
    ) -> None:
        """Set the states of `tiles` from the given positions in them, and mark the queries that see a key."""
        for chunk in tiles.split(_TILES_AT_ONCE * TILE * TILE // (queries.size(1) * keys.size(1))):
            if not len(chunk):
                continue
            rows, columns = chunk.unbind(1)
            visible = values.at({self.query: queries[rows, :, None], self.key: keys[columns, None, :]}).of(self.visible)
            # As bytes, because their reductions vectorise and those of booleans do not.
            visible = visible.expand(len(chunk), queries.size(1), keys.size(1)).view(torch.uint8)
            some = visible.amax(2)
            states[rows, columns] = some.amax(1) + visible.amin((1, 2))
            if seen is not None:
                seen.index_put_((rows,), some.bool(), accumulate=True)


def positions(tiles: range, length: int) -> Tensor:
    """[tile, position in it]. The last tile is filled up with its last position, which changes no verdict."""
    return torch.arange(tiles.start * TILE, tiles.stop * TILE).clamp_max(length - 1).view(-1, TILE)


class _Ranges:
    """Interval arithmetic over a grid of tiles. A range may be loose, never wrong; NaN means that nothing is known."""

    def __init__(self, values: Values, query: Axis, key: Axis, queries: Tensor, keys: Tensor) -> None:
        self.query, self.key = query, key
        self.values = values.at({query: queries[:, None, :], key: keys[None, :, :]})

    def of(self, term: Term) -> Range:
        if not {self.query, self.key} <= axes_in(term):
            return self._exactly(term)
        if isinstance(term, Holds):
            return self._of_test(term)
        if isinstance(term, Wrapped):
            return self.of(term.args[0])  # a range that is known is far too small to overflow
        if isinstance(term, Load):
            return self._of_load(term, -math.inf, math.inf)
        if not isinstance(
            term, And | Or | Not | NonNegative | IsZero | Select | Floor | Mod | Max | Min | sympy.Add | sympy.Mul
        ):
            return _between(-math.inf, math.inf)
        parts = map(self.of, term.args)
        if isinstance(term, And | Or | Min | Max | sympy.Add):
            join = torch.add if term.is_Add else torch.minimum if isinstance(term, And | Min) else torch.maximum
            return functools.reduce(lambda a, b: (join(a[0], b[0]), join(a[1], b[1])), parts)
        if isinstance(term, sympy.Mul):
            return functools.reduce(_product, parts)
        (low, high), *others = parts
        if isinstance(term, Not):
            return 1 - high, 1 - low
        if isinstance(term, NonNegative):
            return (low >= 0).double(), 1 - (high < 0).double()
        if isinstance(term, IsZero):
            return ((low == 0) & (high == 0)).double(), 1 - ((low > 0) | (high < 0)).double()
        if isinstance(term, Select):
            a, b = others
            either = torch.minimum(a[0], b[0]), torch.maximum(a[1], b[1])
            least, greatest = (torch.where(low == 1, a[i], torch.where(high == 0, b[i], either[i])) for i in (0, 1))
            return least, greatest
        divisor = others[0][0]
        return (
            ((low / divisor).floor(), (high / divisor).floor())
            if isinstance(term, Floor)
            else (divisor * 0, divisor - 1)
        )

    def _exactly(self, term: Term) -> Range:
        """A term of the query alone, or of the key alone, is one vector."""
        low, high = torch.atleast_1d(self.values.of(term)).double().aminmax(dim=-1)
        return low.where(low.abs() < _EXACT_IN_FLOAT64, math.nan), high.where(high.abs() < _EXACT_IN_FLOAT64, math.nan)

    def _of_test(self, test: Holds) -> Range:
        if isinstance(test.subject, Load):
            return self._of_load(test.subject, 0, 1)
        if (relative := by_distance(test, self.query, self.key)) is None:
            return _between(0, 1)
        term, distance = relative
        count = self.values.size(distance.size)
        holds = self.values.at({distance: torch.arange(count)}).of(term).expand(count)
        before = torch.cat([torch.zeros(1, dtype=torch.int64), holds.cumsum(0)])
        first, last = (x.long() for x in self.of(self.query - self.key + self.key.size - 1))
        found = before[last + 1] - before[first]
        return (found == last + 1 - first).double(), (found > 0).double()

    def _of_load(self, load: Load, least: float, greatest: float) -> Range:
        """A table of blocks has one entry for the whole tile."""
        indices = list(map(self.of, load.indices))
        single = functools.reduce(torch.logical_and, (low == high for low, high in indices))
        entry = self.values.gather(load.leaf, [low.nan_to_num(0, 0, 0).long() for low, _ in indices]).double()
        single = single & (entry.abs() < _EXACT_IN_FLOAT64)
        return entry.where(single, least), entry.where(single, greatest)


def _between(low: float, high: float) -> Range:
    return torch.tensor(low, dtype=torch.float64), torch.tensor(high, dtype=torch.float64)


def _product(a: Range, b: Range) -> Range:
    corners = [x * y for x in a for y in b]
    low, high = functools.reduce(torch.minimum, corners), functools.reduce(torch.maximum, corners)
    return low.where(low.abs() < _EXACT_IN_FLOAT64, math.nan), high.where(high.abs() < _EXACT_IN_FLOAT64, math.nan)
