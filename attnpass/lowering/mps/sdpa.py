"""When MPS uses the two kernels that are built on torch's SDPA."""

from dataclasses import replace

from attnpass.compat import mps as compat_mps
from attnpass.errors import Declined
from attnpass.lowering import planned, sdpa, sliced
from attnpass.lowering.mps.statistics import ignoring_unread_statistics
from attnpass.masks import algebra
from attnpass.masks.terms import TRUE, axes_in, leaves_in
from attnpass.site import Site


def _may_hide_whole_keys(site: Site) -> bool:
    """Padding, or a mask that only its values tell about. A bias that differs by head is a real one."""
    keep, bias = site.mask.keep, site.mask.bias
    parts = [] if keep is TRUE else algebra.conjuncts(keep)
    if any(leaves_in(part) or site.axes.query not in axes_in(part) for part in parts):
        return True
    return bias is not None and bool(leaves_in(bias)) and site.axes.head not in axes_in(bias)


def _check_sliced(site: Site, requested: bool) -> None:
    sliced.check(site, True)
    planned.check_plannable(site, requested)
    # A flex_attention call that gets here has no other kernel that skips hidden blocks.
    if not (requested or site.spelling == "flex" or _may_hide_whole_keys(site)):
        raise Declined("The mask has no keys to trim that would pay for a host sync.")


def _check_whole(site: Site, requested: bool) -> None:
    sdpa.check(site, requested)
    if "causal_flag" in site.rewrites and site.dtype.itemsize == 2 and compat_mps.half_precision_causal_flag_leaks():
        raise Declined("Before torch 2.13, `is_causal` on MPS attends to future keys in half precision.")


SLICED_SDPA = ignoring_unread_statistics(
    replace(
        sliced.SLICED_SDPA,
        check=_check_sliced,
        rewrites=lambda site: ["trim_keys"] if _may_hide_whole_keys(site) else [],
    )
)
SDPA = ignoring_unread_statistics(replace(sdpa.SDPA, check=_check_whole))
