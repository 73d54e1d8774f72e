"""The flash kernel on the visible keys only, laid end to end as sequences."""

import functools
import operator
from collections.abc import Sequence

import torch
from sympy.logic.boolalg import Boolean
from torch.fx import Node

from attnpass.compat import cuda
from attnpass.errors import Declined
from attnpass.lowering import repairs
from attnpass.lowering.cuda import ops
from attnpass.lowering.cuda.limits import check_flash, require_request
from attnpass.lowering.cuda.schedule import UNLIMITED, Window, longest_queries
from attnpass.lowering.cuda.sdpa import aligned
from attnpass.lowering.kernel import Attended, Choice, Kernel, require_device
from attnpass.lowering.varlen import BSND, ORDER
from attnpass.masks import algebra, forms
from attnpass.masks.bounds import never_negative
from attnpass.masks.emit import Emitter
from attnpass.masks.terms import TRUE, leaves_in
from attnpass.plans.skipping import Skipping
from attnpass.plans.varlen.nodes import has_outline
from attnpass.site import Site


def select(site: Site, requested: bool) -> Choice:
    problem, reading = site.problem, site.problem.reading
    check_flash(site)
    if reading.bias is not None:
        raise Declined("A bias needs every key in its place.")
    if not reading.is_boolean:
        raise Declined(f"Large enough scores outweigh a fill of {reading.mask.fill:g}, so no key can be left out.")
    if problem.dropout:
        raise Declined("The varlen kernel has no dropout.")
    if reading.keep in (TRUE, forms.causal(site.axes)):
        raise Declined("There is no mask that keeps SDPA off the flash kernel.")
    if not has_outline(reading.keep, site.axes) and not (leaves_in(reading.keep) and site.eager.builds_mask):
        raise Declined("The mask is more than a band, padding and documents.")
    cuda.varlen_op(backward=site.differentiable)
    require_request("varlen", requested)
    require_device(site, cuda.varlen_runs_on(site.result.device), "the varlen kernel")
    if (window := _fixed_window(site)) is not None:
        name, route = "flash_window", functools.partial(_in_window, site, window)
    elif (padding := forms.padding(reading.keep, site.axes)) is not None:
        name, route = "pack_keys", functools.partial(_on_live_keys, site, padding)
    else:
        name, route = "plan_sequences", functools.partial(ops.PLANNED.emit, site, layout=BSND)

    def emit(emitter: Emitter) -> Attended:
        shared = (x if cuda.varlen_shares_heads() else problem.repeated(x) for x in (problem.key, problem.value))
        operands = [emitter.whole(x.term, tuple(x.axes[dim] for dim in ORDER[BSND])) for x in (problem.query, *shared)]
        return Attended(route([aligned(x, emitter) for x in operands], emitter=emitter))

    return Choice(emit, Skipping.SOME, (name,), reads_mask_values=True)


def _fixed_window(site: Site) -> Window | None:
    """The window that says all of the mask, if the sizes alone decide that and it leaves no row empty."""
    axes, (behind, ahead, others) = site.axes, site.problem.reading.band
    extra_keys = algebra.expanded(axes.key.size - axes.query.size)
    left = None if behind is None else algebra.expanded(behind + extra_keys)
    right = None if ahead is None else algebra.expanded(ahead - extra_keys)
    if (
        others
        or not never_negative(extra_keys)
        or not all(x is None or (x.is_Integer and x >= 0) for x in (left, right))
    ):
        return None
    return Window(*(UNLIMITED if limit is None else int(limit) for limit in (left, right)))


def _in_window(site: Site, window: Window, operands: Sequence[Node], emitter: Emitter) -> Node:
    tokens = [emitter.call("flatten", x, 0, 1) for x in operands]
    return _attend(site, tokens, _even_starts(site, "key", emitter), window, emitter)


def _on_live_keys(site: Site, padding: tuple[Boolean, Boolean], operands: Sequence[Node], emitter: Emitter) -> Node:
    """The kernel reads the lengths on the device, so there is no host sync."""
    call, axes = emitter.call, site.axes
    sides = list(zip(padding, (axes.key, axes.query), strict=True))
    flags = [emitter.tensor(test, (axes.batch, axis)) for test, axis in sides]

    def pack() -> tuple[Node, ...]:
        results = call(ops.pack_keys, *(emitter.whole(test, (axes.batch, axis)) for test, axis in sides))
        order, is_live, starts, seen = (call(operator.getitem, results, position) for position in range(4))
        is_live = call(operator.getitem, is_live, (slice(None), None, None))
        return order, is_live, starts, call(operator.getitem, seen, (slice(None), None, slice(None), None))

    key = ops.pack_keys, *flags, axes.batch, *axes[2:]
    order, is_live, starts, seen = emitter.builder.shared(key, pack)
    query, *keys_and_values = (call("flatten", x, 0, 1) for x in operands)
    # Backward leaves the gradients past the last sequence uninitialised, and `where` keeps them out.
    packed = [call(torch.where, is_live, call("index_select", x, 0, order), 0.0) for x in keys_and_values]
    out, reading = _attend(site, [query, *packed], starts, Window(), emitter), site.problem.reading
    return repairs.restored(out, seen if reading.may_be_empty else None, site, emitter, reading.averages)


def _even_starts(site: Site, side: str, emitter: Emitter) -> Node:
    call, batch, length = emitter.call, site.axes.batch.size, getattr(site.axes, side).size

    def starts() -> Node:
        return call(torch.mul, call(torch.arange, batch + 1, dtype=torch.int32, device=emitter.builder.device), length)

    return emitter.builder.shared((_even_starts, batch, length, emitter.builder.device), starts)


def _attend(site: Site, tokens: Sequence[Node], key_starts: Node, window: Window, emitter: Emitter) -> Node:
    """One sequence for each batch entry, with all of its queries."""
    call, axes = emitter.call, site.axes
    lengths = longest_queries(axes.query.size, site.differentiable), axes.key.size
    starts = _even_starts(site, "query", emitter), key_starts
    results = call(cuda.varlen_op(), *tokens, *starts, *lengths, window.is_causal, site.problem.scale, list(window))
    out = call("unflatten", call(operator.getitem, results, 0), 0, (axes.batch.size, axes.query.size))
    return emitter.builder.permute(out, ORDER[BSND])


VARLEN = Kernel(
    "varlen", "torch's varlen flash kernel on the visible keys only; at most one host sync per mask.", select
)
