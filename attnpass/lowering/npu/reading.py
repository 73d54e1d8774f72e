"""How fusion attention takes a site's mask, and whether it can take the site at all. Nothing here edits the graph."""

import math
from dataclasses import dataclass, replace

import sympy
import torch
from sympy.logic.boolalg import Boolean

from attnpass import compat
from attnpass.compat import npu
from attnpass.errors import Declined
from attnpass.graph.nodes import example
from attnpass.lowering.npu import vendor
from attnpass.lowering.planned import MAX_TABLE_FOR_FLEX, hint
from attnpass.masks import pointwise
from attnpass.masks.describe import band
from attnpass.masks.lift import Origin
from attnpass.masks.scores import Mask
from attnpass.masks.terms import TRUE, Const, Op, Term, float_dtype, is_size, leaves_in
from attnpass.site import Site

# Adding this much to a score leaves nothing of the score.
SWALLOWING_FILL = -(2.0**100)
# A score overwritten with this much has no weight beside a visible one.
_WEIGHTLESS_FILL = -1e9


@dataclass(frozen=True)
class Reading:
    dtype: torch.dtype  # that the kernel runs in
    keep: Boolean = TRUE  # what its boolean mask or its window must let through
    added: Term | None = None  # what goes through `pse`
    averages_empty_rows: bool = False  # the fill is finite, so a row without a visible key weighs all keys alike


def read(site: Site) -> Reading:
    """Raises Declined for a site that fusion attention cannot take."""
    if site.unexpressed:
        raise Declined(site.unexpressed)
    if site.softcap or site.sinks is not None or site.wants_statistics:
        raise Declined("Fusion attention is not used for a softcap, sinks or log-sum-exp.")
    if site.dtype not in vendor.DTYPES:
        raise Declined(f"Fusion attention does not take {site.dtype}.")
    reading = _read_mask(site)
    _check_sizes(site, reading.dtype)
    _check_chip(site)
    return reading


def _read_mask(site: Site) -> Reading:
    mask = site.whole_mask
    if isinstance(mask.bias, Const) and mask.bias.value == 0:
        mask = replace(mask, bias=None)
    if mask.keep is TRUE:
        mask = Mask(bias=mask.bias)
    if mask.bias is None and mask.fill == -math.inf:
        return Reading(site.dtype, mask.keep)
    if mask.bias is None and not site.dropout and mask.fill <= (-1e30 if mask.adds_score else _WEIGHTLESS_FILL):
        return Reading(site.dtype, mask.keep, averages_empty_rows=True)
    if not mask.adds_score and mask.fill != -math.inf:
        raise Declined(f"Hidden scores are overwritten with {mask.fill:g}, and `pse` can only add to them.")
    if site.score_dtype is not None and mask.adds_score and (mask.bias is not None or mask.fill > -1e30):
        raise Declined("Eager rounds the masked scores to 16 bits, which the kernel does not; empty rows would differ.")
    if site.differentiable and mask.bias is not None and _needs_gradient(mask.bias, site):
        raise Declined("The bias needs a gradient, and torch_npu's fake kernel gives `pse` none.")
    return _read_bias(site, mask)


def _read_bias(site: Site, mask: Mask) -> Reading:
    """A fill such as -10000 is a bias too: large enough scores outweigh it, and empty rows attend through it."""
    sums = mask.bias is not None and mask.adds_bias and mask.fill != -math.inf
    if mask.bias is not None and not sums:
        mask = replace(mask, bias=_before_widening(mask.bias))
    # `pse` has the dtype of Q. Rather than round the bias, the kernel runs in float32.
    exact = pointwise.constant(mask.fill, site.dtype).value == mask.fill and not (sums and site.spelling != "sdpa")
    if mask.bias is not None:
        # float16 has no finite value low enough to stand for a -inf in the bias.
        exact = exact and float_dtype(mask.bias) == site.dtype != torch.float16
    # Q takes the scale first, which only a power of two does without rounding.
    exact = exact and math.frexp(site.scale)[0] == 0.5 and site.scale <= 1
    dtype = site.dtype if exact else torch.float32
    # `pse` alone would do, but a window saves work, and only a boolean mask stops a NaN in a hidden key.
    masks_too = mask.fill == -math.inf and (not mask.adds_score or static_window(site, mask.keep) is not None)
    return Reading(dtype, mask.keep if masks_too else TRUE, mask.as_bias(dtype))


def _before_widening(bias: Term) -> Term:
    while isinstance(bias, Op) and bias.signature.op is pointwise.CAST:
        source = float_dtype(bias.operands[0])
        if source is None or source.itemsize >= bias.signature.result.itemsize:
            break
        bias = bias.operands[0]
    return bias


def _needs_gradient(bias: Term, site: Site) -> bool:
    origins = (site.lifter.origins[leaf] for leaf in leaves_in(bias))
    return any(isinstance(x, Origin) and getattr(example(x.node), "requires_grad", False) for x in origins)


def _check_sizes(site: Site, dtype: torch.dtype) -> None:
    axes, head_size = site.axes, site.query.axes[3].size
    limits = {
        "sequences in a batch": (axes.batch.size, vendor.MAX_BATCH),
        "heads": (axes.head.size, vendor.MAX_HEADS),
        "queries": (axes.query.size, vendor.MAX_TOKENS),
        "keys": (axes.key.size, vendor.MAX_TOKENS),
        "features in a head": (head_size, vendor.MAX_HEAD_SIZE),
    }
    for what, (size, limit) in limits.items():
        if not compat.guard(sympy.Le(size, limit), site.result):
            raise Declined(f"Fusion attention takes at most {limit} {what}.")
    if not compat.guard(sympy.Eq(site.value.axes[3].size, head_size), site.result):
        raise Declined("Fusion attention needs K and V of one shape.")
    step = vendor.FLOAT32_HEAD_SIZE_STEP
    if dtype == torch.float32 and not compat.divides(step, head_size, site.result):
        raise Declined(f"In float32 the head size must be a multiple of {step}.")
    if site.dropout == 1:
        raise Declined("Fusion attention cannot drop every weight.")


def _check_chip(site: Site) -> None:
    if site.result.device.type != "npu":
        return  # a preview, which has no chip to ask
    if npu.soc_version() < vendor.ASCEND_910B:
        raise Declined("Fusion attention needs an Ascend 910B or a later chip.")
    if site.dropout and not vendor.takes_v3():
        raise Declined("On the Ascend 950 a compiled call can lose the dropout seed that backward needs.")


def static_window(site: Site, keep: Boolean) -> vendor.Window | None:
    """The window that says all of `keep`, if the sizes alone decide that."""
    query, key = site.axes.query, site.axes.key
    behind, ahead, others = band(keep, query, key)
    if others or not all(limit is None or is_size(limit) for limit in (behind, ahead)):
        return None
    return vendor.window_of(behind, ahead, sympy.expand(key.size - query.size))


def check_table_for_flex(site: Site, shape: tuple[sympy.Expr, ...]) -> None:
    if site.spelling == "flex" and hint(site, sympy.prod(shape)) > MAX_TABLE_FOR_FLEX:
        raise Declined("A mod would have to be evaluated into a large query x key tensor.")
