"""flex_attention sites on the CPU."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

from attnpass.plans import inputs as plan_inputs
from tests.harness import Compiled, assert_same, check, qkv, with_gradients

L = 150
DOCUMENTS = torch.arange(L, dtype=torch.int32) // 40
SLOPES = 2.0 ** -torch.arange(1.0, 5.0)
TABLE = torch.linspace(-1, 1, 4 * 2 * L).view(4, -1)


def causal(b, h, q, k):
    return k <= q


def blocks(mask_mod, block_size=32, batch=None, length=L):
    return create_block_mask(mask_mod, batch, None, length, length, device="cpu", BLOCK_SIZE=block_size)


@pytest.mark.parametrize("kernel", ["cpu_flash", "sliced_sdpa", "sdpa"])
@pytest.mark.parametrize(
    ("mask_mod", "words"),
    [
        (lambda b, h, q, k: (k <= q) & (q - k < 20), "causal, window 20, listed blocks"),
        (lambda b, h, q, k: DOCUMENTS[q] == DOCUMENTS[k], "packed documents, listed blocks"),
        (lambda b, h, q, k: ~(k > q - 30 * b), "causal (offset -30*b), listed blocks"),
    ],
)
def test_mask_mods_reach_every_kernel(mask_mod, words, kernel):
    mask = blocks(mask_mod, batch=2)
    compiled = check(
        lambda *x: flex_attention(*x, block_mask=mask, enable_gqa=True),
        *qkv(L, kv_heads=2),
        kernels=[kernel],
        expect=kernel,
    )
    assert (compiled.site.spelling, compiled.site.mask, compiled.site.kernel) == ("flex", words, kernel)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("score_mod", "words"),
    [
        (lambda s, b, h, q, k: s + SLOPES[h] * (k - q), "relative bias"),
        (lambda s, b, h, q, k: s + TABLE[h, q - k + L], "relative bias"),
        (lambda s, b, h, q, k: 3 * torch.tanh(s / 3), "full"),
        (lambda s, b, h, q, k: s * SLOPES[h], "full"),
        (lambda s, b, h, q, k: torch.where(k <= q, s, -math.inf), "causal"),
        (lambda s, b, h, q, k: s + TABLE[h, k], "key bias"),
    ],
)
def test_the_usual_score_mods_are_recognised(score_mod, words, dtype):
    compiled = check(lambda *x: flex_attention(*x, score_mod), *qkv(L, dtype=dtype), expect="cpu_flash")
    assert (compiled.site.mask, compiled.site.kernel) == (words, "cpu_flash")
    assert compiled.largest_tensor() < L * L
    assert compiled.site.source.file == __file__


def test_blocks_that_are_not_listed_are_hidden():
    counts = torch.tensor([[[1, 2, 0, 1, 2]]], dtype=torch.int32)
    indices = torch.tensor([[[[0, 3], [3, 1], [2, 2], [4, 0], [4, 0]]]], dtype=torch.int32)
    mask = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=32, seq_lengths=(L, L), compute_q_blocks=False)
    listed = torch.zeros(5, 5, dtype=torch.bool)
    listed[[0, 1, 1, 3, 4, 4], [0, 3, 1, 4, 4, 0]] = True
    dense, inputs = listed.repeat_interleave(32, 0).repeat_interleave(32, 1)[:L, :L], qkv(L)
    assert_same(Compiled(lambda *x: flex_attention(*x, block_mask=mask))(*inputs), sdpa(*inputs, dense))


@pytest.mark.parametrize("kernel", ["cpu_flash", "sliced_sdpa"])
def test_what_stock_torch_refuses_on_the_cpu(kernel):
    """Statistics, an op right after the call, and a capture computed in the same graph."""
    mask = blocks(lambda b, h, q, k: k < q)

    def attend(q, k, v, raw):
        bias = raw.sin() * 2
        request = AuxRequest(lse=True)
        out, aux = flex_attention(q, k, v, lambda s, b, h, i, j: s + bias[j], mask, return_aux=request)
        return out * 2 + 1, aux.lse

    check(attend, *qkv(L), torch.randn(L), compiler="inductor", kernels=[kernel], expect=kernel)


def test_a_captured_bias_gets_its_gradient():
    def flex(q, k, v, bias):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + bias[h, i - j + L], return_lse=True)

    def written_out(q, k, v, bias):
        scores = q @ k.mT / 4 + bias[:, torch.arange(L)[:, None] - torch.arange(L) + L]
        return scores.softmax(-1) @ v, scores.logsumexp(-1)

    inputs = *qkv(L), torch.randn(4, 2 * L, requires_grad=True)
    assert_same(with_gradients(Compiled(flex, compiler="inductor"), *inputs), with_gradients(written_out, *inputs))


def test_dynamic_lengths_compile_once():
    compiled = Compiled(lambda q, k, v, mask: flex_attention(q, k, v, block_mask=mask), dynamic=True)
    for length in (300, 400, 513):
        inputs = *qkv(length), blocks(causal, 128, length=length)
        assert_same(compiled(*inputs), sdpa(*inputs[:3], is_causal=True))
    assert (len(compiled.graphs), compiled.site.kernel) == (1, "cpu_flash")


def test_a_mod_that_cannot_be_expressed_stays_with_inductor():
    site = check(
        lambda *x: flex_attention(*x, lambda s, *_: s.relu()), *qkv(L), compiler="inductor", expect="flex"
    ).site
    assert (site.mask, site.kernel) == ("custom mod", "flex")
    assert "relu" in site.declined[0]


def test_a_mod_that_needs_a_large_table_stays_with_flex(monkeypatch):
    monkeypatch.setattr(plan_inputs, "MAX_NEW_TABLE", L * L - 1)
    site = check(
        lambda *x: flex_attention(*x, lambda s, b, h, q, k: s + (q * k) % 3), *qkv(L), compiler="eager", expect="flex"
    ).site
    assert site.kernel == "flex"
    assert "large query x key tensor" in site.declined[0]
