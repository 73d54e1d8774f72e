"""SDPA on CUDA: without a mask where a flag says the same, and with eager's empty rows for hand-written attention."""

import math
import operator
from dataclasses import replace

import sympy
import torch
from torch.fx import Node

from attnpass import compat
from attnpass.compat import cuda
from attnpass.lowering import empty_rows, sdpa
from attnpass.lowering.cuda import calls, shifted
from attnpass.lowering.cuda.limits import check_grid, takes_flash
from attnpass.lowering.cuda.reading import Reading, has_tame_bias, plain_mask, read
from attnpass.lowering.kernel import Attended, Skipping
from attnpass.masks import algebra, pointwise
from attnpass.masks.emit import Emitter
from attnpass.masks.terms import TRUE
from attnpass.site import Site

# Beside a fill down to here, float32 keeps as much of a row's log-sum-exp as it does of eager's scores.
_MODERATE_FILL = torch.finfo(torch.float16).min


def _reading(site: Site) -> Reading | None:
    """None if the mask goes to SDPA as a tensor of its own values."""
    reading = read(site)
    if reading is None or (reading.bias is not None and sdpa.rounds_bias(site)):
        return None
    return reading if site.spelling != "sdpa" or _flag(site, reading) == "causal_from_end" else None


def _flag(site: Site, reading: Reading) -> str | None:
    """The name of the rewrite by which a flag stands for the whole mask."""
    query, key = site.axes.query, site.axes.key
    if reading.bias is not None or reading.keep is TRUE or not site.scale > 0:
        return None
    if reading.keep == site.axes.causal:
        return "causal_flag"
    if reading.keep != algebra.at_least(query.value + key.size - query.size, key.value):
        return None
    takes = takes_flash(site) and compat.guard(sympy.Ge(key.size, query.size), site.result)
    return "causal_from_end" if takes else None


def _adds_harmlessly(site: Site) -> bool:
    """Whether SDPA's gradient is right although a moderate fill is added as written."""
    mask = plain_mask(site)
    if not mask.adds_score or not has_tame_bias(mask, site.axes) or sdpa.rounds_bias(site):
        return False
    keeps_digits = mask.fill >= _MODERATE_FILL and site.score_dtype is None
    return bool(empty_rows.sure_keys(mask.keep, site.axes)) or (
        keeps_digits and (mask.bias is None or site.dtype.itemsize > 2)
    )


def _needs_shift(site: Site) -> bool:
    """For a site without a reading."""
    return site.spelling != "sdpa" and plain_mask(site).bias is not None and not _adds_harmlessly(site)


def check(site: Site, requested: bool) -> None:
    sdpa.check_features(site)
    check_grid(site)
    if _reading(site) is not None or _adds_harmlessly(site):
        return
    if _needs_shift(site):
        shifted.check(site)
    else:
        sdpa.check(site, requested)


def rewrites(site: Site) -> list[str]:
    flag = None if (reading := _reading(site)) is None else _flag(site, reading)
    return [] if flag is None or flag in site.rewrites else [flag]


def skips(site: Site) -> Skipping:
    return Skipping.SOME if rewrites(site) else sdpa.skips(site)


def _shares_heads(site: Site, top_left_causal: bool) -> bool:
    """Without flash, grouped heads may leave SDPA no fused kernel. Flash refuses `is_causal` with unequal lengths."""
    is_square = site.axes.query.size == site.axes.key.size
    return site.key.axes[1] != site.axes.head and (is_square or not top_left_causal) and takes_flash(site)


def emit(site: Site, emitter: Emitter) -> Attended | None:
    reading, call = _reading(site), emitter.call
    flag = None if reading is None else _flag(site, reading)
    if flag == "causal_from_end" and cuda.has_kernel(cuda.flash_op(), site.result.device):
        operands = [calls.aligned(x, emitter) for x in calls.operands(site, emitter, shares_heads=True)]
        return Attended(
            call(operator.getitem, call(cuda.flash_op(), *operands, site.dropout, True, scale=site.scale), 0)
        )
    is_bare = flag == "causal_flag" or site.mask.is_empty or plain_mask(site).is_empty
    is_causal = flag == "causal_flag" or site.causal
    shares_heads = is_bare and _shares_heads(site, is_causal)
    idle_rewrites = {"logical_not"} if shares_heads else {"logical_not", "undo_repeat_kv"}
    if site.spelling == "sdpa" and reading is None and idle_rewrites.issuperset(site.rewrites):
        return None
    operands = calls.operands(site, emitter, shares_heads)
    if is_bare:
        return Attended(calls.attend(site, operands, None, emitter, is_causal))
    mask, poisoned = plain_mask(site), None
    if not mask.adds_score and mask.keep is not TRUE:
        operands[1], poisoned = sdpa.without_bad_keys(operands[1], site, mask, emitter)
    if reading is not None:
        out = _masked(site, reading, operands, emitter)
    elif _needs_shift(site):
        out = _shifted(site, operands, emitter)
    else:
        out = calls.attend(site, operands, emitter.tensor(sdpa.mask_term(site, mask), site.axes), emitter)
    return Attended(out if poisoned is None else call(torch.where, poisoned, math.nan, out))


def _masked(site: Site, reading: Reading, operands: list[Node], emitter: Emitter) -> Node:
    """The kernels disagree about a row without a key, so they get none: such rows are opened, and put right after."""
    given, seen = _given_mask(site, reading, emitter)
    if seen is not None and reading.averages and site.dropout > 0:
        # The kernel then averages V under its own dropout.
        return calls.attend(site, _without_scores(operands, seen, site.mask.adds_score, site, emitter), given, emitter)
    out = calls.attend(site, operands, given, emitter)
    return out if seen is None else empty_rows.restored(out, seen, site, reading.averages, emitter)


def _shifted(site: Site, operands: list[Node], emitter: Emitter) -> Node:
    rows = shifted.rows(site, emitter)
    out = calls.attend(site, _without_scores(operands, rows.keeps_scores, True, site, emitter), rows.lowered, emitter)
    return empty_rows.restored(out, rows.seen, site, False, emitter)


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
        return given, seen

    return emitter.builder.shared((_given_mask, keep, bias, reading.may_be_empty), make)


def _without_scores(operands: list[Node], kept: Node, adds: bool, site: Site, emitter: Emitter) -> list[Node]:
    """Operands whose scores are zero outside the `kept` rows."""
    call, (query, key, value) = emitter.call, operands
    if not (site.differentiable and adds):
        return [call(torch.where, kept, query, 0.0), key, value]
    # An added fill swallows the scores but not their gradient. Q's comes through Q - Q, and K's through as many
    # features again, which hold Q against K - K.
    fixed = call("detach", query)
    queries = [call(torch.where, kept, query, call(torch.sub, query, fixed)), call(torch.where, kept, 0.0, fixed)]
    keys = [key, call(torch.sub, key, call("detach", key))]
    return [call(torch.cat, queries, -1), call(torch.cat, keys, -1), value]


SDPA = replace(sdpa.SDPA, check=check, emit=emit, rewrites=rewrites, skips=skips)
