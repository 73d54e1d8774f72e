"""SDPA on CUDA: without a mask where a flag says the same, and with eager's empty rows for hand-written attention."""

import math
import operator
from dataclasses import replace

import sympy
import torch
import torch.nn.functional as F
from torch.fx import Node

from attnpass import compat
from attnpass.compat import cuda
from attnpass.errors import Declined
from attnpass.lowering import empty_rows, sdpa
from attnpass.lowering.cuda.limits import check_flash
from attnpass.lowering.cuda.reading import Reading, has_tame_bias, plain_mask, read, sure_keys
from attnpass.lowering.kernel import Attended, Skipping
from attnpass.masks import algebra, pointwise
from attnpass.masks.emit import Emitter
from attnpass.masks.scores import Mask
from attnpass.masks.terms import TRUE, float_dtype
from attnpass.site import Site

# Beside a fill down to here, float32 keeps as much of a row's log-sum-exp as it does of eager's scores.
_MODERATE_FILL = torch.finfo(torch.float16).min


def _reading(site: Site) -> Reading | None:
    """None leaves the site to the portable kernel."""
    if site.unexpressed or site.softcap or site.sinks is not None or site.wants_statistics:
        return None
    reading = read(site)
    if reading is None or (reading.bias is not None and _rounds_bias(site)):
        return None
    return reading if site.spelling != "sdpa" or _flag(site, reading) == "causal_from_end" else None


def _rounds_bias(site: Site) -> bool:
    """SDPA takes a bias in the dtype of Q, which may be narrower than eager's scores."""
    dtype = None if site.mask.bias is None else float_dtype(site.mask.bias)
    return dtype is not None and dtype.itemsize > site.dtype.itemsize and site.score_dtype is None


def _flag(site: Site, reading: Reading) -> str | None:
    """The name of the rewrite by which a flag stands for the whole mask."""
    query, key = site.axes.query, site.axes.key
    if reading.bias is not None or reading.keep is TRUE or not site.scale > 0:
        return None
    if reading.keep == site.axes.causal:
        return "causal_flag"
    if reading.keep != algebra.at_least(query.value + key.size - query.size, key.value):
        return None
    try:
        check_flash(site)
    except Declined:
        return None
    return "causal_from_end" if compat.guard(sympy.Ge(key.size, query.size), site.result) else None


def _adds_harmlessly(site: Site) -> bool:
    """Whether SDPA's gradient is right although a moderate fill is added as written."""
    mask = plain_mask(site)
    if not mask.adds_score or not has_tame_bias(mask, site.axes) or _rounds_bias(site):
        return False
    keeps_digits = mask.fill >= _MODERATE_FILL and site.score_dtype is None
    return bool(sure_keys(mask.keep, site.axes)) or (keeps_digits and (mask.bias is None or site.dtype.itemsize > 2))


def check(site: Site, requested: bool) -> None:
    if _reading(site) is None:
        # All that the portable kernel asks beyond the site's features is about its mask.
        sdpa.check(replace(site, mask=Mask()) if _adds_harmlessly(site) else site, requested)


def rewrites(site: Site) -> list[str]:
    flag = None if (reading := _reading(site)) is None else _flag(site, reading)
    return [] if flag is None or flag in site.rewrites else [flag]


def skips(site: Site) -> Skipping:
    return Skipping.SOME if rewrites(site) else sdpa.skips(site)


def emit(site: Site, emitter: Emitter) -> Attended | None:
    if (reading := _reading(site)) is None:
        return sdpa.emit(site, emitter)
    flag, call = _flag(site, reading), emitter.call
    from_end = flag == "causal_from_end" and cuda.has_kernel(cuda.FLASH, site.result.device)
    if not (from_end or flag == "causal_flag" or plain_mask(site).is_empty):
        return Attended(_masked(site, reading, emitter))
    operands = sdpa.operands(site, Mask(), emitter)
    if from_end:
        return Attended(call(operator.getitem, call(cuda.FLASH, *operands, site.dropout, True, scale=site.scale), 0))
    options = {"dropout_p": site.dropout, "is_causal": flag is not None, "scale": site.scale}
    return Attended(call(F.scaled_dot_product_attention, *operands, **options, enable_gqa=sdpa.groups(site, Mask())))


def _masked(site: Site, reading: Reading, emitter: Emitter) -> Node:
    """The kernels disagree about a row without a key, so they get none: such rows are opened, and put right after."""
    call = emitter.call
    mask = Mask(reading.keep, reading.bias, adds_score=site.mask.adds_score)
    query, key, value = sdpa.operands(site, mask, emitter)
    poisoned = None
    if not mask.adds_score and mask.keep is not TRUE:
        key, poisoned = sdpa.without_bad_keys(key, site, mask, emitter)
    given, seen = _given_mask(site, reading, emitter)
    drops_empty_rows = reading.averages and site.dropout > 0
    if seen is not None and drops_empty_rows:
        query, key = _without_scores(query, key, seen, site, emitter)
    out = call(F.scaled_dot_product_attention, query, key, value, given, dropout_p=site.dropout, scale=site.scale)
    if seen is not None and not drops_empty_rows:
        out = empty_rows.restored(out, seen, site, reading.averages, emitter)
    return out if poisoned is None else call(torch.where, poisoned, math.nan, out)


def _given_mask(site: Site, reading: Reading, emitter: Emitter) -> tuple[Node, Node | None]:
    """The mask with its empty rows opened, and which rows have a key. Equal masks get the same nodes."""
    call, keep = emitter.call, emitter.tensor(reading.keep, site.axes)
    bias = None if reading.bias is None else emitter.tensor(pointwise.as_float(reading.bias, site.dtype), site.axes)

    def make() -> tuple[Node, Node | None]:
        seen = call(torch.any, keep, -1, keepdim=True) if reading.may_be_empty else None
        given = keep if bias is None else call(torch.where, keep, bias, -math.inf)
        if seen is not None and bias is None:
            given = call(torch.logical_or, given, call(torch.logical_not, seen))
        elif seen is not None:
            given = call(torch.where, seen, given, 0.0)
        return sdpa.along_keys(given, site, emitter), seen

    return emitter.builder.shared((_given_mask, keep, bias, reading.may_be_empty, site.axes.key), make)


def _without_scores(query: Node, key: Node, seen: Node, site: Site, emitter: Emitter) -> tuple[Node, Node]:
    """Q and K whose scores are zero in the empty rows, so that the kernel averages V there under its own dropout."""
    call = emitter.call
    if not (site.differentiable and site.mask.adds_score):
        return call(torch.where, seen, query, 0.0), key
    # An added fill swallows the scores but not their gradient. Q's comes through Q - Q, and K's through as many
    # features again, which hold Q against K - K.
    fixed = call("detach", query)
    queries = [call(torch.where, seen, query, call(torch.sub, query, fixed)), call(torch.where, seen, 0.0, fixed)]
    return call(torch.cat, queries, -1), call(torch.cat, [key, call(torch.sub, key, call("detach", key))], -1)


SDPA = replace(sdpa.SDPA, check=check, emit=emit, rewrites=rewrites, skips=skips)
