"""The last resort for a site that a user's pass changed. Leaving that site as it was written would undo the pass."""

import functools
import math

import torch

from attnpass.errors import Declined
from attnpass.lowering.kernel import Attended, Choice, Kernel, require_expressed
from attnpass.masks import pointwise
from attnpass.masks.emit import Emitter
from attnpass.masks.terms import TRUE
from attnpass.plans.skipping import Skipping
from attnpass.site import Site


def select(site: Site, requested: bool) -> Choice:
    require_expressed(site)
    if not requested and not site.place.is_changed:
        raise Declined("No pass of yours changed the site.")
    return Choice(functools.partial(_emit, site), Skipping.NONE)


def _emit(site: Site, emitter: Emitter) -> Attended:
    problem, call, cast, axes = site.problem, emitter.call, emitter.builder.cast, site.axes
    wide, mask = torch.promote_types(problem.dtype, torch.float32), problem.whole_mask
    operands = problem.query, problem.repeated(problem.key), problem.repeated(problem.value)
    query, key, value = (emitter.whole(x.term, x.axes) for x in operands)
    product = call(torch.matmul, cast(query, wide), call("transpose", cast(key, wide), -1, -2))
    scores = call(torch.mul, cast(product, wide), problem.scale)
    if problem.softcap:
        scores = call(torch.mul, call(torch.tanh, call(torch.div, scores, problem.softcap)), problem.softcap)
    if not mask.is_empty:
        added = emitter.tensor(mask.as_bias(wide), axes)
        scores = call(torch.add, scores, added)
        if mask.keep is not TRUE and not mask.adds_score:
            scores = call(torch.where, emitter.tensor(mask.keep, axes), scores, added)
        scores = cast(cast(scores, site.eager.score_dtype or wide), wide)
    if problem.sinks is not None:
        sinks = emitter.tensor(pointwise.as_float(problem.sinks, wide), axes)
        scores = call(torch.cat, [scores, emitter.builder.expand(sinks, [*(x.size for x in axes[:3]), 1])], -1)
    row_max = call(torch.amax, scores, -1)
    empty = call("unsqueeze", call(torch.eq, row_max, -math.inf), -1)
    scores = call(torch.masked_fill, scores, empty, 0)
    weights = call("narrow", call(torch.softmax, scores, -1), -1, 0, axes.key.size)
    if problem.dropout:
        weights = call(torch.dropout, weights, problem.dropout, True)
    out = call(torch.matmul, cast(weights, problem.dtype), value)
    out = call(torch.masked_fill, out, empty, 0 if site.eager.empty_rows == "zero" else math.nan)
    if not problem.wants_statistics:
        return Attended(out)
    log_sum_exp = call(torch.masked_fill, call(torch.logsumexp, scores, -1), call("squeeze", empty, -1), -math.inf)
    return Attended(out, log_sum_exp, call("detach", row_max))


PLAIN = Kernel("plain", "Unfused tensor ops, for a site that your pass changed and no other kernel takes.", select)
