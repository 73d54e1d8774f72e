"""The tensors of gpu_flash's plan. planning.py fills them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnpass.lowering.cuda.flash.variant import BLOCK, CELL, HEADER, WORD
from attnpass.plans.inputs import planes


class Plan(NamedTuple):
    """Each starts with [batch or 1, head or 1]."""

    lists: Tensor  # for each block of queries, its cells of keys
    key_lists: Tensor  # the other way round, for backward
    marks: Tensor  # each query's first key, last key and id
    key_ids: Tensor
    bits: Tensor  # [query or 1, word]


def empty_plan(
    operands: Sequence[Tensor], bias: Tensor | None, queries: int, keys: int, outline: Sequence[Tensor], backward: bool
) -> Plan:
    def new(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return outline[0].new_empty(shape, dtype=dtype)

    def lists(own: int, other: int) -> Tensor:
        # With spare blocks the count is never 1, which torch would compile apart.
        inputs = [*operands, *outline, *([] if bias is None else [bias])]
        return new(*planes(inputs), own // BLOCK + 2, HEADER + (other + CELL - 1) // CELL)

    return Plan(
        lists(queries, keys),
        lists(keys, queries) if backward else new(0, 0, 0, 0),
        new(*planes(outline), queries, 3, dtype=torch.int64),
        new(*planes(outline), keys, dtype=torch.int64),
        new(*planes(operands, 3), (keys // BLOCK + 1) * (BLOCK // WORD)),
    )
