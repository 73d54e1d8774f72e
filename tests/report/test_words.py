"""Masks in words."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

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
    "custom pattern": lambda i, j: (i * j % 7 + i * i % 11 + (i + j) // 3 % 5 + (i * 3 + j) % 13) % 4 == 1,
}


@pytest.mark.parametrize("words", MASKS)
def test_words(words):
    compiled = Compiled(lambda q, k, v: sdpa(q, k, v, MASKS[words](*positions(q, k))), compiler="eager")
    compiled(*qkv(L, batch=1, heads=1))
    assert compiled.site.mask == words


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
