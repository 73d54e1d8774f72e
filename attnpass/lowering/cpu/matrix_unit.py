"""Whether cpu_flash should run bfloat16 on this processor's matrix unit. A check and a timing decide, once."""

import functools

import torch
import torch.nn.functional as F

from attnpass import compat
from attnpass.lowering import cache
from attnpass.lowering.cpu import build, ops
from attnpass.lowering.planned import Flag


@functools.cache
def wins(backward: bool) -> bool:
    """Without a mask, where torch's own kernel is at its best."""
    facts = compat.cpu_capabilities().get("cpu_name"), torch.get_num_threads(), build.compiler_flags(), backward
    file = cache.verdict_file("matrix_unit", facts, build.SOURCES.iterdir())
    if (verdict := cache.read_verdict(file)) is None:
        with torch.inference_mode(False), torch.enable_grad():
            cache.write_verdict(file, verdict := _is_right_and_faster(backward))
    return bool(verdict)


def _is_right_and_faster(backward: bool) -> bool:
    heads, generator = max(8, torch.get_num_threads()), torch.Generator().manual_seed(0)
    *operands, grad = torch.randn(4, 1, heads, 1001, 64, generator=generator, dtype=torch.bfloat16, device="cpu")
    q, k, v = (x.clone().requires_grad_(backward) for x in operands)

    def results(out: torch.Tensor) -> torch.Tensor:
        return torch.cat([out, *torch.autograd.grad(out, (q, k, v), grad)]) if backward else out

    def ours() -> torch.Tensor:
        return results(
            ops.attend_differentiable(q, k, v, *[None] * 4, 0.125, 0.0, None, 0.0, Flag.MATRIX_UNIT.value)[0]
        )

    def theirs() -> torch.Tensor:
        return results(F.scaled_dot_product_attention(q, k, v))

    try:
        is_right = torch.allclose(ours(), theirs(), atol=1e-2, rtol=0)
    except RuntimeError:
        return False
    return is_right and cache.seconds(ours, q.device) < cache.seconds(theirs, q.device)
