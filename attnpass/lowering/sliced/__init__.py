"""The portable kernel: torch's SDPA on the visible slices of K and V, on any device and in any dtype."""

from attnpass.errors import Declined
from attnpass.lowering import planned, sdpa
from attnpass.lowering.kernel import Attended, Choice, Kernel, require_expressed
from attnpass.lowering.sliced import ops
from attnpass.masks.emit import Emitter
from attnpass.plans import slices
from attnpass.plans.inputs import PlanInputs, check_plannable
from attnpass.plans.skipping import Skipping
from attnpass.site import Site


def select(site: Site, requested: bool) -> Choice:
    problem = site.problem
    if problem.dropout:
        raise Declined("Backward recomputes each slice, and could not repeat its dropout.")
    require_expressed(site)
    check_plannable(site, requested)
    sdpa.check_backends(site)
    if not requested and site.target != "cpu":
        raise Declined("Its plan costs a host sync, so off the CPU it runs only when listed in `kernels`.")
    if not requested and problem.mask.is_empty and not problem.has_extras:
        raise Declined("Without a mask there is nothing to slice away.")

    def emit(emitter: Emitter) -> Attended:
        inputs = PlanInputs.of(site, emitter)
        tensors = *planned.tensors(site, inputs, emitter), inputs.plan(slices.REUSABLE_PLAN, site, emitter)
        numbers = (
            problem.scale,
            problem.softcap,
            planned.fill(site),
            planned.flags(site, inputs.bias_by_distance),
            problem.wants_statistics,
        )
        results = emitter.call(ops.attend, *tensors, list(inputs.operands), list(inputs.code), *numbers)
        return planned.attended(site, emitter, results)

    return Choice(emit, Skipping.SLICES, reads_mask_values=True)


SLICED_SDPA = Kernel("sliced_sdpa", "torch's SDPA on the visible slices of K and V, on any device.", select)
