"""What gpu_flash's forward and backward kernels share: loading rows, and what happens to a score.

A tile is (batch entry, head, first row, row, first key, key). `row` and `key` are a column and a row of indices, or the
other way round, so that a tile may lie either way.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnpass.lowering.cuda.flash import variant
from attnpass.lowering.cuda.flash.variant import Bias, Tiling, Variant
from attnpass.lowering.cuda.flash.views import View, at, offset, row_stride
from attnpass.lowering.planned import Flag
from attnpass.masks import thresholds

CELL, HEADER = tl.constexpr(variant.CELL), tl.constexpr(variant.HEADER)
CELL_BITS = tl.constexpr(variant.CELL.bit_length() - 1)  # a division would allow for a sign
WORD, STEP, MAX_SHARES = map(tl.constexpr, (variant.WORD, variant.STEP, variant.MAX_SHARES))
FAINT, SWALLOWING, UNBEATABLE = map(tl.constexpr, (thresholds.FAINT, thresholds.SWALLOWING, thresholds.UNBEATABLE))
UNDERFLOW = tl.constexpr(thresholds.UNDERFLOW)
INFINITY, LOG2_E = tl.constexpr(math.inf), tl.constexpr(math.log2(math.e))
_, BY_KEY, BY_DISTANCE, DENSE = (tl.constexpr(int(x)) for x in Bias)
RANGES, IDS, BITS, BIAS = (tl.constexpr(int(x)) for x in variant.Work)


@dataclass(frozen=True, eq=False)  # hashed at each launch, and made once
class Code:
    """The constants of one compiled kernel."""

    own: int
    other: int
    steps: int  # in a cell: one or two
    key_size: int
    key_width: int
    value_size: int
    value_width: int
    precision: str
    is_float32: bool
    bias: int
    fills: bool
    adds_score: bool
    adds_bias: bool
    empty_is_nan: bool
    rounds_to_bfloat16: bool
    rounds_to_float16: bool
    caps: bool
    drops: bool
    weighs: bool  # hidden cells may have weight
    merges: bool  # backward takes a row's maximum and sum as one number, as eager's fused kernels do

    @classmethod
    @functools.cache
    def of(cls, x: Variant, tiling: Tiling) -> "Code":
        # Triton 3.6 takes no bare number in a shape.
        own, key_width, value_width = map(tl.constexpr, (tiling.own, *x.widths))
        sizes = own, tiling.other, variant.CELL // tiling.other, x.key_size, key_width, x.value_size, value_width
        is_float32, weighs = x.dtype == torch.float32, x.fills or bool(x.bias)
        # Six products of bfloat16 parts have float32's digits, and run on the matrix units. Wider rows spill.
        is_split = is_float32 and x.row_bytes <= 512 and not triton.knobs.runtime.interpret
        precision = "tf32" if x.flags & Flag.TF32 else "bf16x6" if is_split else "ieee"
        flags = (
            Flag.HIDDEN_ADDS_SCORE,
            Flag.HIDDEN_ADDS_BIAS,
            Flag.EMPTY_IS_NAN,
            Flag.BFLOAT16_SCORES,
            Flag.FLOAT16_SCORES,
        )
        merges = not (is_float32 or weighs or x.flags & Flag.WIDE_OUTPUT)
        rest: list[Any] = [*(bool(x.flags & flag) for flag in flags), x.caps, x.drops, weighs, merges]
        return cls(*sizes, precision, is_float32, x.bias, x.fills, *rest)


class Call(NamedTuple):
    query: View
    key: View
    value: View
    bias: View
    sinks: View
    seed: Any
    key_norms: View | None  # the largest in each head, if the kernel is to bound the scores by them
    ranges: View
    query_ids: View
    key_ids: View
    bits: View
    scale: Any
    softcap: Any
    fill: Any
    dropout: Any
    gain: Any  # on the weights that dropout keeps


class Sizes(NamedTuple):
    queries: Any
    keys: Any
    heads: Any
    group: Any


@triton.jit
def aligned_at(of: View, b: tl.tensor, h: tl.tensor, row: tl.tensor) -> tl.tensor:
    """For a view whose strides are counted in STEPs."""
    return of.data + offset(of, b, h, row) * STEP


@triton.jit
def loaded(pointers: tl.tensor, exists: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    feature = tl.arange(0, WIDTH)[None, :]
    return tl.load(pointers[:, None] + feature, exists[:, None] & (feature < SIZE), 0.0)


@triton.jit
def load_rows(
    of: View, b: tl.tensor, h: tl.tensor, token: tl.tensor, length: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return loaded(aligned_at(of, b, h, token), token < length, SIZE, WIDTH)


@triton.jit
def load_step(
    of: View, b: tl.tensor, h: tl.tensor, start: tl.tensor, length: tl.tensor, C: tl.constexpr, OF_KEYS: tl.constexpr
) -> tl.tensor:
    """The rows that a step visits. Only their start changes from step to step, and only that needs 64 bits."""
    index = tl.arange(0, C.other)
    pointers = aligned_at(of, b, h, start) + index * (row_stride(of) * STEP)
    SIZE: tl.constexpr = C.key_size if OF_KEYS else C.value_size
    return loaded(pointers, index < length - start, SIZE, C.key_width if OF_KEYS else C.value_width)


@triton.jit
def store_rows(
    of: View, b: tl.tensor, h: tl.tensor, token: tl.tensor, length: tl.tensor, rows: tl.tensor, SIZE: tl.constexpr
) -> None:
    feature = tl.arange(0, rows.shape[1])[None, :]
    tl.store(aligned_at(of, b, h, token)[:, None] + feature, rows, (token < length)[:, None] & (feature < SIZE))


@triton.jit
def read_list(lists: View, b: tl.tensor, h: tl.tensor, token: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The cells that face a token's own, the steps that the visited ones take, and the most that is added in others."""
    header = at(lists, b, h, token // CELL)
    return header + HEADER, tl.load(header) * C.steps, tl.load(header + 1).to(tl.float32, bitcast=True)


@triton.jit
def all_steps(length: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.cdiv(length, CELL) * C.steps


@triton.jit
def entry_of(cells: tl.tensor, step: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A loop loads this a step ahead, which lets Triton fetch the rows earlier. The one past the end is not used."""
    return tl.load(cells + (step >> (C.steps - 1)))


@triton.jit
def start_and_work(entry: tl.tensor, step: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return ((entry >> CELL_BITS) * C.steps + (step & (C.steps - 1))) * C.other, entry & (CELL - 1)


@triton.jit
def range_of(p: Call, b: tl.tensor, h: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(aligned_at(p.ranges, b, h, 0) + row), tl.load(aligned_at(p.ranges, b, h, 1) + row)


@triton.jit
def capped(p: Call, products: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Scores, but for the positive factor `unit`."""
    if C.caps:
        x = products * (p.scale / p.softcap)
        products = 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1)
        if C.is_float32:  # near zero that form of tanh loses digits
            y = x * x
            series = x * (1 + y * (-1 / 3 + y * (2 / 15 + y * (-17 / 315 + y * (62 / 2835)))))
            products = tl.where(y < 0.09, series, products)
    return products


@triton.jit
def unit(p: Call, C: tl.constexpr) -> tl.tensor:
    return p.softcap if C.caps else p.scale


@triton.jit
def bias_at(bias: View, n: Sizes, tile: tl.tuple, C: tl.constexpr) -> tl.tensor:
    b, h, _, row, _, key = tile
    if C.bias == BY_KEY:
        pointers = aligned_at(bias, b, h, 0) + key
    elif C.bias == BY_DISTANCE:
        pointers = at(bias, b, h, 0) + (row - key + n.keys - 1)
    else:
        pointers = aligned_at(bias, b, h, row) + key
    return pointers


@triton.jit
def hide(
    p: Call, n: Sizes, tile: tl.tuple, limits: tl.tuple, work: tl.tensor, values: tl.tensor, hidden: tl.tensor
) -> tl.tensor:
    """`hidden` in the place of the values that the mask does not keep. A cell pays only for the tests that it needs."""
    b, h, first_row, row, start, key = tile
    # This runs once at most. Triton would copy an `if`, with its loads, for each layout that later steps use.
    while (work & (RANGES | IDS | BITS)) != 0:
        if (work & RANGES) != 0:
            if limits is None:
                first, span = range_of(p, b, h, row)
            else:
                first, span = limits
            values = tl.where((key - first).to(tl.uint32) <= span.to(tl.uint32), values, hidden)
        if (work & IDS) != 0:
            query_ids, key_ids = aligned_at(p.query_ids, b, h, 0), aligned_at(p.key_ids, b, h, 0)
            values = tl.where(tl.load(query_ids + row) == tl.load(key_ids + key), values, hidden)
        if (work & BITS) != 0:
            words = aligned_at(p.bits, b, h, first_row >> CELL_BITS) + start * (CELL // WORD) + row % CELL
            word, column = tl.load(words), tl.reshape(tl.arange(0, key.numel), key.shape)
            for later in tl.static_range(1, key.numel // WORD):  # this folds away where a register's column is constant
                word = tl.where(column >= later * WORD, tl.load(words + later * CELL), word)
            values = tl.where((word & (tl.full(key.shape, 1, tl.int32) << (column % WORD))) != 0, values, hidden)
        work = work * 0
    return values


@triton.jit
def _bias(p: Call, n: Sizes, tile: tl.tuple, work: tl.tensor, C: tl.constexpr) -> tl.tensor:
    row, key = tile[3], tile[5]
    # A bias's rows are padded, so that loads are wide.
    keys = tl.where((work & BIAS) != 0, n.keys, 0)
    exists = key < (keys if C.bias == BY_DISTANCE else tl.cdiv(keys, STEP) * STEP)
    if C.bias != BY_KEY:
        exists = exists & (row < n.queries)
    return tl.load(bias_at(p.bias, n, tile, C), exists, 0)


@triton.jit
def as_written(
    p: Call, n: Sizes, tile: tl.tuple, limits: tl.tuple, work: tl.tensor, scores: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The scores that eager's softmax gets. Unless the variant `weighs`, they may lack a positive factor."""
    row, key = tile[3], tile[5]
    if C.bias == DENSE or C.bias == BY_KEY:  # outside the branch, Triton loads it ahead
        stored = _bias(p, n, tile, work, C)
    if work != 0:
        biased, hidden = scores, p.fill if C.fills else -INFINITY
        if C.bias:
            bias = (_bias(p, n, tile, work, C) if C.bias == BY_DISTANCE else stored).to(tl.float32)
            biased = tl.where(bias == -INFINITY, bias, scores + bias)
            if C.fills and C.adds_bias:
                hidden = bias + p.fill
        if C.fills and C.adds_score:
            hidden = tl.where(hidden == -INFINITY, hidden, scores + hidden)
        scores = hide(p, n, tile, limits, work, biased, hidden)
        if C.fills:
            scores = tl.where((row < n.queries) & (key < n.keys), scores, -INFINITY)
        # In 16 bits a large fill swallows the score, or overflows, and that decides what an empty row gives.
        if C.weighs and C.rounds_to_bfloat16:
            scores = tl.where(scores < FAINT, scores.to(tl.bfloat16).to(tl.float32), scores)
        if C.weighs and C.rounds_to_float16:
            scores = tl.where(scores < FAINT, scores.to(tl.float16).to(tl.float32), scores)
    return scores


@triton.jit
def reach(p: Call, n: Sizes, b: tl.tensor, h: tl.tensor, query: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """For each row, a bound on what a score adds to a hidden key."""
    bound = tl.zeros((C.own,), tl.float32)
    if C.bias != 0 or (C.fills and C.adds_score):
        if C.caps:
            bound += p.softcap
        elif p.key_norms is None:
            bound += INFINITY
        else:
            wide = query.to(tl.float32)
            bound += tl.sqrt(tl.sum(wide * wide, 1)) * (1.01 * p.scale) * tl.load(at(p.key_norms, b, h // n.group, 0))
    return bound


@triton.jit
def hidden_cells_count(highest: tl.tensor, bound: tl.tensor, row_max: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Whether a key in a hidden cell may have weight in some row."""
    highest += tl.zeros_like(row_max)
    unbeatable = (highest == -INFINITY) | ((highest < UNBEATABLE) & (row_max > SWALLOWING))
    # Rounding to 16 bits may lift a score by a hundredth.
    weightless = unbeatable | (highest + 0.01 * tl.abs(highest) + bound < row_max - UNDERFLOW)
    return tl.max((exists & ~weightless).to(tl.int32)) != 0


@triton.jit
def _mixed(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x31848BAB
    return x ^ (x >> 16)


@triton.jit
def survives(p: Call, n: Sizes, b: tl.tensor, h: tl.tensor, row: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Dropout is a hash of the position, so that backward sees the same choice without storing it."""
    seed = tl.load(p.seed)
    stream = _mixed(seed.to(tl.uint32) + (b * n.heads + h).to(tl.uint32))
    by_row = _mixed(stream + row.to(tl.uint32) * 0x61C88647)
    by_key = _mixed((seed >> 32).to(tl.uint32) + key.to(tl.uint32))
    return (_mixed(by_row ^ by_key) >> 8).to(tl.int32) >= tl.cast(p.dropout * 16777216.0, tl.int32)
