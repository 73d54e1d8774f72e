"""Fusion attention on the visible keys only, by a plan that is made from the mask's values once per call."""

import operator

from attnpass.errors import Declined
from attnpass.lowering import empty_rows
from attnpass.lowering.kernel import Attended, Kernel, Skipping
from attnpass.lowering.npu import ops
from attnpass.lowering.npu.operands import emit_operands, extent, heads_first, layout_of
from attnpass.lowering.npu.reading import check_table_for_flex, read, static_window
from attnpass.lowering.varlen.nodes import has_outline, shared_plan
from attnpass.masks.emit import Emitter
from attnpass.masks.terms import leaves_in
from attnpass.site import Site


def check(site: Site, requested: bool) -> None:
    reading = read(site)
    if reading.added is not None:
        raise Declined("A bias needs every key in its place.")
    if static_window(site, reading.keep) is not None:
        raise Declined("There is no mask that needs a plan.")
    if site.dropout:
        raise Declined("A planned call does not keep the dropout seed for backward.")
    if requested or has_outline(reading.keep, site.axes):
        return
    if not leaves_in(reading.keep):
        raise Declined("The mask is a fixed pattern, so a look at its values is not worth a host sync.")
    check_table_for_flex(site, extent(reading.keep, site.axes))


def emit(site: Site, emitter: Emitter) -> Attended:
    reading, layout, call = read(site), layout_of(site), emitter.call
    operands = emit_operands(site, emitter, layout, reading.dtype)
    plan, seen, table = shared_plan(site, reading.keep, emitter, ops.reusable_plan)
    results = call(ops.attend, *operands, plan, table, layout, site.scale, site.differentiable)
    out = heads_first(call(operator.getitem, results, 0), emitter, layout)
    if site.empty_rows == "zero" and not reading.averages_empty_rows:
        return Attended(out)
    return Attended(empty_rows.restored(out, seen, site, reading.averages_empty_rows, emitter))


NPU_FUSION_VARLEN = Kernel(
    "npu_fusion_varlen",
    "Ascend's fusion attention on the visible keys only; one host sync per mask.",
    check,
    emit,
    reads_mask_values=True,
    skips=lambda site: Skipping.SOME,
)
