"""One call of torch's SDPA, with the smallest mask that says the same."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch.fx import Node

from attnpass.errors import Declined
from attnpass.lowering.empty_rows import sure_keys
from attnpass.lowering.kernel import Attended, Kernel, Skipping
from attnpass.masks import algebra, pointwise
from attnpass.masks.emit import Emitter
from attnpass.masks.scores import Mask
from attnpass.masks.terms import TRUE, Term, float_dtype
from attnpass.site import Operand, Site

# SDPA can only add a fill. From here down, adding it and overwriting with it differ by less than they round.
_OVERWRITING_FILL = -1e9


def check_features(site: Site) -> None:
    if site.unexpressed:
        raise Declined(site.unexpressed)
    if site.softcap or site.sinks is not None or site.wants_statistics:
        raise Declined("SDPA has no softcap, sinks or log-sum-exp.")
    check_backends(site)


def check_backends(site: Site) -> None:
    if site.spelling != "sdpa" and not site.lifter.index.modes[site.anchor].allows_math:
        raise Declined("The program has switched SDPA's math backend off, so a new SDPA call might find no kernel.")


def check(site: Site, requested: bool) -> None:
    mask = site.mask
    check_features(site)
    if _overwrites_finitely(mask):
        if mask.fill > _OVERWRITING_FILL or mask.bias is not None:
            raise Declined(f"Hidden scores are overwritten with {mask.fill:g}, and SDPA can only add to them.")
        if site.dropout:
            raise Declined("Rows without a visible key would lose their dropout.")
    finite = mask.bias is not None or (mask.keep is not TRUE and mask.adds_score and mask.fill != -math.inf)
    if site.differentiable and site.spelling != "sdpa" and finite:
        raise Declined("SDPA's fused gradient is wrong for a row that only a large finite fill or bias hides.")
    if site.score_dtype is not None and (mask.bias is not None or mask.fill > -1e30) and mask.adds_score:
        raise Declined("Eager rounds the masked scores to 16 bits, which SDPA does not, and empty rows would differ.")
    if finite and not _stays(site) and (rounds_bias(site) or _loses_fill(site)):
        raise Declined(f"SDPA takes its mask in {site.dtype}, which cannot hold this fill or bias.")


def rounds_bias(site: Site) -> bool:
    """SDPA takes a bias in the dtype of Q, which may be narrower than eager's scores."""
    dtype = None if site.mask.bias is None else float_dtype(site.mask.bias)
    return dtype is not None and dtype.itemsize > site.dtype.itemsize and site.score_dtype is None


def _loses_fill(site: Site) -> bool:
    """Whether a finite fill would become -inf, in a mask that may hide a whole row."""
    fill = site.mask.fill
    overflows = fill != -math.inf and pointwise.number(pointwise.constant(fill, site.dtype)) == -math.inf
    return overflows and not sure_keys(site.whole_mask.keep, site.axes)


def _overwrites_finitely(mask: Mask) -> bool:
    return mask.keep is not TRUE and not mask.adds_score and mask.fill != -math.inf


def _stays(site: Site) -> bool:
    return site.spelling == "sdpa" and not set(site.rewrites) - {"logical_not"}


def emit(site: Site, emitter: Emitter) -> Attended | None:
    if _stays(site):
        return None
    mask = site.mask if site.mask.is_empty else site.whole_mask
    call = emitter.call
    overwrites = not mask.adds_score and mask.keep is not TRUE
    # The repairs for overwritten scores work head by head.
    keys_and_values = repeated_heads(site) if overwrites else [site.key, site.value]
    query, key, value = (emitter.whole(x.term, x.axes) for x in (site.query, *keys_and_values))
    poisoned = None
    if overwrites:
        key, poisoned = without_bad_keys(key, site, mask, emitter)
    added = None if mask.is_empty else emitter.tensor(mask_term(site, mask), site.axes)
    options = {"dropout_p": site.dropout, "is_causal": site.causal and added is None, "scale": site.scale}
    grouped = keys_and_values[0].axes[1] != site.axes.head
    out = call(F.scaled_dot_product_attention, query, key, value, added, **options, enable_gqa=grouped)
    if _overwrites_finitely(mask):
        seen = call(torch.any, emitter.tensor(mask.keep, site.axes), -1, keepdim=True)
        out = call(torch.where, seen, out, call(torch.mean, value, -2, keepdim=True))
    if site.empty_rows == "nan" and added is not None and (mask.fill == -math.inf or mask.bias is not None):
        finite = added if _is_boolean(mask) else call(torch.ne, added, -math.inf)
        out = call(torch.where, call(torch.any, finite, -1, keepdim=True), out, math.nan)
    return Attended(out if poisoned is None else call(torch.where, poisoned, math.nan, out))


def skips(site: Site) -> Skipping:
    return Skipping.SOME if site.causal and site.mask.is_empty else Skipping.NONE


def _is_boolean(mask: Mask) -> bool:
    return mask.bias is None and mask.fill == -math.inf


def mask_term(site: Site, mask: Mask) -> Term:
    return mask.keep if _is_boolean(mask) else mask.as_bias(site.dtype)


def repeated_heads(site: Site) -> list[Operand]:
    """K and V with a head for each head of Q."""
    head, kv_head = site.axes.head, site.key.axes[1]
    if head == kv_head:
        return [site.key, site.value]
    group = algebra.floor_div(head.size, kv_head.size)
    repeated = {kv_head: algebra.floor_div(head, group)}
    return [
        replace(x, term=algebra.substitute(x.term, repeated), axes=(x.axes[0], head, *x.axes[2:]))
        for x in (site.key, site.value)
    ]


def without_bad_keys(key: Node, site: Site, mask: Mask, emitter: Emitter) -> tuple[Node, Node]:
    """Overwriting hides a NaN in K and adding does not. Returns K without such rows, and the queries that see one."""
    call, keep = emitter.call, emitter.tensor(mask.keep, site.axes)
    is_unused = call(torch.logical_not, call("unsqueeze", call(torch.any, keep, -2), -1))
    # An infinite key that some query sees need not give NaN, so it stays.
    is_bad = call(torch.logical_or, call(torch.isnan, key), call(torch.logical_and, call(torch.isinf, key), is_unused))
    bad = call(torch.any, is_bad, -1, keepdim=True)
    # As a product, this reads the mask once for all heads.
    counts = call(torch.einsum, "bhqk,bhkd->bhqd", *(emitter.builder.cast(x, site.dtype) for x in (keep, bad)))
    return call("masked_fill", key, bad, 0), call(torch.gt, counts, 0)


SDPA = Kernel("sdpa", "One call of torch's scaled_dot_product_attention.", check, emit, skips=skips)
