"""Hand-written attention."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import Compiled, assert_same, check, padding, positions, qkv

B, H, L, D = 2, 4, 70, 16
LOWEST = torch.finfo().min


def folded(q, k, v, pad):
    scores = torch.baddbmm(q.new_empty(1, 1, 1), q.flatten(0, 1), k.flatten(0, 1).mT, beta=0, alpha=0.25)
    scores = scores.view(B, H, L, L).masked_fill(~pad[:, None, None], -math.inf).view(B * H, L, L)
    return torch.bmm(F.softmax(scores, dim=-1), v.flatten(0, 1)).view(B, H, L, D)


def token_major(q, k, v, pad):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scores = torch.einsum("bqhd,bkhd->bkqh", q * 0.25, k) + torch.where(pad, 0, LOWEST)[:, :, None, None]
    return torch.einsum("bkqh,bkhd->bqhd", scores.softmax(1), v)


def grouped(q, k, v, pad):
    scores = torch.einsum("bhgqd,bhkd->bhgqk", q.view(B, 2, 2, L, D), k[:, :2]) / 4
    return torch.where(pad[:, None, None, None], scores, -1e9).softmax(-1) @ v[:, :2, None]


def heads_folded_into_rows(q, k, v, pad):
    scores = (q.reshape(B, 2, 2 * L, D) @ k[:, :2].mT).view(B, H, L, L) / 4
    weights = scores.masked_fill(~pad[:, None, None], LOWEST).softmax(-1)
    return weights.view(B, 2, 2 * L, L) @ v[:, :2]


def in_place(q, k, v, pad):
    scores = q @ k.mT
    scores *= 0.25
    scores.masked_fill_(~pad[:, None, None], -math.inf)
    return scores.softmax(-1) @ v


def scaled_after_masking(q, k, v, pad):
    return ((q @ k.mT).masked_fill(~pad[:, None, None], -1e20) / 4).softmax(-1) @ v


def softcap(q, k, v, pad):
    scores = torch.tanh(q @ k.mT * 0.25 / 1.5) * 1.5 + torch.where(pad, 0, LOWEST)[:, None, None]
    return F.dropout(F.softmax(scores, -1, dtype=torch.float32).to(q.dtype), 0.1, training=False) @ v


def sinks(q, k, v, pad):
    scores = q @ k.mT / 4 + torch.where(pad, 0, LOWEST)[:, None, None]
    scores = torch.cat([scores, q[:1, :, :1, :1].expand(B, H, L, 1)], dim=-1)
    return (scores - scores.max(dim=-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def learned_scale(q, k, v, pad):
    scores = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT * v[:1, :, :1, :1].exp()
    return scores.masked_fill(~pad[:, None, None], -math.inf).softmax(-1) @ v


def clamped(q, k, v, pad):
    scores = q @ k.mT / 4 + torch.where(pad, 0, -math.inf)[:, None, None]
    return torch.max(scores, torch.tensor(LOWEST)).softmax(-1) @ v


SPELLINGS = [folded, token_major, grouped, heads_folded_into_rows, in_place, scaled_after_masking, softcap, sinks]
SPELLINGS += [learned_scale, clamped]


@pytest.mark.parametrize("kernel", ["cpu_flash", "sliced_sdpa"])
@pytest.mark.parametrize("attend", SPELLINGS)
def test_spelling_gets_a_kernel(attend, kernel):
    compiled = check(attend, *qkv(requires_grad=True), padding(70, 31), kernels=[kernel], expect=kernel)
    assert (compiled.site.spelling, compiled.site.mask, compiled.site.kernel) == ("manual", "key padding", kernel)
    assert compiled.largest_tensor() < B * H * L * L
    inputs = *(x.requires_grad_() for x in qkv()), padding(0, 31)
    assert_same(compiled(*inputs), attend(*inputs))


@pytest.mark.parametrize("attend", [folded, token_major, grouped, in_place])
def test_plain_sdpa_serves_other_devices(attend):
    q, k, v = qkv()
    if attend is not token_major:
        k[1, :, 50] = math.nan  # overwriting hides it
    check(attend, q, k, v, padding(0, 31), target="cuda", kernels=["sdpa"], expect="sdpa")


@pytest.mark.parametrize("attend", [softcap, sinks])
def test_plain_sdpa_declines_what_it_cannot_compute(attend):
    site = check(attend, *qkv(), padding(70, 31), kernels=["sdpa"], expect="cpu_flash").site
    assert "no softcap, sinks" in site.declined[0]


def test_plain_sdpa_repairs_the_gradient_of_an_empty_row_or_declines():
    check(token_major, *qkv(requires_grad=True), padding(0, 31), kernels=["sdpa"], expect="sdpa")

    def attend(q, k, v, pad):
        return (q @ k.mT + ~pad[:, None, None] * -1e9).softmax(-1) @ v

    site = check(attend, *qkv(requires_grad=True), padding(0, 31), kernels=["sdpa"], expect="cpu_flash").site
    assert "fused gradient" in site.declined[0]


@pytest.mark.parametrize("kernel", ["cpu_flash", "sliced_sdpa"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fill", [-math.inf, "lowest", -10000.0, -3.0])
@pytest.mark.parametrize("adds", [False, True])
def test_empty_rows_give_eagers_value(kernel, dtype, fill, adds):
    fill = torch.finfo(dtype).min if fill == "lowest" else fill

    def attend(q, k, v):
        i, j = positions(q, k)
        scores = q @ k.mT / 8
        scores = scores + torch.where(j < i - 9, 0, fill).to(dtype) if adds else scores.masked_fill(j >= i - 9, fill)
        return scores.softmax(-1) @ v

    compiled, inputs = Compiled(attend, kernels=[kernel], compiler="eager"), qkv(dtype=dtype)
    tolerance = {torch.float32: 5e-4 if fill == -10000 else 1e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}[dtype]
    torch.testing.assert_close(compiled(*inputs), attend(*inputs), atol=tolerance, rtol=0, equal_nan=True)
    assert compiled.site.kernel == kernel


@pytest.mark.parametrize("preferred", ["cpu_flash", "sdpa"])
def test_an_empty_row_spreads_only_over_the_keys_with_the_finite_fill(preferred):
    def attend(q, k, v, pad):
        i, j = positions(q, k)
        return (q @ k.mT).masked_fill(j <= i, -math.inf).masked_fill(~pad[:, None, None], LOWEST).softmax(-1) @ v

    check(attend, *qkv(), padding(40, 31), kernels=[preferred], expect="cpu_flash")


def test_a_nan_query_is_not_taken_for_an_empty_row():
    q, k, v = qkv()
    q[:, :, 5] = math.nan
    assert (
        check(grouped, q, k, v, padding(40, 31), expect="cpu_flash")(q, k, v, padding(40, 31))[:, :, :, 5].isnan().all()
    )


def test_a_learned_relative_bias_is_never_built():
    def attend(q, k, v, table):
        i, j = positions(q, k)
        bias = F.embedding((j - i).clamp(-8, 8) + 8, table).permute(2, 0, 1)
        return (q @ k.mT / 4 + bias).softmax(-1) @ v

    compiled = check(
        attend, *qkv(200, size=8, requires_grad=True), torch.randn(17, H, requires_grad=True), expect="cpu_flash"
    )
    assert compiled.site.mask == "relative bias"
    assert compiled.largest_tensor() < 200 * 200


def test_a_second_product_is_a_bias():
    compiled = check(
        lambda q, k, v: (q @ k.mT / 4 + v @ v.mT / 16).softmax(-1) @ v, *qkv(requires_grad=True), expect="cpu_flash"
    )
    assert compiled.site.mask == "dense bias"


@pytest.mark.parametrize(
    "relative",
    [
        lambda q, table, distance: (q @ table.T).gather(-1, distance.expand(B, H, L, L)),
        lambda q, table, distance: torch.einsum("bhid,ijd->bhij", q, F.embedding(distance, table)),
    ],
)
def test_a_product_with_a_learned_table_is_a_bias_though_it_comes_first(relative):
    table = nn.Parameter(torch.randn(9, 16))

    def attend(q, k, v):
        i, j = positions(q, k)
        bias = relative(q, table, (i - j).clamp(0, 8))
        return (q @ k.mT / 4 + bias / 4).softmax(-1) @ v

    check(attend, *qkv(requires_grad=True), expect="cpu_flash")


def test_dropout_in_place_that_is_switched_off():
    def attend(q, k, v):
        return F.dropout((q @ k.mT / 4).softmax(-1), 0.5, training=False, inplace=True) @ v

    check(attend, *qkv(requires_grad=True), expect="cpu_flash")


def test_dropout_in_place_on_a_part_of_the_weights_is_left_alone():
    def attend(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        F.dropout(weights[..., :9], 1.0, inplace=True)
        return weights @ v

    check(attend, *qkv(), refusal="weights are changed")


@pytest.mark.parametrize("inplace", [False, True])
def test_training_dropout_is_part_of_the_site(inplace):
    compiled = Compiled(lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.5, inplace=inplace) @ v)
    q, k, v = qkv()
    out = compiled(q * 0, k, torch.ones_like(v))
    assert compiled.site.kernel == "cpu_flash"
    assert compiled.count(F.dropout) == 0
    assert abs(out.mean() - 1) < 0.03
    assert abs(out.std() - L**-0.5) < 0.02


def test_symbolic_floats_are_followed():
    def attend(q, k, v, scale, cap):
        return (torch.tanh(q @ k.mT * scale / cap) * cap).softmax(-1) @ v

    compiled = Compiled(attend, dynamic=True, compiler="inductor")
    for length, scale, cap in [(70, 0.3, 2.5), (50, 0.2, 2.5), (50, 0.2, 1.5)]:
        inputs = *qkv(length), scale, cap
        assert_same(compiled(*inputs), attend(*inputs))
    assert {site.kernel for site in compiled.sites} == {"cpu_flash"}


def test_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        check(softcap, *qkv(), padding(0, 31), expect="cpu_flash")


def stored(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    q[..., 0].copy_(weights[..., 0])
    return weights @ v


def top_k(q, k, v):
    scores = q @ k.mT
    return scores.masked_fill(scores < scores.topk(5).values[..., -1:], -math.inf).softmax(-1) @ v


@pytest.mark.parametrize(
    ("attend", "reason"),
    [
        (lambda q, k, v: ((w := (q @ k.mT).softmax(-1)) @ v, w), "used elsewhere"),
        (lambda q, k, v: ((s := q @ k.mT).softmax(-1) @ v, s.amax()), "used elsewhere"),
        (lambda q, k, v: (w := (q @ k.mT).softmax(-1)) @ v + w @ k, "used elsewhere"),
        (stored, "used elsewhere"),
        (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, "not over the keys"),
        (lambda q, k, v: (q @ k.mT).softmax(1) @ v, "not over the keys"),
        (lambda q, k, v: (q @ k.mT).softmax(-1).square() @ v, "weights are changed"),
        (lambda q, k, v: (q @ k.mT).softmax(-1)[..., :30] @ v[:, :, :30], "Only some"),
        (lambda q, k, v: (q @ k.mT).relu().softmax(-1) @ v, "relu"),
        (lambda q, k, v: (q @ k.mT * v[..., :1].mT).softmax(-1) @ v, "key to key"),
        (lambda q, k, v: torch.einsum("bhid,ijd->bhij", q, k[0, 0] * k[0, 1, :, None]).softmax(-1) @ v, "of its own"),
        (top_k, "combined with themselves"),
    ],
)
def test_declines_with_a_reason(attend, reason):
    check(attend, *qkv(), refusal=reason)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Parameter(torch.randn(4, 16)), nn.Parameter(torch.randn(4, 16, 16))

    def forward(self, x):
        weights = (x @ self.gate.T).softmax(-1)
        return torch.einsum("te,ted->td", weights, torch.einsum("tc,ecd->ted", x, self.experts)), weights


@pytest.mark.parametrize("function", [Router(), lambda x: x.softmax(-1) @ x.T, lambda x: (x @ x.T).softmax(-1)])
def test_other_softmaxes_are_not_sites(function):
    assert check(function, torch.randn(9, 16), expect=[]).sites == []
