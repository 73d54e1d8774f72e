"""The flash kernel on the visible keys only, laid end to end as sequences."""

import operator
from collections.abc import Sequence

import torch
from sympy.logic.boolalg import Boolean
from torch.fx import Node

from attnpass.compat import cuda
from attnpass.errors import Declined
from attnpass.lowering import empty_rows, sdpa
from attnpass.lowering.cuda import calls, ops
from attnpass.lowering.cuda.limits import check_flash, require_request
from attnpass.lowering.cuda.reading import Reading, read
from attnpass.lowering.cuda.schedule import UNLIMITED, Window, longest_queries
from attnpass.lowering.kernel import Attended, Kernel, Skipping
from attnpass.lowering.varlen.nodes import has_outline, shared_plan
from attnpass.masks import algebra
from attnpass.masks.bounds import never_negative
from attnpass.masks.describe import band
from attnpass.masks.emit import Emitter
from attnpass.masks.terms import TRUE, axes_in, leaves_in
from attnpass.site import Axes, Site

_TOKENS_FIRST = (0, 2, 1, 3)  # and equally back


def _read(site: Site) -> Reading:
    reading = read(site)
    if site.mask.bias is not None and (reading is None or reading.bias is not None):
        raise Declined("A bias needs every key in its place.")
    if reading is None:
        raise Declined(f"Large enough scores outweigh a fill of {site.mask.fill:g}, so no key can be left out.")
    return reading


def check(site: Site, requested: bool) -> None:
    check_flash(site)
    keep = _read(site).keep
    if site.dropout:
        raise Declined("The varlen kernel has no dropout.")
    if keep is TRUE or keep == site.axes.causal:
        raise Declined("There is no mask that keeps SDPA off the flash kernel.")
    if not has_outline(keep, site.axes) and (not leaves_in(keep) or site.spelling == "flex"):
        raise Declined("The mask is more than a band, padding and documents.")
    if any(axis.size == 0 for axis in site.axes):
        raise Declined("The varlen kernel does not take empty tensors.")
    cuda.varlen_op(backward=site.differentiable)
    require_request("varlen", requested)


def _fixed_window(keep: Boolean, axes: Axes) -> Window | None:
    """The window that says all of `keep`, if the sizes alone decide that and it leaves no row empty."""
    behind, ahead, others = band(keep, axes.query, axes.key)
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


def _padding(keep: Boolean, axes: Axes) -> tuple[Boolean, Boolean] | None:
    """(live keys, live queries), if no condition ties the two together."""
    tests = algebra.conjuncts(keep)
    if axes.head in axes_in(keep) or any({axes.query, axes.key} <= axes_in(test) for test in tests):
        return None
    of_queries = [test for test in tests if axes.query in axes_in(test)]
    return algebra.all_of(test for test in tests if test not in of_queries), algebra.all_of(of_queries)


def rewrites(site: Site) -> list[str]:
    keep = _read(site).keep
    if _fixed_window(keep, site.axes) is not None:
        return ["flash_window"]
    return ["plan_sequences" if _padding(keep, site.axes) is None else "pack_keys"]


def emit(site: Site, emitter: Emitter) -> Attended:
    if not cuda.varlen_runs_on(device := site.result.device):
        raise Declined(f"The tensors are on {device.type}, where only `explain` can preview the varlen kernel.")
    reading, call = _read(site), emitter.call
    keys_and_values = (site.key, site.value) if cuda.varlen_shares_heads() else sdpa.repeated_heads(site)
    operands = [
        calls.aligned(emitter.whole(x.term, tuple(x.axes[dim] for dim in _TOKENS_FIRST)), emitter)
        for x in (site.query, *keys_and_values)
    ]
    if (window := _fixed_window(reading.keep, site.axes)) is not None:
        tokens = [call("flatten", x, 0, 1) for x in operands]
        return Attended(_attend(site, tokens, _even_starts(site, "key", emitter), window, emitter))
    if (padding := _padding(reading.keep, site.axes)) is not None:
        out, seen = _on_live_keys(site, padding, operands, emitter)
    else:
        plan, seen, table = shared_plan(site, reading.keep, emitter, ops.reusable_plan)
        results = call(ops.attend, *operands, plan, table, site.scale, site.differentiable)
        out = emitter.builder.permute(call(operator.getitem, results, 0), _TOKENS_FIRST)
        if site.empty_rows == "zero" and not reading.averages:
            return Attended(out)
    return Attended(empty_rows.restored(out, seen, site, reading.averages, emitter) if reading.may_be_empty else out)


def _on_live_keys(
    site: Site, padding: tuple[Boolean, Boolean], operands: Sequence[Node], emitter: Emitter
) -> tuple[Node, Node]:
    """The output, and which rows have a key. The kernel reads the lengths on the device, so there is no host sync."""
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
    return _attend(site, [query, *packed], starts, Window(), emitter), seen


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
    results = call(cuda.varlen_op(), *tokens, *starts, *lengths, window.is_causal, site.scale, list(window))
    out = call("unflatten", call(operator.getitem, results, 0), 0, (axes.batch.size, axes.query.size))
    return emitter.builder.permute(out, _TOKENS_FIRST)


VARLEN = Kernel(
    "varlen",
    "torch's varlen flash kernel on the visible keys only; at most one host sync per mask.",
    check,
    emit,
    reads_mask_values=True,
    skips=lambda site: Skipping.SOME,
    rewrites=rewrites,
)
