"""Runs a flex_attention call under the mps target, and compares it with eager."""

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.harness import Compiled, assert_same, qkv
from tests.lowering.mps.metal import DEVICE

BATCH, HEADS, LENGTH = 2, 2, 64
OPTIONS = {"target": "mps", "kernels": ["flex"], "compiler": "inductor"}


def tensor(values, **options):
    return torch.as_tensor(values, **options).to(DEVICE)


def operands(queries=LENGTH, keys=None, **options):
    return qkv(queries, keys, **{"batch": BATCH, "heads": HEADS, "size": 8, "device": DEVICE, **options})


def blocks(mask_mod, queries=LENGTH, keys=None, block_size=32):
    return create_block_mask(mask_mod, BATCH, HEADS, queries, keys or queries, DEVICE, BLOCK_SIZE=block_size)


def compare(function, *args, **options):
    """Assert that the function equals eager, and return it compiled."""
    compiled = Compiled(function, **{"dynamic": False, **OPTIONS, **options})
    assert_same(compiled(*args), function(*args))
    return compiled


def attending(mask_mod=None, score_mod=None, block_size=32):
    block_mask = None if mask_mod is None else blocks(mask_mod, block_size=block_size)
    return lambda q, k, v: flex_attention(q, k, v, score_mod, block_mask)


def site_of(mask_mod=None, score_mod=None, **options):
    """The report on a call with these mods, whose result has been compared with eager's."""
    return compare(attending(mask_mod, score_mod), *operands(), **options).site


def runs_in_shader(site):
    return site.kernel == "flex" and "mask_outside_shader" not in site.rewrites
