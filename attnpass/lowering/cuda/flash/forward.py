"""gpu_flash's forward kernels."""

import triton
import triton.language as tl

from attnpass.lowering.cuda.flash import scores as s
from attnpass.lowering.cuda.flash.scores import INFINITY, LOG2_E, Call, Sizes
from attnpass.lowering.cuda.flash.views import View, at, place

# A state is each row's highest score, its sum of weights, and its weighted sum of V.


@triton.jit
def _visit(
    p: Call,
    n: Sizes,
    rows: tl.tuple,
    state: tl.tuple,
    cells: tl.tensor,
    steps: tl.tuple,
    C: tl.constexpr,
    FULL: tl.constexpr,
) -> tl.tuple:
    """Full cells leave the scale to the exponent, which saves a product for each score."""
    b, h, kv_head, row, query = rows
    top, total, out = state
    column, factor = tl.arange(0, C.other), s.unit(p, C) * LOG2_E if FULL else LOG2_E
    if not FULL:
        marks = s.query_marks(p, n, b, h, row[:, None])
    for step in range(steps[0], steps[1], steps[2]):
        start = s.start_of(cells, step, C)
        key = start + column
        token = key if FULL else tl.minimum(key, n.keys - 1)
        keys = s.load_rows(p.key, b, kv_head, token, C.key_size, C.key_width)
        scores = s.capped(p, tl.dot(query, tl.trans(keys), input_precision=C.precision), C)
        if not FULL:
            key_ids = s.key_marks(p, n, b, h, key[None, :])
            shown = s.visible(p, n, b, h, row[:, None], marks, start, column[None, :], key_ids)
            scores = s.as_written(p, n, b, h, row[:, None], key[None, :], scores * s.unit(p, C), shown, C)
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(new_top == -INFINITY, 0.0, new_top)
        weights, shrink = tl.exp2((scores - shift[:, None]) * factor), tl.exp2((top - shift) * factor)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        if C.drops:
            weights = tl.where(s.survives(p, n, b, h, row[:, None], key[None, :]), weights, 0.0)
        values = s.load_rows(p.value, b, kv_head, token, C.value_size, C.value_width)
        out = tl.dot(weights.to(values.dtype), values, out * shrink[:, None], input_precision=C.precision)
    return top, total, out


@triton.jit
def _joined(state: tl.tuple, other_top: tl.tensor, other_total: tl.tensor) -> tuple[tl.tensor, ...]:
    """The state with more weights in it, and the factor on those."""
    top, total, out = state
    new_top = tl.maximum(top, other_top)
    shift = tl.where(new_top == -INFINITY, 0.0, new_top)
    ours, theirs = tl.exp(top - shift), tl.exp(other_top - shift)
    return new_top, total * ours + other_total * theirs, out * ours[:, None], theirs


@triton.jit
def _finish(
    p: Call,
    n: Sizes,
    results: tl.tuple,
    b: tl.tensor,
    h: tl.tensor,
    row: tl.tensor,
    state: tl.tuple,
    C: tl.constexpr,
) -> None:
    top, total, out = state
    exists = row < n.queries
    if p.sinks is not None:
        top, total, out, _ = _joined(state, tl.load(at(p.sinks, b, h, row), exists, 0), 1.0)
    is_empty = total == 0
    total = tl.where(is_empty, 1.0, total)
    out = tl.where(is_empty[:, None], float("nan") if C.empty_is_nan else 0.0, out * (p.gain / total)[:, None])
    s.store_rows(results[0], b, h, row, n.queries, out, C.value_size)
    tl.store(at(results[1], b, h, row), top, exists)
    tl.store(at(results[2], b, h, row), tl.log(total), exists)


@triton.jit
def _no_keys(C: tl.constexpr) -> tl.tuple:
    top = tl.full((C.own,), -INFINITY, tl.float32)
    return top, tl.zeros((C.own,), tl.float32), tl.zeros((C.own, C.value_width), tl.float32)


@triton.jit
def _attend(
    p: Call,
    n: Sizes,
    lists: tl.tuple,
    rows: tl.tuple,
    split: tl.tensor,
    splits: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Takes every `splits`-th step of the list."""
    cells, full, visited, highest = lists
    b, _, kv_head, row, query = rows
    bound = s.reach(p, n, b, kv_head * n.group, query, C)
    top, total, out = _visit(p, n, rows, _no_keys(C), cells, (split, full, splits), C, True)
    partial = full + (split + splits - full % splits) % splits
    state = _visit(p, n, rows, (top * s.unit(p, C), total, out), cells, (partial, visited, splits), C, False)
    if C.weighs:
        end = tl.where(s.hidden_cells_count(highest, bound, state[0], row < n.queries), s.all_steps(n.keys, C), 0)
        state = _visit(p, n, rows, state, cells, (visited + split, end, splits), C, False)
    return state


@triton.jit(do_not_specialize=["queries", "keys", "heads", "group"])
def attend(
    p: Call,
    lists: View,
    results: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    C: tl.constexpr,
) -> None:
    n, tiles = Sizes(queries, keys, heads, group), tl.cdiv(queries, C.own)
    b, h, tile = place(tiles, heads)
    start = (tiles - 1 - tile) * C.own  # later rows first: under a causal mask the cheap ones even out the finish
    row = start + tl.arange(0, C.own)
    query = s.load_rows(p.query, b, h, tl.minimum(row, queries - 1), C.key_size, C.key_width)
    state = _attend(p, n, s.read_list(lists, b, h, start, C), (b, h, h // group, row, query), 0, 1, C)
    _finish(p, n, results, b, h, row, state, C)


@triton.jit
def _packed_rows(n: Sizes, packed: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile's rows are the queries of `packed` heads in turn, so that those read K and V once."""
    b, first, tile = place(tl.cdiv(n.queries * packed, C.own), n.heads // packed)
    index = tile * C.own + tl.arange(0, C.own)
    return b, first * packed, first * packed + index % packed, index // packed


@triton.jit(do_not_specialize=["queries", "keys", "heads", "group", "packed"])
def attend_to_share(
    p: Call,
    lists: View,
    shares: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    packed: tl.tensor,
    C: tl.constexpr,
) -> None:
    """For few queries: the second axis of the grid shares the keys out. `merge` joins the results."""
    n, split = Sizes(queries, keys, heads, group), tl.program_id(1)
    b, first, h, row = _packed_rows(n, packed, C)
    listed = s.read_list(lists, b, first, 0, C)
    # A share without a visible key could not tell that the hidden ones have no weight.
    splits = tl.maximum(tl.minimum(tl.num_programs(1), listed[2]), 1)
    state = _no_keys(C)
    if split < splits:
        query = s.load_rows(p.query, b, h, tl.minimum(row, queries - 1), C.key_size, C.key_width)
        state = _attend(p, n, listed, (b, h[:, None], first // group, row, query), split, splits, C)
    entry = b * tl.num_programs(1) + split
    s.store_rows(shares[0], entry, h, row, queries, state[2], C.value_size)
    tl.store(at(shares[1], entry, h, row), state[0], row < queries)
    tl.store(at(shares[2], entry, h, row), state[1], row < queries)


@triton.jit(do_not_specialize=["queries", "keys", "heads", "group", "splits"])
def merge(
    p: Call,
    shares: tl.tuple,
    results: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    splits: tl.tensor,
    C: tl.constexpr,
) -> None:
    n = Sizes(queries, keys, heads, group)
    b, h, tile = place(tl.cdiv(queries, C.own), heads)
    row = tile * C.own + tl.arange(0, C.own)
    there = tl.minimum(row, queries - 1)
    top, total, out = _no_keys(C)
    for entry in range(b * splits, (b + 1) * splits):
        more = tl.load(at(shares[1], entry, h, there)), tl.load(at(shares[2], entry, h, there))
        top, total, out, factor = _joined((top, total, out), more[0], more[1])
        out += s.load_rows(shares[0], entry, h, there, C.value_size, C.value_width) * factor[:, None]
    _finish(p, n, results, b, h, row, (top, total, out), C)
