"""When MPS uses the two kernels that are built on torch's SDPA."""

from dataclasses import replace

from torch.fx import Node

from attnpass.compat import mps as compat_mps
from attnpass.errors import Declined
from attnpass.graph.operators import SNAPSHOT
from attnpass.lowering import as_written, sdpa, sliced
from attnpass.lowering.kernel import Choice
from attnpass.masks import algebra
from attnpass.masks.emit import Emitter
from attnpass.masks.terms import axes_in, leaves_in
from attnpass.plans.inputs import check_plannable
from attnpass.site import Site


def _may_hide_whole_keys(site: Site) -> bool:
    """Padding, or a mask that only its values tell about. A bias that differs by head is a real one."""
    keep, bias = site.problem.mask.keep, site.problem.mask.bias
    if any(leaves_in(part) or site.axes.query not in axes_in(part) for part in algebra.conjuncts(keep)):
        return True
    return bias is not None and bool(leaves_in(bias)) and site.axes.head not in axes_in(bias)


def _select_sliced(site: Site, requested: bool) -> Choice:
    choice = sliced.select(site, True)
    check_plannable(site, requested)
    if _may_hide_whole_keys(site):
        return replace(choice, rewrites=("trim_keys",))
    # Where eager goes block by block, no other kernel is left that skips hidden ones.
    if not requested and site.eager.builds_mask:
        raise Declined("The mask has no keys to trim that would pay for a host sync.")
    return choice


def _select_whole(site: Site, requested: bool) -> Choice:
    if site.problem.causal and site.problem.dtype.itemsize == 2 and compat_mps.half_precision_causal_flag_leaks():
        raise Declined("Before torch 2.13, `is_causal` on MPS attends to future keys in half precision.")
    return sdpa.select(site, requested, sdpa.Dialect(_attend))


def _attend(site: Site, operands: list[Node], mask: Node | None, emitter: Emitter) -> Node:
    if compat_mps.sdpa_misreads_permuted_operands():
        # A compiler may take `contiguous` out.
        operands = [emitter.call(SNAPSHOT, x) for x in operands]
    return sdpa.attend(site, operands, mask, emitter)


SLICED_SDPA = replace(sliced.SLICED_SDPA, select=_select_sliced)
SDPA = replace(sdpa.SDPA, select=as_written.unless_improved(_select_whole))
