"""gpu_flash's forward kernels."""

import triton
import triton.language as tl

from attnpass.lowering.cuda.flash import scores as s
from attnpass.lowering.cuda.flash.scores import INFINITY, LOG2_E, MAX_SHARES, Call, Sizes
from attnpass.lowering.cuda.flash.views import View, at, place

# A state is each row's highest score, its sum of weights, and its weighted sum of V.


@triton.jit
def _visit(
    p: Call,
    n: Sizes,
    rows: tl.tuple,
    state: tl.tuple,
    cells: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Where nothing is added to a score, its scale is left to the exponent, which saves a product."""
    b, lead, h, first_row, row, query = rows
    top, total, out = state
    factor = LOG2_E if C.weighs else s.unit(p, C) * LOG2_E
    limits, kv_head, entry = s.range_of(p, b, lead, row[:, None]), lead // n.group, s.entry_of(cells, first, C)
    for step in range(first, end):
        start, work = s.start_and_work(entry, step, C)
        entry, key = s.entry_of(cells, step + 1, C), start + tl.arange(0, C.other)[None, :]
        keys = s.load_step(p.key, b, kv_head, start, n.keys, C, True)
        scores = s.capped(p, tl.dot(query, tl.trans(keys), input_precision=C.precision), C)
        scores = scores * s.unit(p, C) if C.weighs else scores
        scores = s.as_written(p, n, (b, lead, first_row, row[:, None], start, key), limits, work, scores, C)
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(new_top == -INFINITY, 0.0, new_top)
        weights, shrink = tl.exp2((scores - shift[:, None]) * factor), tl.exp2((top - shift) * factor)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        if C.drops:
            weights = tl.where(s.survives(p, n, b, h[:, None], row[:, None], key), weights, 0.0)
        values = s.load_step(p.value, b, kv_head, start, n.keys, C, False)
        out = tl.dot(weights.to(values.dtype), values, out * shrink[:, None], input_precision=C.precision)
    return top, total, out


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
        sink = tl.load(at(p.sinks, b, h, row), exists, 0)
        new_top = tl.maximum(top, sink)
        shift = tl.where(new_top == -INFINITY, 0.0, new_top)
        shrink = tl.exp(top - shift)
        top, total, out = new_top, total * shrink + tl.exp(sink - shift), out * shrink[:, None]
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
def _attend(p: Call, n: Sizes, lists: tl.tuple, rows: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """Takes this program's share of the list."""
    cells, visited, highest = lists
    b, lead, row, query = rows[0], rows[1], rows[4], rows[5]
    # A share without a visible key could not tell that the hidden ones have no weight, so it takes none.
    share, shares = tl.program_id(1), tl.maximum(tl.minimum(tl.num_programs(1), visited), 1)
    before, after = tl.minimum(share, shares), tl.minimum(share + 1, shares)
    state = _visit(p, n, rows, _no_keys(C), cells, visited * before // shares, visited * after // shares, C)
    if C.weighs:
        if s.hidden_cells_count(highest, s.reach(p, n, b, lead, query, C), state[0], row < n.queries):
            hidden = s.all_steps(n.keys, C) - visited
            first, end = visited + hidden * before // shares, visited + hidden * after // shares
            state = _visit(p, n, rows, state, cells, first, end, C)
    else:
        state = state[0] * s.unit(p, C), state[1], state[2]
    return state


@triton.jit(do_not_specialize=["queries", "keys", "heads", "group", "packed"])
def attend(
    p: Call,
    lists: View,
    shares: tl.tuple,
    results: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    packed: tl.tensor,
    C: tl.constexpr,
) -> None:
    """A tile's rows are the queries of `packed` heads in turn, which share a list and read K and V once.

    The second axis of the grid shares the keys out. If there is more than one share, `merge` joins them.
    """
    n, tiles = Sizes(queries, keys, heads, group), tl.cdiv(queries * packed, C.own)
    b, pack, tile = place(tiles, heads // packed)
    start = (tiles - 1 - tile) * C.own  # later rows first: under a causal mask the cheap ones even out the finish
    lead, index = pack * packed, start + tl.arange(0, C.own)
    h, row = lead + index % packed, index // packed
    query = s.load_rows(p.query, b, h, row, queries, C.key_size, C.key_width)
    state = _attend(p, n, s.read_list(lists, b, lead, start // packed, C), (b, lead, h, start // packed, row, query), C)
    if tl.num_programs(1) == 1:
        _finish(p, n, results, b, h, row, state, C)
    else:
        entry = b * tl.num_programs(1) + tl.program_id(1)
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
    """One program for each row."""
    b, h, row = place(queries, heads)
    entry, end = b * splits + tl.arange(0, MAX_SHARES), (b + 1) * splits
    tops = tl.load(at(shares[1], entry, h, row), entry < end, -INFINITY)
    top = tl.max(tops, 0, keep_dims=True)
    factors = tl.exp(tops - tl.where(top == -INFINITY, 0.0, top))
    total = tl.sum(tl.load(at(shares[2], entry, h, row), entry < end, 0) * factors, 0, keep_dims=True)
    outs = s.loaded(s.aligned_at(shares[0], entry, h, row), entry < end, C.value_size, C.value_width)
    state = top, total, tl.sum(outs * factors[:, None], 0, keep_dims=True)
    _finish(p, Sizes(queries, keys, heads, group), results, b, h, row + tl.arange(0, 1), state, C)
