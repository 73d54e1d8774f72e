"""The portable kernel: torch's SDPA on the visible slices of K and V, on any device and in any dtype."""

from attnpass.errors import Declined
from attnpass.lowering import planned, sdpa
from attnpass.lowering.kernel import Attended, Kernel, Skipping
from attnpass.lowering.sliced import ops
from attnpass.masks.emit import Emitter
from attnpass.site import Site


def check(site: Site, requested: bool) -> None:
    if site.dropout:
        raise Declined("Backward recomputes each slice, and could not repeat its dropout.")
    planned.check_plannable(site, requested)
    sdpa.check_backends(site)
    if requested:
        return
    if site.target != "cpu":
        raise Declined("Its plan costs a host sync, so off the CPU it runs only when listed in `kernels`.")
    if site.mask.is_empty and not (site.softcap or site.sinks is not None or site.wants_statistics):
        raise Declined("Without a mask there is nothing to slice away.")


def emit(site: Site, emitter: Emitter) -> Attended:
    inputs = planned.plan_inputs(site, emitter)
    results = emitter.call(
        ops.attend,
        *(emitter.whole(x.term, x.axes) for x in (site.query, site.key, site.value)),
        inputs.bias,
        planned.sinks(site, emitter),
        planned.shared_plan(site, emitter, inputs, ops.reusable_plan),
        list(inputs.operands),
        list(inputs.code),
        site.scale,
        site.softcap,
        site.mask.fill,
        planned.flags(site, inputs),
        site.wants_statistics,
    )
    return planned.attended(site, emitter, results)


SLICED_SDPA = Kernel(
    "sliced_sdpa",
    "torch's SDPA on the visible slices of K and V, on any device.",
    check,
    emit,
    reads_mask_values=True,
    skips=lambda site: Skipping.SLICES,
)
