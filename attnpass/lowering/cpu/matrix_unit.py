"""Whether cpu_flash should run bfloat16 on this processor's matrix unit. A check and a timing decide, once."""

import functools
import math

import torch
import torch.nn.functional as F

from attnpass import compat
from attnpass.lowering import cache
from attnpass.lowering.cpu import build, ops
from attnpass.lowering.planned import Flag


@functools.cache
def wins() -> bool:
    """Without a mask, where torch's own kernel is at its best."""
    facts = compat.cpu_capabilities().get("cpu_name"), torch.get_num_threads(), build.compiler_flags()
    file = cache.verdict_file("matrix_unit", facts, build.SOURCES.iterdir())
    if (verdict := cache.read_verdict(file)) is None:
        cache.write_verdict(file, verdict := _is_right_and_faster())
    return bool(verdict)


def _is_right_and_faster() -> bool:
    heads, generator = max(8, torch.get_num_threads()), torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, heads, 1001, 64, generator=generator, dtype=torch.bfloat16, device="cpu")
    ours = functools.partial(ops.attend, q, k, v, *[None] * 4, 0.125, 0.0, -math.inf, 0.0, Flag.MATRIX_UNIT.value)
    theirs = functools.partial(F.scaled_dot_product_attention, q, k, v)
    try:
        is_right = torch.allclose(ours()[0], theirs(), atol=1e-2, rtol=0)
    except RuntimeError:
        return False
    return is_right and cache.seconds(ours, q.device) < cache.seconds(theirs, q.device)
