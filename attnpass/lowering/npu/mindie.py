"""The kernel that MINDIE_SD_FA_TYPE names, for unmasked self-attention only: laser attention ignores masks."""

import os

import sympy
from torch import Tensor

from attnpass import compat
from attnpass.compat import npu
from attnpass.errors import Declined
from attnpass.graph import operators
from attnpass.lowering import as_written
from attnpass.lowering.kernel import Attended, Choice, Kernel
from attnpass.lowering.npu.arguments import arguments_for, emit_operands, require_python_operators
from attnpass.lowering.varlen import BNSD, ORDER
from attnpass.masks.emit import Emitter
from attnpass.plans.skipping import Skipping
from attnpass.site import Site

VARIABLE = "MINDIE_SD_FA_TYPE"
# Its third value, fused_attn_score, is fusion attention, which the other kernels call directly.
LASER, PROMPT_FLASH = "ascend_laser_attention", "prompt_flash_attn"
_MAX_HEAD_SIZE = {LASER: 128, PROMPT_FLASH: 512}
_PROMPT_FLASH_HEAD_SIZE_STEP = 16


def _attend(query: Tensor, key: Tensor, value: Tensor, layout: str, scale: float, op_type: str) -> Tensor:
    # mindiesd pads for the kernel, and itself turns to fusion attention for short sequences and on the Ascend 950.
    choice = {"opt_mode": "manual", "op_type": op_type, "layout": BNSD if op_type == LASER else layout}
    out: Tensor = npu.mindiesd().attention_forward(query, key, value, scale=scale, head_first=layout == BNSD, **choice)
    return out.to(query.dtype).contiguous()


_SCHEMA = "npu_mindiesd(Tensor query, Tensor key, Tensor value, str layout, float scale, str op_type) -> Tensor"
_ATTEND = operators.opaque(_SCHEMA, _attend, lambda query, *rest: query.new_empty(query.shape))


def select(site: Site, requested: bool) -> Choice:
    if site.axes.query.size != site.axes.key.size:
        raise Declined("The Q and KV lengths differ, or may differ.")
    if not site.problem.whole_mask.is_empty:
        raise Declined("The site has a mask, which laser attention would ignore.")
    if not npu.has_mindiesd():
        raise Declined("mindiesd is not installed.")
    op_type = os.environ.get(VARIABLE)
    compat.recompile_unless(lambda: os.environ.get(VARIABLE) == op_type, f"{VARIABLE} is unchanged")
    if op_type not in _MAX_HEAD_SIZE:
        raise Declined(f"{VARIABLE} is neither {LASER} nor {PROMPT_FLASH}.")
    arguments = arguments_for(site)  # within the limits of fusion attention, to which mindiesd may turn
    _check_limits(site, op_type)
    require_python_operators(site)
    if not site.place.destination.is_preview:
        try:
            npu.mindiesd()
        except Exception as error:  # its library is built for certain torch releases only
            raise Declined(f"mindiesd cannot be imported ({error}).") from error

    def emit(emitter: Emitter) -> Attended:
        operands = emit_operands(site, arguments, emitter)
        out = emitter.call(_ATTEND, *operands, arguments.layout, site.problem.scale, op_type)
        return Attended(emitter.builder.permute(out, ORDER[arguments.layout]))

    return Choice(emit, Skipping.NONE)


def _check_limits(site: Site, op_type: str) -> None:
    head_size = site.problem.query.axes[3].size
    if site.problem.is_grouped:
        raise Declined(f"{op_type} is used only where Q, K and V have one shape.")
    if site.differentiable or site.problem.dropout:
        raise Declined(f"{op_type} is for inference only.")
    if site.problem.dtype.itemsize != 2:
        raise Declined(f"{op_type} takes only float16 and bfloat16.")
    if not compat.guard(sympy.Le(head_size, _MAX_HEAD_SIZE[op_type]), site.result):
        raise Declined(f"{op_type} takes at most {_MAX_HEAD_SIZE[op_type]} features in a head.")
    if op_type == PROMPT_FLASH and not compat.divides(_PROMPT_FLASH_HEAD_SIZE_STEP, head_size, site.result):
        raise Declined(f"{op_type} needs a head size that is a multiple of {_PROMPT_FLASH_HEAD_SIZE_STEP}.")


NPU_MINDIESD = Kernel(
    "npu_mindiesd", f"The mindiesd kernel that {VARIABLE} names, without a mask.", as_written.or_else("laser", select)
)
