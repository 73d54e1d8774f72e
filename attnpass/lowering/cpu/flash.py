"""Lowers a site to the C++ flash attention in csrc/."""

import functools
import platform
import sys

import sympy
import torch

from attnpass import compat
from attnpass.errors import Declined
from attnpass.lowering import planned
from attnpass.lowering.cpu import build, matrix_unit, ops
from attnpass.lowering.kernel import Attended, Choice, Kernel, require_expressed
from attnpass.masks.emit import Emitter
from attnpass.plans.inputs import PlanInputs, check_plannable
from attnpass.plans.skipping import Skipping
from attnpass.site import Site

MAX_LENGTH = 1 << 24
# A smaller plan takes less time to make in C++ than to look up in Python.
MIN_SCORES_TO_REUSE = 512 * 512
FEW_QUERIES, FEW_KEYS = 4, 40


def select(site: Site, requested: bool) -> Choice:
    if site.result.device.type != "cpu":
        raise Declined("The tensors are not on the CPU.")
    if site.problem.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise Declined(f"The kernel computes in float32, which is too narrow for {site.problem.dtype}.")
    if max(site.hint(axis.size) for axis in site.axes[2:]) > MAX_LENGTH:
        raise Declined(f"The sequence is longer than {MAX_LENGTH} tokens.")
    require_expressed(site)
    site = planned.without_unread_rows(site)
    check_plannable(site, requested)
    build.load()
    dtype, has_units = site.problem.dtype, _torch_has_matrix_units(site.problem.dtype)
    uses_units = has_units and dtype == torch.bfloat16 and matrix_unit.wins(site.differentiable)
    if has_units and not (uses_units or requested or site.problem.dropout or _waits_for_memory(site)):
        raise Declined("torch's own kernel can use this processor's matrix units.")
    return Choice(functools.partial(_emit, site, uses_units), Skipping.TILES, reads_mask_values=True)


def _waits_for_memory(site: Site) -> bool:
    """No matrix unit helps then. Under dynamic shapes, each side of the limits gets a graph of its own."""
    return site.holds(sympy.Le(site.axes.query.size, FEW_QUERIES)) or site.holds(sympy.Le(site.axes.key.size, FEW_KEYS))


def _torch_has_matrix_units(dtype: torch.dtype) -> bool:
    if dtype == torch.float32:
        return sys.platform == "darwin" and platform.machine() == "arm64"
    return bool(compat.cpu_capabilities().get("amx_bf16" if dtype == torch.bfloat16 else "amx_fp16"))


def _emit(site: Site, uses_units: bool, emitter: Emitter) -> Attended:
    problem, call, inputs = site.problem, emitter.call, PlanInputs.of(site, emitter)
    op = ops.reusable_plan if site.hint(site.axes.query.size * site.axes.key.size) >= MIN_SCORES_TO_REUSE else ops.plan
    plan = inputs.plan(op, site, emitter) if inputs.code or inputs.bias else None
    # Backward reads the output, whose rounding shows in the gradients. Only eager's fused kernel does the same.
    # With few keys it has no need of the output.
    reads_output = site.differentiable and sympy.Le(site.axes.key.size, FEW_KEYS) is not sympy.true
    wide = reads_output and problem.dtype.itemsize == 2 and not site.eager.merged_statistics
    flags = planned.flags(site, inputs.bias_by_distance) | (planned.Flag.WIDE_OUTPUT.value if wide else 0)
    flags |= planned.Flag.MATRIX_UNIT.value if uses_units else 0
    tensors = *planned.tensors(site, inputs, emitter), plan, planned.seed(site, emitter)
    attend = ops.attend_differentiable if site.differentiable else ops.attend
    return planned.attended(site, emitter, call(attend, *tensors, *planned.numbers(site, flags)))


CPU_FLASH = Kernel("cpu_flash", "Flash attention in C++ that visits only the visible keys.", select)
