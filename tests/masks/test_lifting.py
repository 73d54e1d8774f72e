"""Masks built in the graph are understood, and are not built any more."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import scaled_dot_product_attention as sdpa

from attnpass.lowering.cpu import ops
from tests.harness import Compiled, assert_same, check, padding, positions, qkv

LOWEST = torch.finfo().min


def written_in_place(i, j, pad, ids):
    mask = torch.zeros(i.size(0), j.size(0), dtype=torch.bool)
    view = mask[None, None]
    mask |= j <= i
    mask[:, :4] = False
    return view


def under_vmap(i, j, pad, ids):
    def same(b, q, k):
        return ids[b, q] == ids[b, k]

    rows = torch.vmap(torch.vmap(same, (None, None, 0)), (None, 0, None))
    return torch.vmap(rows, (0, None, None))(torch.arange(2), i[:, 0], j)[:, None]


def documents_of_one(i, j, pad, ids):
    starts = (torch.diff(j, prepend=j[:1] - 1) != 1).cumsum(-1)
    return (starts[:, None] == starts) & (j <= i)


def older_transformers(i, j, pad, ids):
    causal = torch.full((i.size(0), j.size(0)), LOWEST) * (j > i)
    return causal[None, None].expand(2, 1, -1, -1).masked_fill(pad[:, None, None] == 0, LOWEST)


MASKS = {
    "full": [lambda i, j, *_: (i >= 0) & (j >= 0)],
    "causal": [
        lambda i, j, *_: i + 1 > j,
        lambda i, j, *_: torch.ones(i.size(0), j.size(0)).triu(1) == 0,
        lambda i, j, *_: torch.full((i.size(0), j.size(0)), -torch.inf).triu(1),
        lambda i, j, *_: (1.0 - (j <= i).float()) * -10000,
        documents_of_one,
    ],
    "causal (offset 3)": [lambda i, j, *_: torch.ones(i.size(0), j.size(0), dtype=torch.bool).tril(3)],
    "causal, window 16": [lambda i, j, *_: (j <= i) & (i - j < 16)],
    "window ±5": [lambda i, j, *_: (i - j).abs() <= 5],
    "key padding": [
        lambda i, j, pad, ids: pad[torch.arange(2)[:, None, None, None], j] & (i >= 0),
        lambda i, j, pad, ids: torch.cat([pad[:, :100], torch.ones_like(pad[:, 100:])], 1)[:, None, None],
    ],
    "key bias": [
        lambda i, j, pad, ids: ((1 - ids[:, None, None].clamp(max=1).float()) * -10000).expand(2, 1, i.size(0), -1)
    ],
    "causal, key padding": [
        lambda i, j, pad, ids: torch.where((j <= i) & pad[:, None, None], 0, LOWEST),
        lambda i, j, pad, ids: (1 - (j <= i) * pad[:, None, None].float()) * LOWEST,
        written_in_place,
        older_transformers,
    ],
    "packed documents": [under_vmap],
    "causal, packed documents": [lambda i, j, pad, ids: (ids[:, None, :, None] == ids[:, None, None]) & (j <= i)],
    "chunks of 8": [lambda i, j, *_: i // 8 == j // 8],
    "dilation 3": [lambda i, j, *_: (i - j) % 3 == 0],
    "causal, relative bias": [lambda i, j, *_: ((j - i) * 0.1).masked_fill(j > i, -torch.inf)],
    None: [
        lambda i, j, *_: (j <= i) | (j < 20),
        lambda i, j, *_: ((i - j).abs() < 8) | (i < 2) | (j < 2),
        lambda i, j, *_: ((i // 15 - j // 15).abs() <= 1) & (((i % 15).clamp(2, 12) - j % 15).abs() <= 2),
    ],
}


def inputs(length=300):
    pad = padding(length, length // 2, total=length)
    pad[:, 7] = False
    return *qkv(length, heads=2, size=8), pad, (torch.arange(length) // 90).expand(2, -1)


@pytest.mark.parametrize(("words", "make"), [(words, make) for words, makers in MASKS.items() for make in makers])
def test_mask_is_recognised_and_never_built(words, make):
    compiled = check(lambda q, k, v, *data: sdpa(q, k, v, make(*positions(q, k), *data)), *inputs(), expect="cpu_flash")
    assert words is None or compiled.site.mask == words
    assert compiled.site.kernel == "cpu_flash"
    assert compiled.largest_tensor() < 300 * 300 / 4


def test_bottom_right_causal_is_told_from_top_left():
    compiled = check(
        lambda q, k, v: sdpa(q, k, v, torch.ones(5, 40, dtype=torch.bool).tril(35)), *qkv(5, 40), expect="cpu_flash"
    )
    assert (compiled.site.mask, compiled.site.rewrites) == ("causal (bottom-right)", [])


def test_an_unknown_op_is_a_leaf():
    def attend(q, k, v, scores):
        i, j = positions(q, k)
        return sdpa(q, k, v, (j <= i) & (scores.argsort(-1) < 30))

    assert check(attend, *qkv(), torch.randn(70, 70), expect="cpu_flash").site.mask == "causal, dense mask"


def test_a_mask_past_the_size_budget_is_a_leaf():
    def attend(q, k, v):
        i, j = positions(q, k)
        mask = i == j
        for step in range(2, 120):
            mask = mask ^ ((i * step + j) % (step + 1) == 0)
        return sdpa(q, k, v, mask)

    check(attend, *qkv(20), expect="cpu_flash")


@pytest.mark.parametrize(("count", "is_leaf"), [(2, False), (40, True)])
def test_a_concatenation_of_many_pieces_is_a_leaf(count, is_leaf):
    def attend(q, k, v):
        block = torch.ones(4, 4, dtype=torch.bool)
        strips = [torch.nn.functional.pad(block, (4 * j, 4 * (count - j - 1))) for j in range(count)]
        return sdpa(q, k, v, torch.cat(strips))

    assert (check(attend, *qkv(4 * count), expect="cpu_flash").site.mask == "dense mask") == is_leaf


def test_a_mask_that_is_also_returned_is_still_built():
    def attend(q, k, v):
        mask = torch.ones(70, 70, dtype=torch.bool).tril()
        return sdpa(q, k, v, mask), mask

    assert check(attend, *qkv(), expect="cpu_flash").site.mask == "causal"


def test_a_leaf_keeps_the_value_that_the_mask_read():
    def attend(q, k, v, pad):
        mask = pad[:, None, None] & (torch.arange(70) >= 0)
        first = sdpa(q, k, v, pad[:, None, None])
        pad.copy_(pad.flip(0).roll(5, 1))
        return first, sdpa(q, k, v, mask), sdpa(q, k, v, pad[:, None, None])

    assert len(check(attend, *qkv(), padding(60, 20), compiler="inductor", expect="cpu_flash").sites) == 3


def test_sentinel_ids_do_not_overflow():
    limits = torch.iinfo(torch.int64)
    ids = torch.tensor([limits.min, -1, 0, limits.max, 5] * 4)
    for compare in (torch.gt, torch.le, torch.eq):
        check(
            lambda q, k, v, ids, compare=compare: sdpa(q, k, v, compare(ids[:, None], ids)),
            *qkv(20),
            ids,
            expect="cpu_flash",
        )


def test_wrapping_arithmetic_wraps():
    def attend(q, k, v):
        i, j = positions(q, k)
        return sdpa(q, k, v, (i * 6364136223846793005 + j * 2862933555777941757 > 0) & (i.byte() - j.byte() < 200))

    check(attend, *qkv(), expect="cpu_flash")


def test_a_detached_bias_gets_no_gradient():
    def attend(q, k, v, bias):
        with torch.no_grad():
            frozen = bias * 2
        return sdpa(q, k, v, frozen + bias.detach() + bias)

    check(attend, *qkv(requires_grad=True), torch.randn(70, 70, requires_grad=True), expect="cpu_flash")


@pytest.mark.parametrize("kernel", ["cpu_flash", "sliced_sdpa"])
def test_layers_share_one_plan_per_distinct_mask(kernel):
    def layers(x, pad, dense):
        for _ in range(3):
            rebuilt = F.pad(pad, (0, 10), value=True)[:, None, None]
            x = sdpa(sdpa(x, x, x, rebuilt), x, x, dense)
        return x

    compiled = check(
        layers, qkv()[0], padding(60, 20, total=60), torch.rand(70, 70) < 0.5, kernels=[kernel], expect=kernel
    )
    assert len(compiled.sites) == 6
    assert compiled.count(ops.plan) + compiled.count(torch.ops.attnpass.slice_plan_reusable.default) == 2


@pytest.mark.parametrize("kernel", ["cpu_flash", "sliced_sdpa"])
def test_the_answer_follows_mask_values_by_any_route(kernel):
    arguments = *qkv(), torch.ones(2, 1, 70, 70, dtype=torch.bool)
    compiled, mask = Compiled(lambda *x: sdpa(*x), kernels=[kernel], compiler="inductor"), arguments[-1]
    for change in (mask.tril_, lambda: mask.data[0].zero_(), lambda: mask.numpy().fill(True), mask.triu_):
        change()
        assert_same(compiled(*arguments), sdpa(*arguments))
    assert len(compiled.graphs) == 1
