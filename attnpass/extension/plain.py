"""The last resort for a site that a user's pass changed. Leaving that site as it was written would undo the pass."""

import math

import torch

from attnpass.errors import Declined
from attnpass.lowering.kernel import Attended, Kernel, skips_nothing
from attnpass.masks import algebra, pointwise
from attnpass.masks.emit import Emitter
from attnpass.masks.terms import TRUE
from attnpass.passes import BUILT_IN
from attnpass.site import Site


def check(site: Site, requested: bool) -> None:
    if site.unexpressed:
        raise Declined(site.unexpressed)
    if not requested and set(site.rewrites) <= set(BUILT_IN):
        raise Declined("No pass of yours changed the site.")


def emit(site: Site, emitter: Emitter) -> Attended:
    call, cast, mask, axes = emitter.call, emitter.builder.cast, site.whole_mask, site.axes
    wide, kv_head = torch.promote_types(site.dtype, torch.float32), site.key.axes[1]
    repeated = {kv_head: algebra.floor_div(axes.head.value, algebra.floor_div(axes.head.size, kv_head.size))}
    query = emitter.whole(site.query.term, site.query.axes)
    key, value = (
        emitter.whole(algebra.substitute(x.term, repeated), (axes.batch, axes.head, *x.axes[2:]))
        for x in (site.key, site.value)
    )
    product = call(torch.matmul, cast(query, wide), call("transpose", cast(key, wide), -1, -2))
    scores = call(torch.mul, cast(product, wide), site.scale)
    if site.softcap:
        scores = call(torch.mul, call(torch.tanh, call(torch.div, scores, site.softcap)), site.softcap)
    if not mask.is_empty:
        added = emitter.tensor(mask.as_bias(wide), axes)
        scores = call(torch.add, scores, added)
        if mask.keep is not TRUE and not mask.adds_score:
            scores = call(torch.where, emitter.tensor(mask.keep, axes), scores, added)
        scores = cast(cast(scores, site.score_dtype or wide), wide)
    if site.sinks is not None:
        sinks = emitter.tensor(pointwise.as_float(site.sinks, wide), axes)
        scores = call(torch.cat, [scores, emitter.builder.expand(sinks, [*(x.size for x in axes[:3]), 1])], -1)
    row_max = call(torch.amax, scores, -1)
    empty = call("unsqueeze", call(torch.eq, row_max, -math.inf), -1)
    scores = call(torch.masked_fill, scores, empty, 0)
    weights = call("narrow", call(torch.softmax, scores, -1), -1, 0, axes.key.size)
    if site.dropout:
        weights = call(torch.dropout, weights, site.dropout, True)
    out = call(torch.matmul, cast(weights, site.dtype), value)
    out = call(torch.masked_fill, out, empty, 0 if site.empty_rows == "zero" else math.nan)
    if not site.wants_statistics:
        return Attended(out)
    log_sum_exp = call(torch.masked_fill, call(torch.logsumexp, scores, -1), call("squeeze", empty, -1), -math.inf)
    return Attended(out, log_sum_exp, call("detach", row_max))


PLAIN = Kernel(
    "plain",
    "Unfused tensor ops, for a site that your pass changed and no other kernel takes.",
    check,
    emit,
    skips=skips_nothing,
)
