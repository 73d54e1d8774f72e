"""Lowers a site to the C++ flash attention in csrc/."""

import platform
import sys
from dataclasses import replace

import torch

from attnpass.errors import Declined
from attnpass.lowering import planned
from attnpass.lowering.cpu import build, ops
from attnpass.lowering.kernel import Attended, Kernel, Skipping
from attnpass.masks.emit import Emitter
from attnpass.site import Site

MAX_LENGTH = 1 << 24
# A smaller plan takes less time to make in C++ than to look up in Python.
MIN_SCORES_TO_REUSE = 512 * 512


def check(site: Site, requested: bool) -> None:
    if site.result.device.type != "cpu":
        raise Declined("The tensors are not on the CPU.")
    if site.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise Declined(f"The kernel computes in float32, which is too narrow for {site.dtype}.")
    if max(planned.hint(site, axis.size) for axis in site.axes[2:]) > MAX_LENGTH:
        raise Declined(f"The sequence is longer than {MAX_LENGTH} tokens.")
    if not requested and _torch_has_matrix_units(site.dtype) and not site.dropout:
        raise Declined("torch's own kernel can use this processor's matrix units.")
    planned.check_plannable(site, requested)
    build.load()


def _torch_has_matrix_units(dtype: torch.dtype) -> bool:
    if dtype == torch.float32:
        return sys.platform == "darwin" and platform.machine() == "arm64"
    return bool(torch.cpu.get_capabilities().get("amx_bf16" if dtype == torch.bfloat16 else "amx_fp16"))


def emit(site: Site, emitter: Emitter) -> Attended:
    call = emitter.call
    inputs = planned.plan_inputs(site, emitter)
    reusable = planned.hint(site, site.axes.query.size * site.axes.key.size) >= MIN_SCORES_TO_REUSE
    op = ops.reusable_plan if reusable else ops.plan
    plan = planned.shared_plan(site, emitter, inputs, op, reusable) if inputs.code or inputs.bias else None
    seed = call(torch.randint, 1 << 62, (1,), device="cpu") if site.dropout else None
    # Backward reads the output, whose rounding shows in the gradients. Only eager's fused kernel does the same.
    wide = site.differentiable and site.dtype.itemsize == 2 and not site.merged_statistics
    results = call(
        ops.attend_differentiable if site.differentiable else ops.attend,
        *(emitter.whole(x.term, x.axes) for x in (site.query, site.key, site.value)),
        inputs.bias,
        planned.sinks(site, emitter),
        plan,
        seed,
        site.scale,
        site.softcap,
        site.mask.fill,
        site.dropout,
        planned.flags(site, inputs) | (planned.Flag.WIDE_OUTPUT.value if wide else 0),
    )
    attended = planned.attended(site, emitter, results)
    return replace(attended, out=emitter.builder.cast(attended.out, site.dtype))


CPU_FLASH = Kernel(
    "cpu_flash",
    "Flash attention in C++ that visits only the visible keys.",
    check,
    emit,
    reads_mask_values=True,
    skips=lambda site: Skipping.TILES,
)
