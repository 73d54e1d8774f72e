"""Masks in words."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnpass
from tests.harness import Compiled, positions, qkv

L = 64
IDS, STARTS = torch.arange(L) // 20, torch.tensor([0, 20, 40, 60])
CHOSEN = torch.arange(L) % 9 == 0


def near(i, j, radius):
    return (i.clamp(radius, 7 - radius) - j).abs() <= radius


def block_diffusion(i, j):
    noisy_query, noisy_key, row, column = i < 32, j < 32, i % 32 // 4, j % 32 // 4
    own = (row == column) & (noisy_query == noisy_key)
    return own | ((row > column) & noisy_query & ~noisy_key) | ((row >= column) & ~noisy_query & ~noisy_key)


MASKS = {
    "prefix-LM (first 9 keys)": lambda i, j: (j <= i) | (j < 9),
    "causal, (window 16 or first 4 keys)": lambda i, j: (j <= i) & ((i - j < 16) | (j < 4)),
    "window ±7 or 2 global tokens": lambda i, j: ((i - j).abs() < 8) | (i < 2) | (j < 2),
    "window ±7 or global tokens": lambda i, j: ((i - j).abs() < 8) | CHOSEN[i] | CHOSEN[j],
    "window ±16, dilation 4": lambda i, j: ((i - j).abs() <= 16) & ((i - j).abs() % 4 == 0),
    "window -20 to +5": lambda i, j: (i - j <= 20) & (j - i <= 5),
    "anti-causal, no diagonal": lambda i, j: (j >= i) & (i != j),
    "causal by chunks of 16": lambda i, j: i // 16 >= j // 16,
    "neighbourhood 3x5": lambda i, j: near(i // 8, j // 8, 1) & near(i % 8, j % 8, 2),
    "causal within documents, packed documents": (
        lambda i, j: (IDS[i] == IDS[j]) & (i - STARTS[IDS[i]] >= j - STARTS[IDS[j]])
    ),
    "causal, from the document's start": lambda i, j: (j <= i) & (j >= STARTS[IDS[i]]),
    "causal by position": lambda i, j: j <= IDS[i],
    "key range per query": lambda i, j: (j >= IDS[i]) & (j < 2 * IDS[i] + 3),
    "union of 3 regions (causal by chunks of 4; chunks of 4; earlier chunks of 4)": block_diffusion,
    "block table": lambda i, j: CHOSEN.view(8, 8)[i // 8, j // 8],
    "keys at least 2 ahead": lambda i, j: j >= i + 2,
    "(k*q) % 7 <= 2": lambda i, j: i * j % 7 < 3,
    "abs(-(k // 4) + q // 4) % 3 == 0": lambda i, j: (i // 4 - j // 4).abs() % 3 == 0,
    "custom pattern": lambda i, j: (i * j % 7 + i * i % 11 + (i + j) // 3 % 5 + (i * 3 + j) % 13) % 4 == 1,
}


@pytest.mark.parametrize("words", MASKS)
def test_words(words):
    compiled = Compiled(lambda q, k, v: sdpa(q, k, v, MASKS[words](*positions(q, k))), compiler="eager")
    compiled(*qkv(L, batch=1, heads=1))
    assert compiled.site.mask == words


LOOKALIKES = {
    "alternate chunks": lambda i, j: i // 4 % 2 == j // 4 % 2,
    "columns of a grid": lambda i, j: i % 16 // 4 == j % 16 // 4,
    "every fourth key": lambda i, j: 2 * i % 8 == 2 * j % 8,
    "anti-causal chunks": lambda i, j: (L - i) // 8 >= (L - j) // 8,
    "anti-causal in a period": lambda i, j: -i % 8 >= -j % 8,
    "dilated past and all the future": lambda i, j: (i - j).clamp(min=0) % 3 == 0,
    "anti-diagonal": lambda i, j: (i + j - L).abs() <= 4,
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_does_not_get_the_name(name):
    compiled = Compiled(lambda q, k, v: sdpa(q, k, v, LOOKALIKES[name](*positions(q, k))), compiler="eager")
    compiled(*qkv(L, batch=1, heads=1))
    assert not any(word in compiled.site.mask for word in ("chunks", "dilation", "causal", "neighbourhood"))


def test_a_fill_that_hides_nothing_is_not_called_causal():
    def attend(q, k, v):
        i, j = positions(q, k)
        return (q @ k.mT).masked_fill(j > i, -1e-9).softmax(-1) @ v

    seen = []
    attnpass.register_pass(lambda attention: seen.append(attention.causal), name="looks")
    try:
        (site,) = attnpass.explain(attend, passes=["looks"])(*qkv(L)).sites
    finally:
        attnpass.unregister("looks")
    assert site.mask == "fill of -1e-09 outside (causal)"
    assert "masked keys keep a weight" in site.warnings[0]
    assert seen == [False]


def test_a_bias_by_query_is_not_dense():
    assert attnpass.explain(sdpa)(*qkv(L), torch.randn(L, 1)).sites[0].mask == "query bias"


def test_proven_parts_are_told_from_checked_ones():
    def attend(q, k, v, attention_mask, cached):
        i, j = positions(q, k)
        keep = (j <= i + cached) & (i + cached - j < 8) & attention_mask[:, None, None]
        return sdpa(q, k, v, torch.where(keep, 0, -1e4)), sdpa(q, k, v, (i >= 0) & (j >= 0))

    compiled = Compiled(attend, compiler="eager")
    compiled(*qkv(L), torch.ones(2, L, dtype=torch.bool), torch.tensor(3))
    masked, full = compiled.sites
    assert masked.mask == "causal (offset cached), window 8, key padding"
    assert masked.proven == ["window 8"]
    assert masked.checked == [
        "causal (offset cached)",
        "key padding (from attention_mask)",
        "whether the mask hides anything",
        "that Q and K cannot outweigh the fill of -10000",
    ]
    assert (full.proven, full.checked) == (["the mask hides nothing"], [])
