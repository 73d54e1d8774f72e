"""The tensors of gpu_flash's plan. planning.py fills them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnpass.lowering.cuda.flash.variant import CELL, HEADER, WORD
from attnpass.plans.inputs import planes


class Plan(NamedTuple):
    """Each starts with [batch or 1, head or 1]."""

    lists: Tensor  # for each cell of queries, the cells of keys
    key_lists: Tensor  # the other way round, for backward
    ranges: Tensor  # the first key of each query, or -1 for none, and how many more follow it
    query_ids: Tensor
    key_ids: Tensor
    bits: Tensor  # [cell of queries, word x query in the cell]


def with_room(tokens: int) -> int:
    """Whole cells, which a kernel loads without a bound. There are never fewer than two, as torch compiles 1 apart."""
    return (tokens // CELL + 2) * CELL


def empty_bits(like: Tensor, operands: Sequence[Tensor], keys: int) -> Tensor:
    """The words of neighbouring queries lie together, so that both backward kernels load them quickly."""
    batches, heads, rows = planes(operands, 3)
    return like.new_empty(batches, heads, with_room(rows) // CELL, with_room(keys) * (CELL // WORD), dtype=torch.int32)


def used_bits(bits: Tensor) -> Tensor:
    """Bits for one cell of queries or fewer, without the room behind them. One row thus broadcasts to all."""
    return bits[:, :, :1] if bits.size(2) == 2 else bits


def empty_plan(
    operands: Sequence[Tensor], bias: Tensor | None, queries: int, keys: int, outline: Sequence[Tensor], backward: bool
) -> Plan:
    def new(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return outline[0].new_empty(shape, dtype=dtype)

    outlined, listed = planes(outline), planes([*operands, *outline, *([] if bias is None else [bias])])
    rows, columns = with_room(queries), with_room(keys)
    return Plan(
        new(*listed, rows // CELL, HEADER + columns // CELL),
        new(*listed, columns // CELL, HEADER + rows // CELL) if backward else new(0, 0, 0, 0),
        new(*outlined, 2, rows),
        new(*outlined, 1, rows, dtype=torch.int64),
        new(*outlined, 1, columns, dtype=torch.int64),
        empty_bits(outline[0], operands, keys),
    )
