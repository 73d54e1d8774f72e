"""Fusion attention on the visible keys only, by a plan that is made from the mask's values once per call."""

import math

from attnpass.errors import Declined
from attnpass.lowering.kernel import Attended, Choice, Kernel
from attnpass.lowering.npu.arguments import (
    arguments_for,
    emit_operands,
    extent,
    require_python_operators,
    static_window,
)
from attnpass.lowering.npu.schedule import FusionSequences, Schedule, statistics_size
from attnpass.lowering.varlen import Varlen
from attnpass.masks.emit import Emitter
from attnpass.masks.terms import leaves_in
from attnpass.plans.inputs import check_table
from attnpass.plans.skipping import Skipping
from attnpass.plans.varlen.nodes import has_outline
from attnpass.plans.varlen.plan import Planner
from attnpass.site import Site

PLANNED = Varlen("npu", Planner(FusionSequences, Schedule.of, Schedule.whole), statistics_size)


def select(site: Site, requested: bool) -> Choice:
    arguments = arguments_for(site)
    require_python_operators(site)
    if site.place.destination.captures_graphs and not requested:
        raise Declined("Its plan is read on the host, which a captured graph cannot do.")
    if arguments.added is not None:
        raise Declined("A bias needs every key in its place.")
    if static_window(site) is not None:
        raise Declined("There is no mask that needs a plan.")
    if site.problem.dropout:
        raise Declined("A planned call does not keep the dropout seed for backward.")
    if not requested and not has_outline(arguments.keep, site.axes):
        if not leaves_in(arguments.keep):
            raise Declined("The mask is a fixed pattern, so a look at its values is not worth a host sync.")
        check_table(site, math.prod(extent(arguments.keep, site.axes)))

    def emit(emitter: Emitter) -> Attended:
        return Attended(PLANNED.emit(site, emit_operands(site, arguments, emitter), arguments.layout, emitter))

    return Choice(emit, Skipping.SOME, reads_mask_values=True)


NPU_FUSION_VARLEN = Kernel(
    "npu_fusion_varlen", "Ascend's fusion attention on the visible keys only; one host sync per mask.", select
)
