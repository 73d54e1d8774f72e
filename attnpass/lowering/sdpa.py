"""One call of torch's SDPA, with the smallest mask that says the same."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.fx import Node

from attnpass.errors import Declined
from attnpass.graph.nodes import example, shape_of
from attnpass.lowering import as_written, repairs
from attnpass.lowering.backward import FIRST_ORDER_ONLY
from attnpass.lowering.kernel import Attended, Choice, Kernel, require_expressed
from attnpass.masks import pointwise
from attnpass.masks.emit import Emitter
from attnpass.masks.reading import Fill
from attnpass.masks.terms import TRUE, float_dtype
from attnpass.masks.thresholds import MODERATE
from attnpass.plans.skipping import Skipping
from attnpass.site import Site

Operands = list[Node]


def attend(site: Site, operands: Operands, mask: Node | None, emitter: Emitter) -> Node:
    problem = site.problem
    options = {"dropout_p": problem.dropout, "is_causal": problem.causal and mask is None, "scale": problem.scale}
    grouped = shape_of(example(operands[1]))[1] != shape_of(example(operands[0]))[1]
    return emitter.call(F.scaled_dot_product_attention, *operands, mask, **options, enable_gqa=grouped)


@dataclass(frozen=True)
class Dialect:
    """How a device's SDPA has to be called."""

    attend: Callable[[Site, Operands, Node | None, Emitter], Node] = attend
    shares_heads: bool = True  # K and V may have fewer heads than Q
    works_in_base_2: bool = False


def check_backends(site: Site) -> None:
    if not site.eager.rows_as_sdpa and not site.place.modes.allows_math:
        raise Declined("The program has switched SDPA's math backend off, so a new SDPA call might find no kernel.")


def select(site: Site, requested: bool, dialect: Dialect = Dialect()) -> Choice:
    problem = site.problem
    require_expressed(site)
    if problem.has_extras:
        raise Declined("SDPA has no softcap, sinks or log-sum-exp.")
    check_backends(site)
    is_bare = problem.mask.is_empty or problem.reading.mask.is_empty
    route = _bare if is_bare else _route(site, dialect)

    def emit(emitter: Emitter) -> Attended:
        keys_and_values = (x if dialect.shares_heads else problem.repeated(x) for x in (problem.key, problem.value))
        query, key, value = (emitter.whole(x.term, x.axes) for x in (problem.query, *keys_and_values))
        key, sees_bad_key = (key, None) if is_bare else repairs.without_bad_keys(key, site, emitter)
        out = route(
            site, [query, key, value], lambda inputs, mask: dialect.attend(site, inputs, mask, emitter), emitter
        )
        return Attended(repairs.poisoned(out, sees_bad_key, emitter))

    skips = Skipping.SOME if is_bare and problem.causal else Skipping.NONE
    return Choice(emit, skips, only_sdpa=not is_bare and not dialect.shares_heads)


Call = Callable[[Operands, Node | None], Node]


def _route(site: Site, dialect: Dialect) -> Callable[[Site, Operands, Call, Emitter], Node]:
    reading, eager, dtype = site.problem.reading, site.eager, site.problem.dtype
    # SDPA takes a bias in the dtype of Q, which may be narrower than eager's scores.
    bias_dtype = reading.bias is not None and float_dtype(reading.bias)
    rounds_bias = bool(bias_dtype and bias_dtype.itemsize > dtype.itemsize and eager.score_dtype is None)
    if reading.is_boolean and not rounds_bias and not eager.rows_as_sdpa:
        return _masked
    if reading.overwrites and reading.fill is not Fill.HIDES:
        raise Declined(f"Hidden scores are overwritten with {reading.mask.fill:g}, and SDPA can only add to them.")
    shifts = dialect.works_in_base_2 and reading.bias is not None
    if not eager.rows_as_sdpa and (rounds_bias or not _adds_harmlessly(site)):
        if (eager.score_dtype is not None and not reading.overwrites) or (shifts and dtype.itemsize == 2):
            raise Declined("In a row without a visible key eager rounds away part of each score, which SDPA does not.")
        if site.differentiable:
            raise Declined("SDPA's fused gradient is wrong for a row that only a large finite fill or bias hides.")
        if shifts and not rounds_bias:
            return _shifted
    becomes_infinite = pointwise.constant(reading.mask.fill, dtype).value == -math.inf < reading.mask.fill
    if rounds_bias or (becomes_infinite and reading.may_be_empty):
        raise Declined(f"SDPA takes its mask in {dtype}, which cannot hold this fill or bias.")
    return _by_values


def _adds_harmlessly(site: Site) -> bool:
    """Whether SDPA's gradient is right although a moderate fill is added as written."""
    reading = site.problem.reading
    keeps_digits = reading.mask.fill >= MODERATE and site.eager.score_dtype is None
    is_exact = keeps_digits and (reading.bias is None or site.problem.dtype.itemsize > 2)
    return reading.has_tame_bias and (not reading.may_be_empty or is_exact)


def _bare(site: Site, operands: Operands, call: Call, emitter: Emitter) -> Node:
    return call(operands, None)


def _by_values(site: Site, operands: Operands, call: Call, emitter: Emitter) -> Node:
    """The mask goes to SDPA as a tensor of its own values."""
    reading = site.problem.reading
    is_boolean = reading.bias is None and reading.fill is Fill.HIDES
    mask = emitter.tensor(reading.keep if is_boolean else reading.mask.as_bias(site.problem.dtype), site.axes)
    if site.eager.rows_as_sdpa:
        return call(operands, mask)
    rows = repairs.opened(None, mask, site, emitter)
    return repairs.restored(call(operands, rows.bias), rows.seen, site, emitter, averages=False)


def _masked(site: Site, operands: Operands, call: Call, emitter: Emitter) -> Node:
    reading, dtype = site.problem.reading, site.problem.dtype
    keep = None if reading.keep is TRUE else emitter.tensor(reading.keep, site.axes)
    bias = None if reading.bias is None else emitter.tensor(pointwise.as_float(reading.bias, dtype), site.axes)
    keep, bias, seen = repairs.opened(keep, bias, site, emitter)
    given = keep or bias
    if keep is not None and bias is not None:
        given = emitter.builder.shared((_masked, keep, bias), lambda: emitter.call(torch.where, keep, bias, -math.inf))
    if seen is not None and reading.averages and site.problem.dropout:
        # The kernel then averages V under its own dropout.
        return call(_without_scores(operands, seen, site, emitter), given)
    return repairs.restored(call(operands, given), seen, site, emitter, reading.averages)


def _shifted(site: Site, operands: Operands, call: Call, emitter: Emitter) -> Node:
    added = emitter.tensor(site.problem.reading.mask.as_bias(site.problem.dtype), site.axes)
    rows, keeps_scores = repairs.lowered(added, emitter)
    out = call(_without_scores(operands, keeps_scores, site, emitter), rows.bias)
    return repairs.restored(out, rows.seen, site, emitter, averages=False)


def _without_scores(operands: Operands, kept: Node, site: Site, emitter: Emitter) -> Operands:
    """Operands whose scores are zero outside the `kept` rows."""
    call, (query, key, value) = emitter.call, operands
    if not site.differentiable or site.problem.reading.overwrites:
        return [call(torch.where, kept, query, 0.0), key, value]
    # An added fill swallows the scores but not their gradient. Q's comes through Q - Q, and K's through as many
    # features again, which hold Q against K - K.
    fixed = call("detach", query)
    queries = [call(torch.where, kept, query, call(torch.sub, query, fixed)), call(torch.where, kept, 0.0, fixed)]
    keys = [key, call(torch.sub, key, call("detach", key))]
    return [*(call(FIRST_ORDER_ONLY, call(torch.cat, parts, -1)) for parts in (queries, keys)), value]


SDPA = Kernel("sdpa", "One call of torch's scaled_dot_product_attention.", as_written.unless_improved(select))
