"""gpu_flash's backward kernels. Each gradient of Q, K and V has one writer, so they are deterministic."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnpass.lowering.cuda.flash import scores as s
from attnpass.lowering.cuda.flash.scores import BY_KEY, INFINITY, LOG2_E, Call, Sizes
from attnpass.lowering.cuda.flash.views import View, at, place


class Saved(NamedTuple):
    grad_out: View
    row_max: View
    row_log_sum: View
    row_dot: View  # grad_out . out - grad_lse, which the first kernel writes
    reopened: Any  # for each head of K, whether the first kernel found weight in a hidden cell


@triton.jit
def _of_rows(of: View, n: Sizes, b: tl.tensor, h: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.load(at(of, b, h, 0) + row, row < n.queries, 0)


@triton.jit
def _statistics(saved: Saved, n: Sizes, b: tl.tensor, h: tl.tensor, row: tl.tensor, C: tl.constexpr) -> tl.tuple:
    top = _of_rows(saved.row_max, n, b, h, row)
    top = tl.where(top == -INFINITY, float("nan") if C.empty_is_nan else 0.0, top)
    return top, _of_rows(saved.row_log_sum, n, b, h, row) * -LOG2_E


@triton.jit
def _through_softmax(
    p: Call,
    n: Sizes,
    where: tl.tuple,
    statistics: tl.tuple,
    products: tl.tensor,
    grad_weights: tl.tensor,
    shown: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The weights, and the gradients of the scaled products and of the bias. A full cell has no `shown`."""
    b, h, row, key = where
    top, log2_factor, row_dot = statistics
    squashed = s.capped(p, products, C)
    scores = squashed * s.unit(p, C)
    if shown is not None:
        scores = s.as_written(p, n, b, h, row, key, scores, shown, C)
    weights = tl.exp2(tl.fma(scores - top, tl.full((), LOG2_E, tl.float32), log2_factor))
    kept = weights
    if C.drops:
        survives = s.survives(p, n, b, h, row, key)
        kept, grad_weights = tl.where(survives, weights, 0.0), tl.where(survives, grad_weights * p.gain, 0.0)
    grad_bias = weights * (grad_weights - row_dot)
    grad = grad_bias * (1 - squashed * squashed) if C.caps else grad_bias
    if shown is not None:
        grad = grad if C.adds_score else tl.where(shown, grad, 0.0)
        grad_bias = grad_bias if C.adds_bias else tl.where(shown, grad_bias, 0.0)
    return kept, grad, grad_bias


@triton.jit
def _visit_keys(
    p: Call,
    n: Sizes,
    rows: tl.tuple,
    grad_bias: View,
    total: tl.tensor,
    cells: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
    FULL: tl.constexpr,
) -> tl.tensor:
    b, h, row, query, grad_out, statistics = rows
    column = tl.arange(0, C.other)
    if not FULL:
        marks = s.query_marks(p, n, b, h, row)
    for step in range(first, end):
        start = s.start_of(cells, step, C)
        token = start + column if FULL else tl.minimum(start + column, n.keys - 1)
        key = (start + column)[None, :]
        keys = s.load_rows(p.key, b, h // n.group, token, C.key_size, C.key_width)
        values = s.load_rows(p.value, b, h // n.group, token, C.value_size, C.value_width)
        products = tl.dot(query, tl.trans(keys), input_precision=C.precision)
        grad_weights = tl.dot(grad_out, tl.trans(values), input_precision=C.precision)
        shown = (
            None if FULL else s.visible(p, n, b, h, row, marks, start, column[None, :], s.key_marks(p, n, b, h, key))
        )
        _, grad, added = _through_softmax(p, n, (b, h, row, key), statistics, products, grad_weights, shown, C)
        if grad_bias is not None:
            pointers, exists = s.bias_at(grad_bias, n, b, h, row, key, C), (row < n.queries) & (key < n.keys)
            if C.bias == BY_KEY:
                tl.atomic_add(pointers, tl.sum(tl.where(exists, added, 0.0), 0)[None, :], key < n.keys, sem="relaxed")
            else:
                tl.atomic_add(pointers, added, exists, sem="relaxed")
        total = tl.dot(grad.to(keys.dtype), keys, total, input_precision=C.precision)
    return total


@triton.jit(do_not_specialize=["queries", "keys", "heads", "group"])
def query_gradient(
    p: Call,
    lists: View,
    saved: Saved,
    out: View,
    grad_lse: View,
    grad_query: View,
    grad_bias: View,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    C: tl.constexpr,
) -> None:
    n, tiles = Sizes(queries, keys, heads, group), tl.cdiv(queries, C.own)
    b, h, tile = place(tiles, heads)
    start = (tiles - 1 - tile) * C.own
    row = start + tl.arange(0, C.own)
    there = tl.minimum(row, queries - 1)
    query = s.load_rows(p.query, b, h, there, C.key_size, C.key_width)
    grad_out = s.load_rows(saved.grad_out, b, h, there, C.value_size, C.value_width)
    row_dot = tl.sum(
        s.load_rows(out, b, h, there, C.value_size, C.value_width).to(tl.float32) * grad_out.to(tl.float32), 1
    )
    row_dot -= tl.load(at(grad_lse, b, h, there))
    tl.store(at(saved.row_dot, b, h, row), row_dot, row < queries)
    cells, full, visited, highest = s.read_list(lists, b, h, start, C)
    if saved.reopened is not None:
        row_max = tl.load(at(saved.row_max, b, h, there))
        reopens = s.hidden_cells_count(highest, s.reach(p, n, b, h, query, C), row_max, row < queries)
        if C.empty_is_nan:  # which spreads to every key
            reopens |= tl.min(row_max) == -INFINITY
        if reopens:
            tl.store(saved.reopened + (b * heads + h) // group, 1)
            visited = s.all_steps(keys, C)
    top, log2_factor = _statistics(saved, n, b, h, row[:, None], C)
    rows = b, h, row[:, None], query, grad_out, (top, log2_factor, row_dot[:, None])
    total = _visit_keys(p, n, rows, grad_bias, tl.zeros((C.own, C.key_width), tl.float32), cells, 0, full, C, True)
    total = _visit_keys(p, n, rows, grad_bias, total, cells, full, visited, C, False)
    s.store_rows(grad_query, b, h, row, queries, total * p.scale, C.key_size)


@triton.jit
def _visit_queries(
    p: Call,
    n: Sizes,
    saved: Saved,
    held: tl.tuple,
    totals: tl.tuple,
    cells: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
    FULL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Scores lie transposed here, a row for each key."""
    b, first_head, packed, start, keys, values = held
    grad_keys, grad_values = totals
    column = tl.arange(0, C.own)[:, None]
    if not FULL:
        key_ids = s.key_marks(p, n, b, first_head, start + column)
    for step in range(first * packed, end * packed):  # one loop, as a second one for the heads spills registers
        h, index = first_head + step % packed, s.start_of(cells, step // packed, C) + tl.arange(0, C.other)
        token, row = index if FULL else tl.minimum(index, n.queries - 1), index[None, :]
        query = s.load_rows(p.query, b, h, token, C.key_size, C.key_width)
        grad_out = s.load_rows(saved.grad_out, b, h, token, C.value_size, C.value_width)
        top, log2_factor = _statistics(saved, n, b, h, row, C)
        statistics = top, log2_factor, _of_rows(saved.row_dot, n, b, h, row)
        products = tl.dot(keys, tl.trans(query), input_precision=C.precision)
        grad_weights = tl.dot(values, tl.trans(grad_out), input_precision=C.precision)
        shown = None if FULL else s.visible(p, n, b, h, row, s.query_marks(p, n, b, h, row), start, column, key_ids)
        weights, grad, _ = _through_softmax(
            p, n, (b, h, row, start + column), statistics, products, grad_weights, shown, C
        )
        grad_values = tl.dot(weights.to(query.dtype), grad_out, grad_values, input_precision=C.precision)
        grad_keys = tl.dot(grad.to(query.dtype), query, grad_keys, input_precision=C.precision)
    return grad_keys, grad_values


@triton.jit(do_not_specialize=["queries", "keys", "heads", "group", "packed"])
def key_gradients(
    p: Call,
    lists: View,
    saved: Saved,
    grad_key: View,
    grad_value: View,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    packed: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Each head of the results is the sum over `packed` heads of Q, which have the same lists."""
    n = Sizes(queries, keys, heads, group)
    b, pack, tile = place(tl.cdiv(keys, C.own), heads // packed)
    h, key = pack * packed, tile * C.own + tl.arange(0, C.own)
    key_rows = s.load_rows(p.key, b, h // group, tl.minimum(key, keys - 1), C.key_size, C.key_width)
    value_rows = s.load_rows(p.value, b, h // group, tl.minimum(key, keys - 1), C.value_size, C.value_width)
    cells, full, visited, _ = s.read_list(lists, b, h, tile * C.own, C)
    if saved.reopened is not None:
        visited = tl.where(tl.load(saved.reopened + (b * heads + h) // group) != 0, s.all_steps(queries, C), visited)
    held = b, h, packed, tile * C.own, key_rows, value_rows
    totals = tl.zeros((C.own, C.key_width), tl.float32), tl.zeros((C.own, C.value_width), tl.float32)
    totals = _visit_queries(p, n, saved, held, totals, cells, 0, full, C, True)
    totals = _visit_queries(p, n, saved, held, totals, cells, full, visited, C, False)
    s.store_rows(grad_key, b, pack, key, keys, totals[0] * p.scale, C.key_size)
    s.store_rows(grad_value, b, pack, key, keys, totals[1] * p.gain, C.value_size)
