"""Sorts the blocks of a mask into empty, partial and full, on the device and with no host sync."""

import operator
from typing import NamedTuple

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch import Tensor
from torch.fx import Node

from attnpass.graph import operators
from attnpass.graph.nodes import example, shape_of
from attnpass.masks import algebra
from attnpass.masks.emit import Emitter
from attnpass.masks.program import Opcode, Program
from attnpass.masks.terms import TRUE, Axes, Axis, Term

BLOCK = 128  # FlexAttention's default, which every tile size of its kernels divides
_WITHIN_BLOCK = (3, 5)


def _block_lists(grids: list[Tensor]) -> list[Tensor]:
    """For each boolean grid, how many columns each row has, and those columns in rising order before the others.

    It is an operator because the kernels take the strides of these lists for granted.
    """
    lists = []
    for grid in grids:
        columns = grid.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
        for part in (grid.sum(-1), columns):
            lists.append(part.new_empty(part.shape, dtype=torch.int32).copy_(part))
    return lists


def _fake_block_lists(grids: list[Tensor]) -> list[Tensor]:
    return [grid.new_empty(shape, dtype=torch.int32) for grid in grids for shape in (grid.shape[:-1], grid.shape)]


block_lists = operators.opaque("block_lists(Tensor[] grids) -> Tensor[]", _block_lists, _fake_block_lists)


class Side(NamedTuple):
    """The queries or the keys, cut into blocks."""

    token: Axis
    block: Axis
    offset: Axis

    @classmethod
    def of(cls, token: Axis) -> "Side":
        if token.size.is_Integer:
            count, width = -(-int(token.size) // BLOCK), min(BLOCK, int(token.size))
        else:
            # With a spare block the count is never 1, which torch would compile apart.
            count, width = algebra.floor_div(token.size, sympy.Integer(BLOCK)) + 2, BLOCK
        return cls(token, Axis(f"{token.name}_block", count), Axis(f"{token.name}_offset", width))

    @property
    def position(self) -> sympy.Expr:
        """Past the end the last token repeats, which changes no minimum or maximum."""
        return algebra.minimum(self.block.value * BLOCK + self.offset.value, self.token.size - 1)

    def holds(self, tokens: int) -> Boolean:
        """Whether a block has at least so many tokens."""
        return algebra.at_least(self.token.size, self.block.value * BLOCK + tokens)


class Bounds(NamedTuple):
    """For each block, whether a test may hold somewhere in it, and whether it must hold everywhere."""

    somewhere: Node
    everywhere: Node


class Grid:
    """Nodes over [batch, head, block of queries, block of keys]."""

    def __init__(self, axes: Axes, emitter: Emitter) -> None:
        self._axes, self._emitter, self._call = axes, emitter, emitter.call
        self.rows, self.columns = Side.of(axes.query), Side.of(axes.key)

    def tiled(self, term: Term) -> Node:
        """The term over [batch, head, row, query in the row, column, key in the column]."""
        sides = self.rows, self.columns
        moved = algebra.substitute(term, {side.token: side.position for side in sides})
        return self._emitter.tensor(moved, (*self._axes[:2], *self.rows[1:], *self.columns[1:]))

    def by_row(self, per_query: Node) -> Node:
        """A [batch, head, query, 1] tensor in the shape that `tiled` gives."""
        if shape_of(example(per_query))[2] == 1:
            return self._call(operator.getitem, per_query, (..., None, None))
        positions = self._emitter.tensor(self.rows.position, self.rows[1:])
        gathered = self._call(torch.ops.aten.index.Tensor, per_query, [None, None, positions])
        return self._call("unsqueeze", gathered, -1)

    def highest(self, tiled: Node) -> Node:
        return self._call(torch.amax, tiled, _WITHIN_BLOCK)

    def lowest(self, tiled: Node) -> Node:
        return self._call(torch.amin, tiled, _WITHIN_BLOCK)

    def holding(self, tokens: int, grid: Node) -> Node:
        """The grid in its full size, less the blocks that have fewer queries or keys than `tokens`."""
        axes = (*self._axes[:2], self.rows.block, self.columns.block)
        if (test := algebra.all_of([self.rows.holds(tokens), self.columns.holds(tokens)])) is not TRUE:
            grid = self._call(torch.logical_and, grid, self._emitter.tensor(test, axes))
        return self._emitter.builder.expand(grid, (*shape_of(example(grid))[:2], axes[2].size, axes[3].size))

    def lists(self, grids: list[Node], backward: bool) -> list[Node]:
        """Counts and indices for each grid and then, for backward, for each grid transposed."""
        grids = grids + [self._call("transpose", grid, 2, 3) for grid in grids if backward]
        lists = self._call(block_lists, grids)
        return [self._call(operator.getitem, lists, position) for position in range(2 * len(grids))]

    def partial_and_full(self, keep: Boolean) -> list[Node]:
        """A block that is cut off by the end counts as partial, as it does in `create_block_mask`."""
        bounds = self._bounds(keep)
        full = self.holding(BLOCK, bounds.everywhere)
        partial = self._call(torch.logical_and, self.holding(1, bounds.somewhere), self._call(torch.logical_not, full))
        return [partial, self._emitter.builder.expand(full, shape_of(example(partial)))]

    def _bounds(self, keep: Boolean) -> Bounds:
        """Comparisons are decided from the range of each side in a block, so they cost no work per element."""
        if keep is TRUE:
            return self._table(keep)
        program, call = Program.of(keep, self._axes.query, self._axes.key), self._call
        operands, stack = iter(program.operands), list[Bounds]()
        for opcode, keys_per_column in zip(program.code[::2], program.code[1::2], strict=True):
            if opcode == Opcode.NOT:
                stack.append(Bounds(*(call(torch.logical_not, grid) for grid in reversed(stack.pop()))))
            elif opcode in (Opcode.AND, Opcode.OR):
                combine = torch.logical_and if opcode == Opcode.AND else torch.logical_or
                stack.append(Bounds(*(call(combine, *pair) for pair in zip(stack.pop(), stack.pop(), strict=True))))
            elif opcode == Opcode.TABLE:
                test, column = next(operands)
                position = algebra.floor_div(self._axes.key.value, sympy.Integer(keys_per_column))
                stack.append(self._table(algebra.substitute(test, {column: position})))
            else:
                stack.append(self._comparison(opcode, next(operands)[0], next(operands)[0]))
        (result,) = stack
        return result

    def _table(self, test: Boolean) -> Bounds:
        tiled = self.tiled(test)
        return Bounds(self._call(torch.any, tiled, _WITHIN_BLOCK), self._call(torch.all, tiled, _WITHIN_BLOCK))

    def _comparison(self, opcode: int, row: Term, column: Term) -> Bounds:
        call = self._call
        ranges = [(self.lowest(tiled), self.highest(tiled)) for tiled in map(self.tiled, (row, column))]

        def at_least(larger: tuple[Node, Node], smaller: tuple[Node, Node]) -> Bounds:
            return Bounds(call(torch.ge, larger[1], smaller[0]), call(torch.ge, larger[0], smaller[1]))

        if opcode != Opcode.ROW_EQUALS:
            return at_least(*(ranges if opcode == Opcode.ROW_AT_LEAST else ranges[::-1]))
        pairs = zip(at_least(*ranges), at_least(*ranges[::-1]), strict=True)
        return Bounds(*(call(torch.logical_and, *pair) for pair in pairs))
