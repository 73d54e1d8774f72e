"""gpu_flash's backward kernels. Each gradient of Q, K and V has one writer, so they are deterministic."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnpass.lowering.cuda.flash import scores as s
from attnpass.lowering.cuda.flash.scores import BY_KEY, CELL, CELL_BITS, DENSE, INFINITY, LOG2_E, STEP, Call, Sizes
from attnpass.lowering.cuda.flash.views import View, at, place


class Saved(NamedTuple):
    grad_out: View
    statistics: View  # [cell, 3 x query], which the first kernel prepares for the second
    reopened: Any  # for each head of K, whether the first kernel found weight in a hidden cell


@triton.jit
def _prepared(saved: Saved, b: tl.tensor, h: tl.tensor, start: tl.tensor) -> tl.tensor:
    return s.aligned_at(saved.statistics, b, h, 0) + (start >> CELL_BITS) * (2 * CELL) + start


@triton.jit
def _through_softmax(
    p: Call,
    n: Sizes,
    tile: tl.tuple,
    limits: tl.tuple,
    work: tl.tensor,
    statistics: tl.tuple,
    products: tl.tensor,
    grad_weights: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The weights, and the gradients of the scaled products and of the bias."""
    b, h, _, row, _, key = tile
    top, log2_factor, row_dot = statistics
    squashed = s.capped(p, products, C)
    if C.merges:
        scores = s.as_written(p, n, tile, limits, work, squashed, C)
        # The rounding of a huge score must not make a weight overflow.
        weights = tl.exp2(tl.minimum(tl.fma(scores, s.unit(p, C) * LOG2_E, log2_factor), 0.0, tl.PropagateNan.ALL))
    else:
        scores = s.as_written(p, n, tile, limits, work, squashed * s.unit(p, C), C)
        weights = tl.exp2(tl.fma(scores - top, tl.full((), LOG2_E, tl.float32), log2_factor))
    kept = weights
    if C.drops:
        survives = s.survives(p, n, b, h, row, key)
        kept, grad_weights = tl.where(survives, weights, 0.0), tl.where(survives, grad_weights * p.gain, 0.0)
    grad_bias = weights * (grad_weights - row_dot)
    grad = grad_bias * (1 - squashed * squashed) if C.caps else grad_bias
    if C.fills or C.empty_is_nan:  # otherwise a hidden key has no weight, and so no gradient
        grad = grad if C.adds_score else s.hide(p, n, tile, limits, work, grad, 0.0)
        grad_bias = grad_bias if C.adds_bias or not C.bias else s.hide(p, n, tile, limits, work, grad_bias, 0.0)
    return kept, grad, grad_bias


@triton.jit
def _add_to_bias(grad_bias: View, n: Sizes, tile: tl.tuple, added: tl.tensor, C: tl.constexpr) -> None:
    row, key = tile[3], tile[5]
    pointers, exists = s.bias_at(grad_bias, n, tile, C), (row < n.queries) & (key < n.keys)
    if C.bias == BY_KEY:
        tl.atomic_add(pointers, tl.sum(tl.where(exists, added, 0.0), 0)[None, :], key < n.keys, sem="relaxed")
    elif C.bias == DENSE:
        tl.store(pointers, added, (row < n.queries) & (key < tl.cdiv(n.keys, STEP) * STEP))
    else:
        tl.atomic_add(pointers, added, exists, sem="relaxed")


@triton.jit(do_not_specialize=["queries", "keys", "heads", "group"])
def query_gradient(
    p: Call,
    lists: View,
    saved: Saved,
    results: tl.tuple,
    grad_lse: View,
    grad_query: View,
    grad_bias: View,
    row_dots: View,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    C: tl.constexpr,
) -> None:
    n, tiles = Sizes(queries, keys, heads, group), tl.cdiv(queries, CELL) * (CELL // C.own)
    b, h, index = place(tiles, heads)
    first_row = (tiles - 1 - index) * C.own
    row = first_row + tl.arange(0, C.own)
    exists = row < queries
    query = s.load_rows(p.query, b, h, row, queries, C.key_size, C.key_width)
    grad_out = s.load_rows(saved.grad_out, b, h, row, queries, C.value_size, C.value_width)
    out = s.load_rows(results[0], b, h, row, queries, C.value_size, C.value_width)
    row_dot = tl.sum(out.to(tl.float32) * grad_out.to(tl.float32), 1) - tl.load(at(grad_lse, b, h, row), exists, 0)
    tl.store(at(row_dots, b, h, row), row_dot, exists)
    row_max = tl.load(at(results[1], b, h, row), exists, 0)
    top = tl.where(row_max == -INFINITY, float("nan") if C.empty_is_nan else 0.0, row_max)
    log_sum = tl.load(at(results[2], b, h, row), exists, 0)
    prepared = top, (top + log_sum if C.merges else log_sum) * -LOG2_E, row_dot
    for which in tl.static_range(3):
        tl.store(_prepared(saved, b, h, first_row) + which * CELL + tl.arange(0, C.own), prepared[which])
    cells, visited, highest = s.read_list(lists, b, h, first_row, C)
    if saved.reopened is not None:
        reopens = s.hidden_cells_count(highest, s.reach(p, n, b, h, query, C), row_max, exists)
        if C.empty_is_nan:  # which spreads to every key
            reopens |= tl.min(row_max) == -INFINITY
        if reopens:
            tl.store(saved.reopened + (b * heads + h) // group, 1)
            visited = s.all_steps(keys, C)
    statistics = top[:, None], prepared[1][:, None], row_dot[:, None]
    limits, kv_head, entry = s.range_of(p, b, h, row[:, None]), h // group, tl.load(cells)
    total = tl.zeros((C.own, C.key_width), tl.float32)
    for step in range(visited):
        start, work = s.start_and_work(entry, step, C)
        entry, tile = (
            s.entry_of(cells, step + 1, C),
            (b, h, first_row, row[:, None], start, start + tl.arange(0, C.other)[None, :]),
        )
        key_rows = s.load_step(p.key, b, kv_head, start, keys, C, True)
        values = s.load_step(p.value, b, kv_head, start, keys, C, False)
        products = tl.dot(query, tl.trans(key_rows), input_precision=C.precision)
        grad_weights = tl.dot(grad_out, tl.trans(values), input_precision=C.precision)
        _, grad, added = _through_softmax(p, n, tile, limits, work, statistics, products, grad_weights, C)
        if grad_bias is not None:
            _add_to_bias(grad_bias, n, tile, added, C)
        total = tl.dot(grad.to(key_rows.dtype), key_rows, total, input_precision=C.precision)
    s.store_rows(grad_query, b, h, row, queries, total * p.scale, C.key_size)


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
    """Each head of the results is the sum over `packed` heads of Q, which have the same lists.

    Scores lie transposed here, a row for each key.
    """
    n = Sizes(queries, keys, heads, group)
    b, pack, index = place(tl.cdiv(keys, C.own), heads // packed)
    lead, key = pack * packed, index * C.own + tl.arange(0, C.own)
    key_rows = s.load_rows(p.key, b, lead // group, key, keys, C.key_size, C.key_width)
    values = s.load_rows(p.value, b, lead // group, key, keys, C.value_size, C.value_width)
    cells, visited = s.read_list(lists, b, lead, index * C.own, C)[:2]
    if saved.reopened is not None:
        visited = tl.where(tl.load(saved.reopened + (b * heads + lead) // group) != 0, s.all_steps(queries, C), visited)
    grad_keys, grad_values = tl.zeros((C.own, C.key_width), tl.float32), tl.zeros((C.own, C.value_width), tl.float32)
    entry, next_step, next_head = tl.load(cells), visited * 0, lead
    for _turn in range(visited * packed):  # one loop, as a second one for the heads would empty Triton's pipeline
        h = next_head
        start, work = s.start_and_work(entry, next_step, C)
        is_last = next_step + 1 == visited
        next_step, next_head = tl.where(is_last, 0, next_step + 1), h + is_last.to(tl.int32)
        entry, row = s.entry_of(cells, next_step, C), start + tl.arange(0, C.other)
        query = s.load_step(p.query, b, h, start, queries, C, True)
        grad_out = s.load_step(saved.grad_out, b, h, start, queries, C, False)
        prepared = _prepared(saved, b, h, start) + tl.arange(0, C.other)
        statistics = (
            tl.load(prepared)[None, :],
            tl.load(prepared + CELL)[None, :],
            tl.load(prepared + 2 * CELL)[None, :],
        )
        products = tl.dot(key_rows, tl.trans(query), input_precision=C.precision)
        grad_weights = tl.dot(values, tl.trans(grad_out), input_precision=C.precision)
        tile = b, h if C.drops else lead, start, row[None, :], index * C.own, key[:, None]
        weights, grad, _ = _through_softmax(p, n, tile, None, work, statistics, products, grad_weights, C)
        grad_values = tl.dot(weights.to(query.dtype), grad_out, grad_values, input_precision=C.precision)
        grad_keys = tl.dot(grad.to(query.dtype), query, grad_keys, input_precision=C.precision)
    s.store_rows(grad_key, b, pack, key, keys, grad_keys * p.scale, C.key_size)
    s.store_rows(grad_value, b, pack, key, keys, grad_values * p.gain, C.value_size)
