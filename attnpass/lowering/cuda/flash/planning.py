"""Makes gpu_flash's plan on the device. No size depends on a value, so nothing waits for the device.

A key is visible if it lies in the query's range, has the query's id, and has its bit set. Only a mask that is more than
ranges, ids and live keys has bits for each query. A list holds all cells: the visited, then the hidden.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnpass.lowering.cuda.flash import variant
from attnpass.lowering.cuda.flash.plan import Plan, empty_bits, empty_plan, used_bits
from attnpass.lowering.cuda.flash.replay import launch
from attnpass.lowering.cuda.flash.scores import BIAS, BITS, IDS, RANGES
from attnpass.lowering.cuda.flash.views import View, at, place, view
from attnpass.lowering.planned import fill_from
from attnpass.masks import thresholds
from attnpass.masks.program import Opcode
from attnpass.plans.inputs import planes

CELL, HEADER, WORD = map(tl.constexpr, (variant.CELL, variant.HEADER, variant.WORD))
FAINT, INFINITY = tl.constexpr(thresholds.FAINT), tl.constexpr(math.inf)
AT_LEAST, AT_MOST, TABLE = (tl.constexpr(int(x)) for x in (Opcode.ROW_AT_LEAST, Opcode.ROW_AT_MOST, Opcode.TABLE))
CHUNK = tl.constexpr(128)  # cells that a program looks at in a step
BLOCK = tl.constexpr(128)  # keys that a program packs into bits


def make_plan(
    code: Sequence[int],
    operands: Sequence[Tensor],
    bias: Tensor | None,
    by_distance: bool,
    queries: int,
    keys: int,
    outline: Sequence[Tensor],
    fill: float | None,
    adds_bias: bool,
    backward: bool,
) -> Plan:
    plan = empty_plan(operands, bias, queries, keys, outline, backward)
    if not (plan.lists.numel() and queries and keys):
        plan.lists.zero_()
        return plan
    (batches, heads), cells = plan.lists.shape[:2], _count(max(queries, keys))
    summaries = _outline(plan, outline, queries, keys)
    states = _bits(used_bits(plan.bits), code, operands, keys) if code else None
    extremes = None if bias is None else _bias_extremes(bias, by_distance)
    lists = view(plan.lists), view(plan.key_lists if backward else plan.lists)
    numbers = fill_from(fill), queries, keys, heads, int(adds_bias), int(extremes is not None and extremes.size(3) > 1)
    launch(_list, (batches * heads * cells, 1 + backward), *lists, *map(view, (summaries, states, extremes)), *numbers)
    return plan


def _count(tokens: int, each: int = variant.CELL) -> int:
    return -(-tokens // each)


def _outline(plan: Plan, outline: Sequence[Tensor], queries: int, keys: int) -> Tensor:
    (batches, heads), cells = plan.ranges.shape[:2], _count(max(queries, keys))
    summaries = plan.key_ids.new_empty(batches, heads, cells, 8)
    tensors = *outline[:3], outline[3].mT, plan.ranges, plan.query_ids, plan.key_ids, summaries
    launch(_mark, (batches * heads * cells,), *map(view, tensors), queries, keys, heads, cells)
    return summaries


@triton.jit
def _store_range(to: tl.tensor, values: tl.tensor) -> None:
    tl.store(to, tl.min(values))
    tl.store(to + 1, tl.max(values))


@triton.jit(do_not_specialize=["queries", "keys", "heads", "cells"])
def _mark(
    firsts: View,
    lasts: View,
    of_queries: View,
    of_keys: View,
    ranges: View,
    query_ids: View,
    key_ids: View,
    summaries: View,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    cells: tl.tensor,
) -> None:
    """Copies the outline, and notes for each cell the lowest and highest first key, last key, query id and key id."""
    b, h, cell = place(cells, heads)
    token, summary = cell * CELL + tl.arange(0, CELL), at(summaries, b, h, cell)
    row, key = tl.minimum(token, queries - 1), tl.minimum(token, keys - 1)
    first = tl.maximum(tl.load(at(firsts, b, h, row)).to(tl.int64), 0)
    last = tl.minimum(tl.load(at(lasts, b, h, row)).to(tl.int64), keys - 1)
    first, last = tl.where(first > last, keys, first), tl.where(first > last, -1, last)
    query_id, key_id = tl.load(at(of_queries, b, h, row)).to(tl.int64), tl.load(at(of_keys, b, h, key)).to(tl.int64)
    if cell * CELL < queries:
        tl.store(at(ranges, b, h, 0) + token, tl.where((token < queries) & (first <= last), first, -1))
        tl.store(at(ranges, b, h, 1) + token, tl.where((token < queries) & (first <= last), last - first, 0))
        tl.store(at(query_ids, b, h, 0) + token, query_id)
    if cell * CELL < keys:
        tl.store(at(key_ids, b, h, 0) + token, key_id)
    _store_range(summary, first)
    _store_range(summary + 2, last)
    _store_range(summary + 4, query_id)
    _store_range(summary + 6, key_id)


def _bits(bits: Tensor, code: Sequence[int], operands: Sequence[Tensor], keys: int) -> Tensor:
    """Fills `bits`, and returns for each cell whether some and whether all of them are set."""
    stack: list[Tensor] = []
    inputs = iter(operands)
    for opcode, keys_per_column in zip(code[::2], code[1::2], strict=True):
        if opcode == Opcode.NOT:
            stack[-1].bitwise_not_()
        elif opcode in (Opcode.AND, Opcode.OR):
            stack.append((torch.bitwise_and if opcode == Opcode.AND else torch.bitwise_or)(stack.pop(), stack.pop()))
        else:
            sides = [next(inputs) for _ in range(1 if opcode == Opcode.TABLE else 2)]
            words = bits if len(code) == 2 else used_bits(empty_bits(bits, sides, keys))
            _fill_words(words, opcode, sides[0], sides[-1], max(keys_per_column, 1), keys)
            stack.append(words)
    if stack[0] is not bits:
        bits.copy_(stack[0])
    batches, heads, rows = planes(operands, 3)
    states = bits.new_empty(batches, heads, _count(rows), _count(keys), 2)
    launch(_survey_bits, (states.numel() // 2,), view(bits), view(states), _count(rows), keys, heads)
    return states


def _fill_words(words: Tensor, opcode: int, left: Tensor, right: Tensor, keys_per_column: int, keys: int) -> None:
    batches, heads, rows = planes((left, right), 3)
    count = batches * heads * _count(rows) * _count(keys, BLOCK.value)
    column_stride = right.stride(3) if right.size(3) > 1 else 0
    launch(
        _pack, (count,), view(left), view(right), view(words), column_stride, keys_per_column, rows, keys, heads, opcode
    )


@triton.jit(do_not_specialize=["rows", "keys", "heads"])
def _pack(
    left: View,
    right: View,
    words: View,
    column_stride: tl.tensor,
    keys_per_column: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    opcode: tl.constexpr,
) -> None:
    blocks = tl.cdiv(keys, BLOCK)
    b, h, item = place(tl.cdiv(rows, CELL) * blocks, heads)
    cell, index = item // blocks, tl.arange(0, CELL)[:, None]
    row, key = tl.minimum(cell * CELL + index, rows - 1), (item % blocks * BLOCK + tl.arange(0, BLOCK))[None, :]
    column = (key // keys_per_column).to(tl.int64) * column_stride
    if opcode == TABLE:
        kept = tl.load(at(right, b, h, row) + column, key < keys, 0) != 0
    else:
        ours, theirs = tl.load(at(left, b, h, row)), tl.load(at(right, b, h, 0) + column, key < keys, 0)
        kept = ours >= theirs if opcode == AT_LEAST else ours <= theirs if opcode == AT_MOST else ours == theirs
    packed = tl.sum(tl.reshape(kept.to(tl.int32) << (key % WORD), (CELL, BLOCK // WORD, WORD)), 2)
    word = item % blocks * (BLOCK // WORD) + tl.arange(0, BLOCK // WORD)
    tl.store(at(words, b, h, cell) + word[None, :] * CELL + index, packed)


@triton.jit(do_not_specialize=["row_cells", "keys", "heads"])
def _survey_bits(bits: View, states: View, row_cells: tl.tensor, keys: tl.tensor, heads: tl.tensor) -> None:
    cells = tl.cdiv(keys, CELL)
    b, h, item = place(row_cells * cells, heads)
    word = (item % cells * (CELL // WORD) + tl.arange(0, CELL // WORD))[:, None]
    count = tl.minimum(tl.maximum(keys - word * WORD, 0), WORD).to(tl.int64)
    real = ((tl.full(count.shape, 1, tl.int64) << count) - 1).to(tl.int32)
    kept = tl.load(at(bits, b, h, item // cells) + word * CELL + tl.arange(0, CELL)[None, :]) & real
    state = at(states, b, h, item // cells) + item % cells * 2
    tl.store(state, tl.max((kept != 0).to(tl.int32)))
    tl.store(state + 1, tl.min((kept == real).to(tl.int32)))


def _bias_extremes(bias: Tensor, by_distance: bool) -> Tensor:
    """The lowest and the highest value in each cell. A bias by distance counts as one cell."""
    if by_distance:
        return torch.stack(bias.float().nan_to_num(math.inf, math.inf, -math.inf).aminmax(dim=3, keepdim=True), -1)
    batches, heads, rows, columns = bias.shape
    extremes = bias.new_empty(batches, heads, _count(rows), _count(columns), 2, dtype=torch.float32)
    launch(_survey_bias, (extremes.numel() // 2,), view(bias), view(extremes), bias.stride(3), rows, columns, heads)
    return extremes


@triton.jit(do_not_specialize=["rows", "columns", "heads"])
def _survey_bias(
    bias: View, extremes: View, column_stride: tl.tensor, rows: tl.tensor, columns: tl.tensor, heads: tl.tensor
) -> None:
    cells = tl.cdiv(columns, CELL)
    b, h, item = place(tl.cdiv(rows, CELL) * cells, heads)
    row, column = (
        (item // cells * CELL + tl.arange(0, CELL))[:, None],
        (item % cells * CELL + tl.arange(0, CELL))[None, :],
    )
    exists = (row < rows) & (column < columns)
    values = tl.load(at(bias, b, h, row) + column.to(tl.int64) * column_stride, exists, 0).to(tl.float32)
    values = tl.where(values == values, values, INFINITY)  # so that a cell with a NaN is visited
    pair = at(extremes, b, h, item // cells) + item % cells * 2
    tl.store(pair, tl.min(tl.where(exists, values, INFINITY)))
    tl.store(pair + 1, tl.max(tl.where(exists, values, -INFINITY)))


@triton.jit
def _judge(cells: tl.tuple, b: tl.tensor, h: tl.tensor, row: tl.tensor, column: tl.tensor) -> tuple[tl.tensor, ...]:
    """For each cell: whether a key may be visible, the work on its scores, and the most that is added to one."""
    summaries, states, extremes, fill, keys, adds_bias, bias_has_columns = cells
    start, end = column * CELL, tl.minimum(column * CELL + CELL, keys) - 1
    ours, theirs = at(summaries, b, h, row), at(summaries, b, h, column) + 6
    low_id, high_id = tl.load(ours + 4), tl.load(ours + 5)
    low_key_id, high_key_id = tl.load(theirs), tl.load(theirs + 1)
    some = (tl.load(ours) <= end) & (tl.load(ours + 3) >= start) & (low_id <= high_key_id) & (low_key_id <= high_id)
    work = tl.where((tl.load(ours + 1) <= start) & (tl.load(ours + 2) >= end), 0, RANGES)
    work |= tl.where((low_id == high_key_id) & (low_key_id == high_id), 0, IDS)
    if states is not None:
        state = at(states, b, h, row) + column * 2
        some, work = some & (tl.load(state) != 0), work | tl.where(tl.load(state + 1) != 0, 0, BITS)
    highest = tl.where(work == 0, -INFINITY, fill)
    if extremes is not None:
        pair = at(extremes, b, h, row) + column * 2 * bias_has_columns
        low, high = tl.load(pair), tl.load(pair + 1)
        highest = tl.where((highest > -INFINITY) & (adds_bias != 0), highest + high, highest)
        highest = tl.maximum(highest, tl.where(some, high, -INFINITY))
        some, work = some & (high >= FAINT), work | tl.where((low == 0) & (high == 0), 0, BIAS)
    return some, work, highest


@triton.jit(do_not_specialize=["queries", "keys", "heads", "adds_bias", "bias_has_columns"])
def _list(
    lists: View,
    key_lists: View,
    summaries: View,
    states: View,
    extremes: View,
    fill: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    adds_bias: tl.tensor,
    bias_has_columns: tl.tensor,
) -> None:
    """The header: how many cells are visited, the most that is added in a hidden one, and whether any needs work."""
    b, h, own = place(tl.cdiv(tl.maximum(queries, keys), CELL), heads)
    by_key = tl.program_id(1) == 1
    own_length, other_length = tl.where(by_key, keys, queries), tl.where(by_key, queries, keys)
    if own * CELL < own_length:
        header = tl.where(by_key, at(key_lists, b, h, own), at(lists, b, h, own))
        cells, count = (
            (summaries, states, extremes, fill, keys, adds_bias, bias_has_columns),
            tl.cdiv(other_length, CELL),
        )
        visited, any_work, top = count * 0, count * 0, tl.full((), -INFINITY, tl.float32)
        for first in range(0, count, CHUNK):
            index = first + tl.arange(0, CHUNK)
            other, exists = tl.minimum(index, count - 1), index < count
            some, work, highest = _judge(cells, b, h, tl.where(by_key, other, own), tl.where(by_key, own, other))
            entry = other * CELL | work | tl.where(other * CELL + CELL > other_length, RANGES, 0)
            so_far = visited + tl.cumsum((some & exists).to(tl.int32), 0)
            # The hidden cells fill the list from its end.
            tl.store(header + HEADER + tl.where(some, so_far - 1, count - 1 - index + so_far), entry, exists)
            visited, any_work = tl.max(so_far), tl.maximum(any_work, tl.max(work))
            top = tl.maximum(top, tl.max(tl.where(some, -INFINITY, highest)))
        tl.store(header, visited)
        tl.store(header + 1, top.to(tl.int32, bitcast=True))
        tl.store(header + 2, any_work)
