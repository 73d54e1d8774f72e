"""The cases on which attention kernels are known to go wrong. Each has one attention site, over a batch of two."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

BATCH, HEADS, HEAD_SIZE = 2, 4, 64


def _padding(keys: int, device: torch.device) -> Tensor:
    """True for real tokens. The second sequence starts with padding, so under a causal mask it has empty rows."""
    return (torch.arange(keys) >= torch.tensor([[0], [keys // 3]])).to(device)


def _ones(keys: int, device: torch.device) -> Tensor:
    return torch.ones(BATCH, keys, dtype=torch.bool, device=device)


def _documents(keys: int, device: torch.device) -> Tensor:
    starts = torch.tensor([[1, keys // 3, keys - 7], [keys // 5, keys // 2, keys // 2 + 1]])
    return (torch.arange(keys)[:, None] >= starts[:, None]).sum(-1).to(device)


def _bias(keys: int, device: torch.device) -> Tensor:
    return (2 * torch.randn(1, HEADS, keys, keys, generator=torch.Generator().manual_seed(1))).to(device)


def _inverted_blocks(keys: int, device: torch.device) -> BlockMask:
    is_padding = ~_padding(keys, device)
    return create_block_mask(lambda b, h, q, k: (k // 16 <= q // 16) & ~is_padding[b, k], BATCH, 1, keys, keys, device)


def _distance(query: Tensor, key: Tensor) -> Tensor:
    """How far back each key lies, with the last query standing at the last key."""
    keys = torch.arange(key.size(2), device=key.device)
    return torch.arange(query.size(2), device=key.device)[:, None] + key.size(2) - query.size(2) - keys


def _visible(query: Tensor, key: Tensor, real: Tensor) -> Tensor:
    return (_distance(query, key) >= 0) & real[:, None, None]


def _unmasked(query: Tensor, key: Tensor, value: Tensor, _: Tensor) -> Tensor:
    return sdpa(query, key, value)


def _padded(query: Tensor, key: Tensor, value: Tensor, real: Tensor) -> Tensor:
    return sdpa(query, key, value, real[:, None, None])


def _causal(query: Tensor, key: Tensor, value: Tensor, _: Tensor) -> Tensor:
    return sdpa(query, key, value, _distance(query, key) >= 0)


def _top_left_causal(query: Tensor, key: Tensor, value: Tensor, _: Tensor) -> Tensor:
    return sdpa(query, key, value, is_causal=True)


def _causal_padded(query: Tensor, key: Tensor, value: Tensor, real: Tensor) -> Tensor:
    return sdpa(query, key, value, _visible(query, key, real))


def _added(fill: float, query: Tensor, key: Tensor, value: Tensor, real: Tensor) -> Tensor:
    return sdpa(query, key, value, torch.where(_visible(query, key, real), 0.0, fill).to(query.dtype))


def _overwritten(fill: float, query: Tensor, key: Tensor, value: Tensor, real: Tensor) -> Tensor:
    return (query @ key.mT / 8).masked_fill(~_visible(query, key, real), fill).softmax(-1) @ value


def _biased(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """A kernel that adds the bias before it scales gives another answer."""
    return sdpa(query, key, value, bias.to(query.dtype), scale=0.2)


def _windowed(query: Tensor, key: Tensor, value: Tensor, real: Tensor) -> Tensor:
    return sdpa(query, key, value, _visible(query, key, real) & (_distance(query, key) < 130))


def _chunked(query: Tensor, key: Tensor, value: Tensor, _: Tensor) -> Tensor:
    chunk = torch.arange(key.size(2), device=key.device) // 16
    return sdpa(query, key, value, chunk[:, None] >= chunk)


def _grouped(query: Tensor, key: Tensor, value: Tensor, real: Tensor) -> Tensor:
    key, value = (x.repeat_interleave(HEADS // x.size(1), dim=1) for x in (key, value))
    return _causal_padded(query, key, value, real)


def _packed(query: Tensor, key: Tensor, value: Tensor, document: Tensor) -> Tensor:
    together = document[:, None, :, None] == document[:, None, None, :]
    return sdpa(query, key, value, together & (_distance(query, key) >= 0))


def _flex(query: Tensor, key: Tensor, value: Tensor, blocks: BlockMask) -> Any:
    return flex_attention(query, key, value, block_mask=blocks)


@dataclass(frozen=True)
class Case:
    attend: Callable[..., Tensor]  # of Q, K, V and the data
    data: Callable[[int, torch.device], Any] = _padding  # given the number of keys
    queries: int = 150
    keys: int = 150
    kv_heads: int = HEADS
    half: bool = False
    gradients: bool = False


# Several kernels take only 16 bits, so those cases cover the main kinds of mask again.
CASES = {
    "all-ones mask": Case(_padded, _ones),
    "empty rows, boolean": Case(_causal_padded),
    "empty rows, -inf": Case(functools.partial(_added, -math.inf)),
    "empty rows, finfo.min": Case(functools.partial(_added, torch.finfo(torch.float32).min)),
    "empty rows, -10000": Case(functools.partial(_added, -1e4)),
    "empty rows, masked_fill -inf": Case(functools.partial(_overwritten, -math.inf)),
    "empty rows, masked_fill -1e9": Case(functools.partial(_overwritten, -1e9)),
    "unequal lengths, padding": Case(_padded, queries=150, keys=37),
    "unequal lengths, is_causal": Case(_top_left_causal, queries=37),
    "unequal lengths, cache": Case(_causal, queries=37),
    "bias order": Case(_biased, _bias),
    "length 600, window": Case(_windowed, queries=600, keys=600),
    "length 2100, causal": Case(_causal, queries=2100, keys=2100),
    "a last chunk that is short": Case(_chunked),
    "grouped heads (gqa)": Case(_grouped, kv_heads=2),
    "packed documents": Case(_packed, _documents),
    "flex mask with ~": Case(_flex, _inverted_blocks),
    "gradients, empty rows": Case(_grouped, kv_heads=2, gradients=True),
    "half, no mask, length 2100": Case(_unmasked, queries=2100, keys=2100, half=True),
    "half, causal": Case(_causal, half=True),
    "half, empty rows": Case(_causal_padded, half=True),
    "half, unequal lengths": Case(_padded, queries=150, keys=37, half=True),
    "half, packed, gradients": Case(_packed, _documents, half=True, gradients=True),
}
