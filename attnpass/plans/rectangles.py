"""Evaluates a mask program and a bias on one rectangle of scores, with torch ops."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attnpass.masks.program import Opcode

_COMPARISONS = {Opcode.ROW_AT_LEAST: torch.ge, Opcode.ROW_AT_MOST: torch.le, Opcode.ROW_EQUALS: torch.eq}


@dataclass(frozen=True)
class Rectangle:
    batches: slice
    rows: slice
    keys: slice

    def of(self, tensor: Tensor) -> Tensor:
        """This part of a [batch, head, query, key] tensor, whose broadcast dimensions stay."""
        parts = (self.batches, slice(None), self.rows, self.keys)
        return tensor[tuple(part if size > 1 else slice(None) for part, size in zip(parts, tensor.shape, strict=True))]


def kept(code: Sequence[int], operands: Sequence[Tensor], where: Rectangle) -> Tensor | None:
    stack: list[Tensor] = []
    inputs = iter(operands)
    for opcode, argument in zip(code[::2], code[1::2], strict=True):
        if opcode == Opcode.NOT:
            stack.append(stack.pop().logical_not())
        elif opcode in (Opcode.AND, Opcode.OR):
            stack.append((torch.logical_and if opcode == Opcode.AND else torch.logical_or)(stack.pop(), stack.pop()))
        elif opcode == Opcode.TABLE:
            stack.append(_look_up(next(inputs), argument, where))
        else:
            stack.append(_COMPARISONS[Opcode(opcode)](where.of(next(inputs)), where.of(next(inputs))))
    return stack.pop() if stack else None


def _look_up(table: Tensor, keys_per_column: int, where: Rectangle) -> Tensor:
    if keys_per_column == 1 or table.size(3) == 1:
        return where.of(table)
    columns = torch.arange(where.keys.start, where.keys.stop, device=table.device) // keys_per_column
    return Rectangle(where.batches, where.rows, slice(None)).of(table)[..., columns]


def may_keep(code: Sequence[int], operands: Sequence[Tensor], where: Rectangle) -> Tensor | None:
    """Per key, whether some row may keep it, judged from the rows' range. None if that says nothing.

    It costs one row instead of all, which keeps planning a long window cheap.
    """
    stack: list[tuple[Tensor, Tensor]] = []  # (some row may keep the key, every row surely does)
    inputs = iter(operands)
    for opcode in code[::2]:
        if opcode == Opcode.NOT:
            maybe, surely = stack.pop()
            stack.append((~surely, ~maybe))
        elif opcode in (Opcode.AND, Opcode.OR):
            combine, (a, b), (c, d) = (
                torch.logical_and if opcode == Opcode.AND else torch.logical_or,
                stack.pop(),
                stack.pop(),
            )
            stack.append((combine(a, c), combine(b, d)))
        elif opcode == Opcode.TABLE:
            unknown = next(inputs).new_ones(1, 1, 1, 1)
            stack.append((unknown, ~unknown))
        else:
            (low, high), column = where.of(next(inputs)).aminmax(dim=2, keepdim=True), where.of(next(inputs))
            bounds = {
                Opcode.ROW_AT_LEAST: (high >= column, low >= column),
                Opcode.ROW_AT_MOST: (low <= column, high <= column),
            }
            (a, b), (c, d) = bounds.values()
            stack.append(bounds.get(Opcode(opcode), (a & c, b & d)))
    return stack[0][0] if stack else None


def bias_on(bias: Tensor, by_distance: bool, keys: int, where: Rectangle) -> Tensor:
    if not by_distance:
        return where.of(bias)
    rows, columns = (torch.arange(part.start, part.stop, device=bias.device) for part in (where.rows, where.keys))
    return Rectangle(where.batches, slice(None), slice(None)).of(bias)[:, :, 0, rows[:, None] - columns + keys - 1]
