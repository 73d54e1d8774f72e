"""Generated block lists against brute force."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness import qkv
from tests.lowering.cuda import stand_in
from tests.lowering.cuda.runs import DEVICE, OnCuda, indices, moved

QUICK = ("window", "documents", "everything")

# Each with whether its blocks must be exactly those of brute force. Others may visit more.
MASKS = {
    "window": (lambda i, j, ids, live, offset: (j <= i + offset) & (j > i + offset - 200), True),
    "holes": (lambda i, j, ids, live, offset: live[:, None, None], True),
    "documents": (lambda i, j, ids, live, offset: ids[:, None, i] == ids[:, None, None, j], True),
    "hash": (lambda i, j, ids, live, offset: (i * j + offset) % 50_000 < 30_000, True),
    "negated": (
        lambda i, j, ids, live, offset: (ids[:, None, i] != ids[:, None, None, j]) | (i // 64 < j // 96),
        False,
    ),
    "everything": (
        lambda i, j, ids, live, offset: ((j <= i) | (j < offset)) & live[:, None, None] & ((i - j) % 3 != 1),
        False,
    ),
}


def by_block(keep):
    queries, keys = keep.shape[2:]
    blocks = F.pad(keep, (0, -keys % 128, 0, -queries % 128)).unflatten(3, (-1, 128)).unflatten(2, (-1, 128))
    return blocks.any((3, 5)), blocks.all((3, 5))


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in MASKS])
def test_blocks_cover_the_mask(name):
    mask, is_tight = MASKS[name]

    def attend(q, k, v, *data):
        return F.scaled_dot_product_attention(q, k, v, mask(*indices(q, k), *data))

    compiled = OnCuda(attend, "flex", dynamic=True)
    for queries, keys in [(256, 384), (129, 127), (5, 300), *torch.randint(17, 400, (5, 2)).tolist()]:
        ids = (torch.rand(2, 400) < 0.005).cumsum(1)
        live = (torch.rand(2, keys) < 0.998) & (torch.arange(keys) < torch.randint(keys, (2, 1)))
        inputs = *qkv(queries, keys, heads=1), ids, live, torch.randint(-100, 200, ())
        compiled.check(*inputs)

        keep = mask(*indices(*moved(inputs[:2])), *moved(inputs[3:]))
        some, every = by_block(keep.expand(2, 1, queries, keys).to(DEVICE))
        call = stand_in.flex_calls[-1]
        visited, full = (x[..., : some.size(2), : some.size(3)] for x in (call.partial | call.full, call.full))
        assert (visited >= some).all()
        assert (full <= every).all()
        assert not is_tight or ((visited == some) & (full == every)).all()
    assert len(compiled.graphs) == 1
