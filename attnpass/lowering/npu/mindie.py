"""The kernel that MINDIE_SD_FA_TYPE names, for unmasked self-attention only: laser attention ignores masks."""

import os

import sympy
import torch
from torch import Tensor

from attnpass import compat
from attnpass.compat import npu
from attnpass.errors import Declined
from attnpass.lowering.kernel import Attended, Kernel
from attnpass.lowering.npu.operands import emit_operands, heads_first, layout_of
from attnpass.lowering.npu.reading import read
from attnpass.lowering.npu.vendor import BNSD
from attnpass.masks.emit import Emitter
from attnpass.site import Site

VARIABLE = "MINDIE_SD_FA_TYPE"
# Its third value, fused_attn_score, is fusion attention, which the other kernels call directly.
LASER, PROMPT_FLASH = "ascend_laser_attention", "prompt_flash_attn"
_MAX_HEAD_SIZE = {LASER: 128, PROMPT_FLASH: 512}
_PROMPT_FLASH_HEAD_SIZE_STEP = 16


@torch.library.custom_op("attnpass::npu_mindiesd", mutates_args=())
def _attend(query: Tensor, key: Tensor, value: Tensor, layout: str, scale: float, op_type: str) -> Tensor:
    # mindiesd pads for the kernel, and itself turns to fusion attention for short sequences and on the Ascend 950.
    choice = {"opt_mode": "manual", "op_type": op_type, "layout": BNSD if op_type == LASER else layout}
    out: Tensor = npu.mindiesd().attention_forward(query, key, value, scale=scale, head_first=layout == BNSD, **choice)
    return out.to(query.dtype).contiguous()


_attend.register_fake(lambda query, *rest: query.new_empty(query.shape))


def check(site: Site, requested: bool) -> None:
    if site.cross_attention:
        raise Declined("The Q and KV lengths differ, or may differ.")
    if site.spelling == "laser":
        return
    if not site.whole_mask.is_empty:
        raise Declined("The site has a mask, which laser attention would ignore.")
    if not npu.has_mindiesd():
        raise Declined("mindiesd is not installed.")
    op_type = os.environ.get(VARIABLE)
    compat.recompile_unless(lambda: os.environ.get(VARIABLE) == op_type, f"{VARIABLE} is unchanged")
    if op_type not in _MAX_HEAD_SIZE:
        raise Declined(f"{VARIABLE} is neither {LASER} nor {PROMPT_FLASH}.")
    read(site)  # the limits of fusion attention, to which mindiesd may turn
    _check_limits(site, op_type)


def _check_limits(site: Site, op_type: str) -> None:
    head_size = site.query.axes[3].size
    if site.axes.query.size != site.axes.key.size or site.key.axes[1].size != site.axes.head.size:
        raise Declined(f"{op_type} is used only where Q, K and V have one shape.")
    if site.differentiable or site.dropout:
        raise Declined(f"{op_type} is for inference only.")
    if site.dtype.itemsize != 2:
        raise Declined(f"{op_type} takes only float16 and bfloat16.")
    if not compat.guard(sympy.Le(head_size, _MAX_HEAD_SIZE[op_type]), site.result):
        raise Declined(f"{op_type} takes at most {_MAX_HEAD_SIZE[op_type]} features in a head.")
    if op_type == PROMPT_FLASH and not compat.divides(_PROMPT_FLASH_HEAD_SIZE_STEP, head_size, site.result):
        raise Declined(f"{op_type} needs a head size that is a multiple of {_PROMPT_FLASH_HEAD_SIZE_STEP}.")


def emit(site: Site, emitter: Emitter) -> Attended | None:
    if site.spelling == "laser":
        return None
    layout = layout_of(site)
    operands = emit_operands(site, emitter, layout, site.dtype)
    out = emitter.call(torch.ops.attnpass.npu_mindiesd.default, *operands, layout, site.scale, os.environ[VARIABLE])
    return Attended(heads_first(out, emitter, layout))


NPU_MINDIESD = Kernel("npu_mindiesd", f"The mindiesd kernel that {VARIABLE} names, without a mask.", check, emit)
