"""The portable plan: for each batch entry and block of queries, the range of keys to visit. It lives on the host."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnpass import compat
from attnpass.graph import operators
from attnpass.masks.thresholds import FAINT
from attnpass.plans.inputs import SCHEMA
from attnpass.plans.rectangles import Rectangle, bias_on, kept, may_keep
from attnpass.plans.reuse import reusable

BLOCK = 128
_FIELDS = 7


@dataclass(frozen=True)
class Span:
    first: float
    last: float
    plain: float  # inside the range nothing is hidden or biased
    has_empty_row: float
    lowest_bias: float  # among the visible keys
    highest_bias: float  # among all keys
    highest_faint: float


def batches_of(operands: Sequence[Tensor], bias: Tensor | None) -> int:
    inputs = [*operands] if bias is None else [*operands, bias]
    return next((x.size(0) for x in inputs if compat.size_expr(x.size(0)) != 1), 1)


def plan_size(operands: Sequence[Tensor], bias: Tensor | None, queries: int) -> int:
    return _FIELDS * batches_of(operands, bias) * ((queries + BLOCK - 1) // BLOCK)


def make_plan(
    code: Sequence[int], operands: Sequence[Tensor], bias: Tensor | None, by_distance: bool, queries: int, keys: int
) -> Tensor:
    batches = batches_of(operands, bias)
    blocks = [slice(first, min(first + BLOCK, queries)) for first in range(0, queries, BLOCK)]
    rows_alike = not by_distance and all(x.size(2) == 1 for x in [*operands, *([] if bias is None else [bias])])
    spans = [
        _measure(code, operands, bias, by_distance, keys, Rectangle(slice(None), rows, slice(0, keys))).expand(
            batches, -1
        )
        for rows in (blocks[:1] if rows_alike else blocks)
    ]
    # One transfer for the whole plan: on an accelerator this is the only sync.
    return torch.stack(spans, dim=1).cpu().double().expand(batches, len(blocks), _FIELDS).flatten().clone()


def _measure(
    code: Sequence[int], operands: Sequence[Tensor], bias: Tensor | None, by_distance: bool, keys: int, where: Rectangle
) -> Tensor:
    """The fields of Span for one block, as [batch, field]."""
    device = next((x.device for x in [*operands, bias] if x is not None), torch.device("cpu"))
    values = torch.zeros(1, 1, 1, 1, device=device) if bias is None else bias_on(bias, by_distance, keys, where)
    extremes = [values.flatten(1).amax(1), values.where(values < FAINT, -math.inf).flatten(1).amax(1)]
    if device.type == "cpu" and (candidates := may_keep(code, operands, where)) is not None:
        found = candidates.expand(-1, -1, -1, keys).flatten(0, 2).any(0).nonzero()
        where = Rectangle(
            where.batches, where.rows, slice(int(found[0]), int(found[-1]) + 1) if len(found) else slice(0, 1)
        )
        values = Rectangle(slice(None), slice(None), where.keys).of(values)
    visible = ~(values < FAINT)
    if (keep := kept(code, operands, where)) is not None:
        visible = visible & keep
    positions = torch.arange(where.keys.start, where.keys.stop, device=device)
    seen = visible.flatten(1, 2).any(1).expand(-1, len(positions))
    first, last = positions.where(seen, keys).amin(1), (positions + 1).where(seen, 0).amax(1)
    plain = (visible & (values == 0)).flatten(1, 2).all(1).expand(-1, len(positions)).sum(1) == last - first
    has_empty_row = ~visible.any(3).flatten(1).all(1)
    lowest = values.flatten(1).amin(1).clamp_min(FAINT)
    dtype = torch.promote_types(values.dtype, torch.float32)
    fields = [x.to(dtype) for x in (first, last, plain, has_empty_row, lowest, *extremes)]
    return torch.stack(torch.broadcast_tensors(*fields), dim=1)


def spans(plan: Tensor, queries: int) -> Iterator[tuple[slice, slice, Span]]:
    """(batch entries, rows, their span). Neighbours with equal spans are joined, to make fewer and larger calls."""
    table = plan.view(-1, math.ceil(queries / BLOCK), _FIELDS).tolist()
    for batches, blocks in _runs(table):
        for run, fields in _runs(blocks):
            rows = slice(run.start * BLOCK, min(run.stop * BLOCK, queries))
            yield slice(None) if len(table) == 1 else batches, rows, Span(*fields)


def _runs(items: list[Any]) -> Iterator[tuple[slice, Any]]:
    start = 0
    for end in range(1, len(items) + 1):
        if end == len(items) or items[end] != items[start]:
            yield slice(start, end), items[start]
            start = end


def _fake_plan(
    code: list[int], operands: list[Tensor], bias: Tensor | None, _: bool, queries: int, keys: int
) -> Tensor:
    return torch.empty(plan_size(operands, bias, queries), dtype=torch.float64, device="cpu")


PLAN = operators.opaque(f"slice_plan{SCHEMA} -> Tensor", make_plan, _fake_plan, reads_on_host=True)
REUSABLE_PLAN = reusable(PLAN)
