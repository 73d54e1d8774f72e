"""What the CUDA kernels can take."""

import sympy
import torch

from attnpass import compat
from attnpass.errors import Declined
from attnpass.lowering.kernel import require_expressed
from attnpass.site import Site

FLASH_DTYPES = (torch.float16, torch.bfloat16)
MAX_HEAD_SIZE = 256
_HEAD_SIZE_STEP = 8
MAX_GRID = 65535  # the fused kernels launch a block for each batch entry and each head
_MAX_HEAD_SIZE_IN_SMALL_MEMORY = 192  # for flash backward, on chips with less shared memory than an A100


def check_grid(site: Site) -> None:
    if not all(compat.guard(sympy.Le(axis.size, MAX_GRID), site.result) for axis in site.axes[:2]):
        raise Declined(f"CUDA's fused kernels take at most {MAX_GRID} batch entries and as many heads.")


def takes_flash(site: Site) -> bool:
    try:
        check_flash(site)
    except Declined:
        return False
    return True


def check_flash(site: Site) -> None:
    """Raises Declined unless the flash kernel takes Q, K and V."""
    size, fake = site.problem.query.axes[3].size, site.result
    require_expressed(site)
    if site.problem.has_extras:
        raise Declined("The flash kernel is not used for a softcap, sinks or log-sum-exp.")
    if site.problem.dtype not in FLASH_DTYPES:
        raise Declined(f"The flash kernel takes float16 and bfloat16, not {site.problem.dtype}.")
    if not site.problem.scale > 0:
        raise Declined("The flash kernel needs a positive scale.")
    if not site.place.modes.allows_flash:
        raise Declined("The program has switched the flash kernel off.")
    if not compat.guard(sympy.Eq(site.problem.value.axes[3].size, size), fake):
        raise Declined("The flash kernel needs K and V of one head size.")
    if not (compat.divides(_HEAD_SIZE_STEP, size, fake) and compat.guard(sympy.Le(size, MAX_HEAD_SIZE), fake)):
        raise Declined(f"The flash kernel needs a head size that is a multiple of 8, up to {MAX_HEAD_SIZE}.")
    check_grid(site)
    if fake.device.type == "cuda" and torch.cuda.is_available():  # a preview has no chip to ask
        _check_chip(site)


def _check_chip(site: Site) -> None:
    chip = torch.cuda.get_device_capability(site.result.device)
    if torch.version.hip or chip < (8, 0) or not torch.backends.cuda.is_flash_attention_available():
        raise Declined("The flash kernel needs an NVIDIA GPU from Ampere on, and a torch that was built with it.")
    large = sympy.Gt(site.problem.query.axes[3].size, _MAX_HEAD_SIZE_IN_SMALL_MEMORY)
    if site.differentiable and chip not in ((8, 0), (9, 0), (10, 0)) and compat.guard(large, site.result):
        raise Declined(f"On this GPU flash has gradients for head sizes up to {_MAX_HEAD_SIZE_IN_SMALL_MEMORY}.")
