"""What gpu_flash's forward and backward kernels share: loading rows, and what happens to a score.

`row` and `key` are a column and a row of indices, or the other way round, so that a tile may lie either way.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnpass.lowering.cuda.flash import variant
from attnpass.lowering.cuda.flash.variant import Bias, Tiling, Variant, width
from attnpass.lowering.cuda.flash.views import View, at, offset
from attnpass.lowering.planned import Flag
from attnpass.masks import thresholds

BLOCK, CELL, HEADER = map(tl.constexpr, (variant.BLOCK, variant.CELL, variant.HEADER))
WORD, STEP = tl.constexpr(variant.WORD), tl.constexpr(variant.STEP)
FAINT, SWALLOWING, UNBEATABLE = map(tl.constexpr, (thresholds.FAINT, thresholds.SWALLOWING, thresholds.UNBEATABLE))
UNDERFLOW = tl.constexpr(thresholds.UNDERFLOW)
INFINITY, LOG2_E = tl.constexpr(math.inf), tl.constexpr(math.log2(math.e))
BY_KEY, BY_DISTANCE = tl.constexpr(int(Bias.BY_KEY)), tl.constexpr(int(Bias.BY_DISTANCE))


@dataclass(frozen=True)
class Code:
    """The constants of one compiled kernel."""

    own: int
    other: int
    steps: int  # in a cell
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

    @classmethod
    def of(cls, x: Variant, tiling: Tiling) -> "Code":
        sizes = x.key_size, width(x.key_size), x.value_size, width(x.value_size)
        precision = "tf32" if x.flags & Flag.TF32 else "ieee", x.dtype == torch.float32
        flags = (
            Flag.HIDDEN_ADDS_SCORE,
            Flag.HIDDEN_ADDS_BIAS,
            Flag.EMPTY_IS_NAN,
            Flag.BFLOAT16_SCORES,
            Flag.FLOAT16_SCORES,
        )
        rest: list[Any] = [*(bool(x.flags & flag) for flag in flags), x.caps, x.drops, x.fills or bool(x.bias)]
        fields = tiling.own, tiling.other, variant.CELL // tiling.other, *sizes, *precision, x.bias, x.fills, *rest
        return cls(*map(tl.constexpr, fields))  # Triton 3.6 takes no bare number in a shape


class Call(NamedTuple):
    query: View
    key: View
    value: View
    bias: View
    sinks: View
    seed: Any
    key_norms: View  # the largest in each head, if the kernel is to bound the scores by them
    marks: View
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
def features(of: View, b: tl.tensor, h: tl.tensor, token: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return of.data + (offset(of, b, h, token) * STEP)[:, None] + tl.arange(0, WIDTH)[None, :]


@triton.jit
def load_rows(
    of: View, b: tl.tensor, h: tl.tensor, token: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    if SIZE == WIDTH:
        rows = tl.load(features(of, b, h, token, WIDTH))
    else:
        rows = tl.load(features(of, b, h, token, WIDTH), (tl.arange(0, WIDTH) < SIZE)[None, :], 0.0)
    return rows


@triton.jit
def store_rows(
    of: View, b: tl.tensor, h: tl.tensor, token: tl.tensor, length: tl.tensor, rows: tl.tensor, SIZE: tl.constexpr
) -> None:
    exists = (token < length)[:, None] & (tl.arange(0, rows.shape[1]) < SIZE)[None, :]
    tl.store(features(of, b, h, token, rows.shape[1]), rows, exists)


@triton.jit
def read_list(lists: View, b: tl.tensor, h: tl.tensor, token: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The cells of a token's block, the steps that the full and the visited ones take, and the most added in others."""
    header = at(lists, b, h, token // BLOCK)
    full, visited = tl.load(header) * C.steps, tl.load(header + 1) * C.steps
    return header + HEADER, full, visited, tl.load(header + 2).to(tl.float32, bitcast=True)


@triton.jit
def all_steps(length: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.cdiv(length, CELL) * C.steps


@triton.jit
def start_of(cells: tl.tensor, step: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.load(cells + step // C.steps) * CELL + step % C.steps * C.other


@triton.jit
def query_marks(p: Call, n: Sizes, b: tl.tensor, h: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, ...]:
    """The first key, the last key and the id. A row past the end has no key."""
    marks, exists = at(p.marks, b, h, 0) + row * 3, row < n.queries
    return (
        tl.load(marks, exists, 1).to(tl.int32),
        tl.load(marks + 1, exists, 0).to(tl.int32),
        tl.load(marks + 2, exists, 0),
    )


@triton.jit
def key_marks(p: Call, n: Sizes, b: tl.tensor, h: tl.tensor, key: tl.tensor) -> tl.tensor:
    return tl.load(at(p.key_ids, b, h, 0) + key, key < n.keys, 0)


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
def bias_at(
    bias: View, n: Sizes, b: tl.tensor, h: tl.tensor, row: tl.tensor, key: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    if C.bias == BY_KEY:
        pointers = at(bias, b, h, 0) + key
    elif C.bias == BY_DISTANCE:
        pointers = at(bias, b, h, 0) + (row - key + n.keys - 1)
    else:
        pointers = at(bias, b, h, row) + key
    return pointers


@triton.jit
def visible(
    p: Call,
    n: Sizes,
    b: tl.tensor,
    h: tl.tensor,
    row: tl.tensor,
    marks: tl.tuple,
    start: tl.tensor,
    column: tl.tensor,
    key_ids: tl.tensor,
) -> tl.tensor:
    """Whether the mask keeps the keys `start + column`."""
    first, last, ids = marks
    words, exists = at(p.bits, b, h, row) + start // WORD, row < n.queries
    word = tl.load(words, exists, 0)
    for later in tl.static_range(1, column.numel // WORD):  # these fold away where a register's column is constant
        word = tl.where(column >= later * WORD, tl.load(words + later, exists, 0), word)
    has_bit = (word & (tl.full(column.shape, 1, tl.int32) << (column % WORD))) != 0
    return has_bit & (column >= first - start) & (column <= last - start) & (ids == key_ids)


@triton.jit
def as_written(
    p: Call,
    n: Sizes,
    b: tl.tensor,
    h: tl.tensor,
    row: tl.tensor,
    key: tl.tensor,
    scores: tl.tensor,
    shown: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """The scores that eager's softmax gets."""
    exists, biased, hidden = (row < n.queries) & (key < n.keys), scores, p.fill
    if C.bias:
        bias = tl.load(bias_at(p.bias, n, b, h, row, key, C), key < n.keys if C.bias == BY_KEY else exists, 0)
        bias = bias.to(tl.float32)
        biased = tl.where(bias == -INFINITY, bias, scores + bias)
        if C.fills and C.adds_bias:
            hidden = bias + p.fill
    if C.fills:
        if C.adds_score:
            hidden = tl.where(hidden == -INFINITY, hidden, scores + hidden)
        scores = tl.where(exists, tl.where(shown, biased, hidden), -INFINITY)
    else:
        scores = tl.where(shown, biased, -INFINITY)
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
