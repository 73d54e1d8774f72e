"""attnpass's functions in code that is not compiled."""

import functools

import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnpass
from benchmarks.timing import race, ratio


def _window(b, h, i, j):
    return (j <= i) & (i - j < 128)


def eager_calls():
    """A causal window of 128, with 8 heads of 64. The rival is torch's SDPA with the dense mask."""
    for length in (4, 256, 2048):
        q, k, v = torch.randn(3, 1, 8, length, 64)
        mask = _window(0, 0, torch.arange(length)[:, None], torch.arange(length))
        blocks = create_block_mask(_window, None, None, length, length, "cpu")
        times = race(
            {
                "SDPA": functools.partial(sdpa, q, k, v, mask),
                "scaled_dot_product_attention": functools.partial(attnpass.scaled_dot_product_attention, q, k, v, mask),
                "flex_attention": functools.partial(attnpass.flex_attention, q, k, v, block_mask=blocks),
            }
        )
        stock = times.pop("SDPA")
        yield {"tokens": length, "SDPA ms": stock, **{x: f"{t:.3f} ms, {ratio(stock, t)}" for x, t in times.items()}}
