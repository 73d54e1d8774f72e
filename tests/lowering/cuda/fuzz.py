"""The fuzzer for the CUDA kernels, on CPU tensors: TRITON_INTERPRET=1 python -m tests.lowering.cuda.fuzz"""

import contextlib
import random
from dataclasses import replace
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnpass
from attnpass.lowering.cuda import limits
from tests.fuzz import command, compare, programs
from tests.lowering.cuda import stand_in

SEQUENCE_TESTS = [
    "j <= i",
    "j <= i + (S - L)",
    "j > i + (S - L) - 9",
    "(i - j).abs() <= 5",
    "j <= i + offset",
    "pad.bool()[:, None, None]",
    "pad.bool().flip(-1)[:, None, None]",
    "ids[:, None, :L, None] == ids[:, None, None, :S]",
    "ids[:, None, :L, None] % 2 == ids[:, None, None, :S] % 2",
    "ids[:, None, :L, None] != 1",
    "dense[:, :1]",
    "j <= i + stamps[0, 0]",
    "(i - j).abs() <= limit",
    "stamps[:, None, :L, None] - stamps[:, None, None, :S] == 0",
]


def write_program(seed):
    """The general fuzzer's program for a CUDA kernel. Few of those have ranges and ids, so some get another mask."""
    rng, program = random.Random(seed), programs.write_program(seed)
    kernel = rng.choice(["gpu_flash", "gpu_flash", "sdpa"])
    if rng.random() < 0.35:
        keep = " & ".join(f"({test})" for test in rng.sample(SEQUENCE_TESTS, rng.randint(1, 3)))
        fill = rng.choice(["float('-inf')", "torch.finfo(dtype).min"])
        steps = rng.choice(
            [
                ["return F.scaled_dot_product_attention(q, k, v, keep, enable_gqa=True)"],
                [f"return (q @ k.mT / 3).masked_fill(~keep, {fill}).softmax(-1) @ v"],
                [f"return (q @ k.mT / 3 + torch.where(keep, 0, torch.tensor({fill}, dtype=dtype))).softmax(-1) @ v"],
            ]
        )
        repeat = ["k, v = (x.repeat_interleave(G, 1) for x in (k, v))"] * ("softmax" in steps[0])
        lines = [f"keep = {keep}", *["keep = keep.contiguous().sort(0).values"] * (rng.random() < 0.2), *repeat, *steps]
        source = "".join(program.source.splitlines(keepends=True)[:3]) + "".join(f"    {x}\n" for x in lines)
        program = _FlashProgram(**{**vars(program), "source": source, "gradients": rng.random() < 0.5})
    return replace(program, kernel=kernel)


class _FlashProgram(programs.Program):
    def _inputs(self, batch, queries, keys, size, value_size):
        return super()._inputs(batch, queries, keys, 8, 8)


@contextlib.contextmanager
def as_on_cuda():
    with contextlib.ExitStack() as stack:
        # float32 shows errors that half precision would hide.
        stack.enter_context(mock.patch.object(limits, "FLASH_DTYPES", (*limits.FLASH_DTYPES, torch.float32)))
        # The CPU's fused kernel has a gradient of its own on rows that are all finfo.min.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(mock.patch.object(torch.backends.cuda, "flash_sdp_enabled", lambda: True))
        stack.enter_context(attnpass.use(target="cuda"))
        yield


def run_seed(seed):
    with as_on_cuda():
        return compare.run_program(write_program(seed))


if __name__ == "__main__":
    with stand_in.flash_on_cpu(), as_on_cuda():
        command.main(__doc__, write_program)
