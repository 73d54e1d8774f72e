"""Makes gpu_flash's plan on the device. No size depends on a value, so nothing waits for the device.

A key is visible if it lies in the query's range, has the query's id, and has its bit set. Only a mask that is more than
ranges, ids and live keys has bits for each query. A list holds all cells: the full, the partial, then the hidden.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnpass.lowering.cuda.flash import variant
from attnpass.lowering.cuda.flash.plan import Plan, empty_plan
from attnpass.lowering.cuda.flash.views import View, at, launch, place, view
from attnpass.lowering.planned import fill_from
from attnpass.masks import thresholds
from attnpass.masks.program import Opcode
from attnpass.plans.inputs import planes

BLOCK, CELL, HEADER, WORD = map(tl.constexpr, (variant.BLOCK, variant.CELL, variant.HEADER, variant.WORD))
FAINT, INFINITY = tl.constexpr(thresholds.FAINT), tl.constexpr(math.inf)
AT_LEAST, AT_MOST, TABLE = (tl.constexpr(int(x)) for x in (Opcode.ROW_AT_LEAST, Opcode.ROW_AT_MOST, Opcode.TABLE))
CHUNK = tl.constexpr(128)  # cells that a program looks at in a step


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
    if not plan.lists.numel() or not plan.marks.numel():
        return plan
    with torch.cuda.device_of(plan.lists):
        ranges = _outline(plan, outline, queries, keys)
        states = _bits(plan.bits, code, operands, keys)
        extremes = None if bias is None else _bias_extremes(bias, by_distance)
        cells = view(ranges), view(states), view(extremes), fill_from(fill), queries, keys, plan.lists.size(1)
        for lists, by_key in ((plan.lists, False), (plan.key_lists, True))[: 1 + backward]:
            blocks = triton.cdiv(keys if by_key else queries, variant.BLOCK)
            launch(
                _list,
                (lists.size(0) * lists.size(1) * blocks,),
                view(lists),
                *cells,
                int(adds_bias),
                int(extremes is not None and extremes.size(3) > 1),
                by_key,
            )
    return plan


def _outline(plan: Plan, outline: Sequence[Tensor], queries: int, keys: int) -> Tensor:
    (batches, heads), cells = plan.marks.shape[:2], variant.round_up(max(queries, keys), variant.BLOCK) // variant.CELL
    ranges = plan.marks.new_empty(batches, heads, cells, 8)
    sources = (*outline[:3], outline[3].mT)
    launch(
        _mark,
        (batches * heads * cells,),
        *map(view, (*sources, plan.marks, plan.key_ids, ranges)),
        queries,
        keys,
        heads,
        cells,
    )
    return ranges


@triton.jit
def _store_range(to: tl.tensor, values: tl.tensor) -> None:
    tl.store(to, tl.min(values))
    tl.store(to + 1, tl.max(values))


@triton.jit(do_not_specialize=["queries", "keys", "heads", "cells"])
def _mark(
    firsts: View,
    lasts: View,
    query_ids: View,
    ids: View,
    marks: View,
    key_ids: View,
    ranges: View,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    cells: tl.tensor,
) -> None:
    """Copies the outline, and notes for each cell the lowest and highest first key, last key, query id and key id."""
    b, h, cell = place(cells, heads)
    token, summary = cell * CELL + tl.arange(0, CELL), at(ranges, b, h, cell)
    row, key = tl.minimum(token, queries - 1), tl.minimum(token, keys - 1)
    first = tl.maximum(tl.load(at(firsts, b, h, row)).to(tl.int64), 0)
    last = tl.minimum(tl.load(at(lasts, b, h, row)).to(tl.int64), keys - 1)
    first, last = tl.where(first > last, keys, first), tl.where(first > last, -1, last)
    query_id, key_id = tl.load(at(query_ids, b, h, row)).to(tl.int64), tl.load(at(ids, b, h, key)).to(tl.int64)
    tl.store(at(marks, b, h, token), first, token < queries)
    tl.store(at(marks, b, h, token) + 1, last, token < queries)
    tl.store(at(marks, b, h, token) + 2, query_id, token < queries)
    tl.store(at(key_ids, b, h, token), key_id, token < keys)
    _store_range(summary, first)
    _store_range(summary + 2, last)
    _store_range(summary + 4, query_id)
    _store_range(summary + 6, key_id)


def _bits(bits: Tensor, code: Sequence[int], operands: Sequence[Tensor], keys: int) -> Tensor | None:
    """Fills `bits`, and returns for each cell whether some and whether all of them are set."""
    if not code:
        bits.fill_(-1)
        return None
    stack: list[Tensor] = []
    inputs = iter(operands)
    for opcode, keys_per_column in zip(code[::2], code[1::2], strict=True):
        if opcode == Opcode.NOT:
            stack[-1].bitwise_not_()
        elif opcode in (Opcode.AND, Opcode.OR):
            stack.append((torch.bitwise_and if opcode == Opcode.AND else torch.bitwise_or)(stack.pop(), stack.pop()))
        else:
            sides = [next(inputs) for _ in range(1 if opcode == Opcode.TABLE else 2)]
            words = bits if len(code) == 2 else bits.new_empty(*planes(sides, 3), bits.size(3))
            _fill_words(words, opcode, sides[0], sides[-1], max(keys_per_column, 1), keys)
            stack.append(words)
    if stack[0] is not bits:
        bits.copy_(stack[0])
    batches, heads, rows, _ = bits.shape
    states = bits.new_empty(batches, heads, triton.cdiv(rows, variant.CELL), triton.cdiv(keys, variant.CELL), 2)
    launch(_survey_bits, (states[..., 0].numel(),), view(bits), view(states), rows, keys, heads)
    return states


def _fill_words(words: Tensor, opcode: int, left: Tensor, right: Tensor, keys_per_column: int, keys: int) -> None:
    batches, heads, rows, _ = words.shape
    count = batches * heads * triton.cdiv(rows, variant.CELL) * triton.cdiv(keys, variant.BLOCK)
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
    row, key = (
        (item // blocks * CELL + tl.arange(0, CELL))[:, None],
        (item % blocks * BLOCK + tl.arange(0, BLOCK))[None, :],
    )
    column = (key // keys_per_column).to(tl.int64) * column_stride
    if opcode == TABLE:
        kept = tl.load(at(right, b, h, row) + column, (row < rows) & (key < keys), 0) != 0
    else:
        ours, theirs = tl.load(at(left, b, h, row), row < rows, 0), tl.load(at(right, b, h, 0) + column, key < keys, 0)
        kept = ours >= theirs if opcode == AT_LEAST else ours <= theirs if opcode == AT_MOST else ours == theirs
    packed = tl.sum(tl.reshape(kept.to(tl.int32) << (key % WORD), (CELL, BLOCK // WORD, WORD)), 2)
    word = item % blocks * (BLOCK // WORD) + tl.arange(0, BLOCK // WORD)
    tl.store(at(words, b, h, row) + word[None, :], packed, row < rows)


@triton.jit(do_not_specialize=["rows", "keys", "heads"])
def _survey_bits(bits: View, states: View, rows: tl.tensor, keys: tl.tensor, heads: tl.tensor) -> None:
    cells = tl.cdiv(keys, CELL)
    b, h, item = place(tl.cdiv(rows, CELL) * cells, heads)
    row = tl.minimum(item // cells * CELL + tl.arange(0, CELL), rows - 1)[:, None]
    word = (item % cells * (CELL // WORD) + tl.arange(0, CELL // WORD))[None, :]
    count = tl.minimum(tl.maximum(keys - word * WORD, 0), WORD).to(tl.int64)
    real = ((tl.full(count.shape, 1, tl.int64) << count) - 1).to(tl.int32)
    kept = tl.load(at(bits, b, h, row) + word) & real
    state = at(states, b, h, item // cells) + item % cells * 2
    tl.store(state, tl.max((kept != 0).to(tl.int32)))
    tl.store(state + 1, tl.min((kept == real).to(tl.int32)))


def _bias_extremes(bias: Tensor, by_distance: bool) -> Tensor:
    """The lowest and the highest value in each cell. A bias by distance counts as one cell."""
    if by_distance:
        return torch.stack(bias.float().nan_to_num(math.inf, math.inf, -math.inf).aminmax(dim=3, keepdim=True), -1)
    batches, heads, rows, columns = bias.shape
    cells = (triton.cdiv(size, variant.CELL) for size in (rows, columns))
    extremes = bias.new_empty(batches, heads, *cells, 2, dtype=torch.float32)
    launch(_survey_bias, (extremes[..., 0].numel(),), view(bias), view(extremes), bias.stride(3), rows, columns, heads)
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
def _judge(
    cells: tl.tuple,
    b: tl.tensor,
    h: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each cell: whether a key may be visible, whether no score is touched, and the most that is added to one."""
    ranges, states, extremes, fill, keys, adds_bias, bias_has_columns = cells
    start, end = column * CELL, tl.minimum(column * CELL + CELL, keys) - 1
    ours, theirs = at(ranges, b, h, row), at(ranges, b, h, column) + 6
    low_id, high_id, low_key_id, high_key_id = (
        tl.load(ours + 4),
        tl.load(ours + 5),
        tl.load(theirs),
        tl.load(theirs + 1),
    )
    some = (tl.load(ours) <= end) & (tl.load(ours + 3) >= start) & (low_id <= high_key_id) & (low_key_id <= high_id)
    every = (
        (tl.load(ours + 1) <= start) & (tl.load(ours + 2) >= end) & (low_id == high_key_id) & (low_key_id == high_id)
    )
    if states is not None:
        state = at(states, b, h, row) + column * 2
        some, every = some & (tl.load(state) != 0), every & (tl.load(state + 1) != 0)
    highest = tl.where(every, -INFINITY, fill)
    if extremes is not None:
        pair = at(extremes, b, h, row) + column * 2 * bias_has_columns
        low, high = tl.load(pair), tl.load(pair + 1)
        highest = tl.where((highest > -INFINITY) & (adds_bias != 0), highest + high, highest)
        highest = tl.maximum(highest, tl.where(some, high, -INFINITY))
        some, every = some & (high >= FAINT), every & (low == 0) & (high == 0)
    return some, every, highest


@triton.jit
def _judge_chunk(
    cells: tl.tuple,
    b: tl.tensor,
    h: tl.tensor,
    block: tl.tensor,
    other: tl.tensor,
    own_length: tl.tensor,
    other_length: tl.tensor,
    by_key: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Which of the `other` cells are full, partial, hidden and untouched for a block, and the most that is added."""
    own = tl.minimum(block * (BLOCK // CELL) + tl.arange(0, BLOCK // CELL), (own_length - 1) // CELL)[:, None]
    exists, there = other * CELL < other_length, tl.minimum(other, (other_length - 1) // CELL)[None, :]
    some, every, highest = _judge(cells, b, h, there if by_key else own, own if by_key else there)
    visited, untouched = exists & (tl.max(some.to(tl.int32), 0) != 0), exists & (tl.min(every.to(tl.int32), 0) != 0)
    full = untouched & (other * CELL + CELL <= other_length)
    return full, visited & ~full, exists & ~visited, untouched, tl.max(highest, 0)


@triton.jit(do_not_specialize=["queries", "keys", "heads", "adds_bias", "bias_has_columns"])
def _list(
    lists: View,
    ranges: View,
    states: View,
    extremes: View,
    fill: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    adds_bias: tl.tensor,
    bias_has_columns: tl.tensor,
    by_key: tl.constexpr,
) -> None:
    """The header: how many cells are full, and visited; the most added in a hidden one; how many are touched."""
    own_length, other_length = keys if by_key else queries, queries if by_key else keys
    b, h, block = place(tl.cdiv(own_length, BLOCK), heads)
    cells, count = (ranges, states, extremes, fill, keys, adds_bias, bias_has_columns), tl.cdiv(other_length, CELL)
    fulls, partials, touched, top = count * 0, count * 0, count, tl.full((), -INFINITY, tl.float32)
    for first in range(0, count, CHUNK):
        other = first + tl.arange(0, CHUNK)
        full, partial, hidden, untouched, highest = _judge_chunk(
            cells, b, h, block, other, own_length, other_length, by_key
        )
        fulls, partials = fulls + tl.sum(full.to(tl.int32)), partials + tl.sum(partial.to(tl.int32))
        touched, top = (
            touched - tl.sum(untouched.to(tl.int32)),
            tl.maximum(top, tl.max(tl.where(hidden, highest, -INFINITY))),
        )
    header = at(lists, b, h, block)
    tl.store(header, fulls)
    tl.store(header + 1, fulls + partials)
    tl.store(header + 2, top.to(tl.int32, bitcast=True))
    tl.store(header + 3, touched)
    next_full, next_partial, next_hidden = count * 0, fulls, fulls + partials
    for first in range(0, count, CHUNK):
        other = first + tl.arange(0, CHUNK)
        full, partial, hidden, untouched, highest = _judge_chunk(
            cells, b, h, block, other, own_length, other_length, by_key
        )
        next_full = _append(header + HEADER, next_full, other, full)
        next_partial = _append(header + HEADER, next_partial, other, partial)
        next_hidden = _append(header + HEADER, next_hidden, other, hidden)


@triton.jit
def _append(entries: tl.tensor, position: tl.tensor, cells: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    tl.store(entries + position + tl.cumsum(chosen.to(tl.int32), 0) - 1, cells, chosen)
    return position + tl.sum(chosen.to(tl.int32))
