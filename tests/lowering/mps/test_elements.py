"""Vectors, views and reductions inside a mod, against the same code run by torch for each lane."""

import pytest
import torch
import torch.nn.functional as F

from attnpass.errors import Declined
from tests.lowering.mps.bodies import LANES, Body


def constant(values, like):
    return torch.tensor(values, device=like.device)


# name: (the rewrite that it must report, function of a lane and a [LANES, 4, 6] tensor)
CASES = {
    "negative_index": ("negative_index", lambda i, x: x[i - 20, -1, i % 12 - 6]),
    "loaded_negative_index": ("negative_index", lambda i, x: x[x[i, 0, 0].long(), 1, 2]),
    "sum": ("unroll", lambda i, x: x[i].sum()),
    "sum_kept": ("unroll", lambda i, x: x[i].sum(0, keepdim=True)[0, i % 6]),
    "mean": ("unroll", lambda i, x: x[i].float().mean(-1)[i % 4]),
    "prod": ("unroll", lambda i, x: x[i, 1].prod()),
    "dot": ("unroll", lambda i, x: torch.dot(x[i, 0].float(), x[i, 3].float())),
    "any": ("unroll", lambda i, x: (x[i, 2] == (i % 9).unsqueeze(-1)).any(-1)),
    "all": ("unroll", lambda i, x: (x[i, 2] > -7).all()),
    "extremes": ("unroll", lambda i, x: x[i].amax(0).min() - x[i].amin(1).max()),
    "count": ("unroll", lambda i, x: (x[i] > 0).sum()),
    "slice": ("scalarise", lambda i, x: x[:, -3:, 1::2][i, i % 3, 2]),
    "select": ("scalarise", lambda i, x: x.select(-1, -2)[i, 1]),
    "transpose": ("scalarise", lambda i, x: x.permute(2, 0, 1)[i % 6, i, 3]),
    "reshape": ("scalarise", lambda i, x: x.reshape(8, -1)[i % 8, i * 3]),
    "separated_indices": ("unroll", lambda i, x: torch.ops.aten.index(x, [i[None], None, i[None] % 6]).sum(1)[0]),
    "index_select": ("scalarise", lambda i, x: x.index_select(2, (i % 6).reshape(1))[i, 2, 0]),
    "gather": ("scalarise", lambda i, x: x[i].gather(1, x[i].long() % 6)[i % 4, 1]),
    "embedding": ("scalarise", lambda i, x: F.embedding(i % 4, x[i])[3]),
    "arange": ("scalarise", lambda i, x: (torch.arange(2, 14, 2, device=x.device) * x[i, 0]).sum()),
    "cat": ("scalarise", lambda i, x: torch.cat([x[i, 0], x[i, 1][:2], x[i, 2]])[i % 14]),
    "stack": ("scalarise", lambda i, x: torch.stack([i, -i, i * 2])[i % 3]),
    "computed_table": ("scalarise", lambda i, x: (x * 2 + x[:, :1])[i, 2, i % 6]),
    "constant": ("inline_constant", lambda i, x: constant([[4, -2, 7], [0, 1, 1 << 30]], x)[i % 2, i % 3]),
    "in_place": ("clamp", lambda i, x: (i - 9).mul_(3).clamp_min_(-4)),
}


def table(dtype):
    return torch.randint(-9, 10, (LANES, 4, 6)).to(dtype)


@pytest.mark.parametrize("name", CASES)
def test_equals_torch(name):
    rewrite, function = CASES[name]
    dtype = torch.int64 if name in ("sum", "any", "cat", "loaded_negative_index") else torch.int16
    body = Body(function, table(dtype))
    assert rewrite in body.rewrites
    for _ in range(4):
        x = table(dtype)
        want = torch.stack([function(lane, x).float() for lane in torch.arange(LANES)])
        torch.testing.assert_close(body.in_shader(x), want)


def _writes_through_a_view(i, x):
    copy = x[i] + 1
    copy.select(0, 0).add_(5)
    return copy.sum()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda i, x: x.sum() + i, "reduces 768 values"),
        (lambda i, x: x[i, 0].cumsum(0)[3], "no aten.cumsum"),
        (lambda i, x: x[i, 0].max(0).values, "no aten.max.dim"),
        (lambda i, x: x[i, 0], "one value"),
        (lambda i, x: x[i + LANES, 0, 0], "out of range"),
        (_writes_through_a_view, "writes in place"),
    ],
)
def test_declines(function, reason):
    with pytest.raises(Declined, match=reason):
        Body(function, table(torch.int16))
