"""Lowers a site to flash attention in Triton, to which the mask is data."""

import importlib.util
import math
import operator
from dataclasses import replace

import sympy
import torch
from torch.fx import Node

from attnpass.errors import Declined
from attnpass.graph.nodes import example
from attnpass.lowering import as_written, planned
from attnpass.lowering.cuda import sdpa
from attnpass.lowering.cuda.flash import ops, verdict
from attnpass.lowering.cuda.flash.plan import Plan
from attnpass.lowering.cuda.flash.variant import WORD, Bias, Variant
from attnpass.lowering.cuda.limits import FLASH_DTYPES, MAX_HEAD_SIZE, takes_flash
from attnpass.lowering.kernel import Attended, Choice, Kernel, require_device, require_expressed
from attnpass.lowering.planned import Flag
from attnpass.masks import forms
from attnpass.masks.emit import Emitter
from attnpass.masks.terms import TRUE, axes_in, float_dtype, leaves_in
from attnpass.plans.inputs import PlanInputs, bias_of, check_plannable, check_table
from attnpass.plans.skipping import Skipping
from attnpass.site import Site

MAX_LENGTH = 1 << 21
MIN_SCORES_TO_SYNC = 1 << 32  # in all layers: about four milliseconds of attention on an H100

_SDPA_TILE = 128  # fewer queries take SDPA as long as these
_LARGE_MASK = 8192 * 8192  # such masks hide far more than the one that was timed, and SDPA would have to build them


def select(site: Site, requested: bool) -> Choice:
    _check_limits(site)
    if not requested:
        _check_need(site)
    site = planned.without_unread_rows(site)
    outline = forms.outline(site.problem.whole_mask.keep, site.axes)
    rest = site.with_problem(mask=replace(site.problem.mask, keep=outline.others), causal=False)
    check_plannable(rest, requested)
    if not requested and site.axes.query in axes_in(outline.others):
        check_table(site, math.prod(axis.size for axis in axes_in(outline.others)) // WORD)
    variant = _variant(site)
    tuning = _tuning(site, variant)
    if not requested and not _pays(site, tuning) and _has_sdpa(site):
        raise Declined("For so few scores SDPA is faster on this machine.")
    return Choice(
        lambda emitter: _emit(site, rest, outline, variant, tuning, emitter), Skipping.CELLS, reads_mask_values=True
    )


def _check_limits(site: Site) -> None:
    require_expressed(site)
    if site.problem.dtype not in (*FLASH_DTYPES, torch.float32):
        raise Declined(f"The kernel computes in float32, which is too narrow for {site.problem.dtype}.")
    if not all(site.holds(sympy.Le(x.axes[3].size, MAX_HEAD_SIZE)) for x in site.problem.operands):
        raise Declined(f"The head size is above {MAX_HEAD_SIZE}.")
    if max(site.hint(axis.size) for axis in site.axes[2:]) > MAX_LENGTH:
        raise Declined(f"The sequence is longer than {MAX_LENGTH} tokens.")


def _check_need(site: Site) -> None:
    if as_written.is_call_of(site, "flex"):
        raise Declined("The call's own BlockMask already skips hidden blocks.")
    if (site.problem.reading.mask.is_empty or sdpa.flag(site)) and _has_sdpa(site):
        raise Declined("The mask is full or plainly causal, which torch's own flash kernels take.")
    # A bias that differs between heads is hardly ever a mask.
    bias = site.problem.reading.bias
    is_all_bias = site.problem.whole_mask.keep is TRUE and bias is not None and site.axes.head in axes_in(bias)
    if is_all_bias and not _trains_bias(site) and _has_sdpa(site):
        raise Declined("There is a bias but no mask, which torch's own fused kernels take.")
    if site.problem.dtype == torch.float32 and max(site.hint(x.axes[3].size) for x in site.problem.operands) > 128:
        raise Declined("In float32 it is slow for head sizes above 128.")


def _has_sdpa(site: Site) -> bool:
    try:
        sdpa.SDPA.select(site, False)
    except Declined:
        return False
    return True


def _scores(site: Site) -> int:
    return site.hint(math.prod(axis.size for axis in site.axes))


def _layers(site: Site) -> int:
    anchor = site.place.anchor
    return len(anchor.graph.find_nodes(op=anchor.op, target=anchor.target))


def _pays(site: Site, tuning: verdict.Tuning) -> bool:
    """Whether SDPA would keep the GPU busy for longer than our launches keep the host."""
    batches, heads, queries, keys = (site.hint(axis.size) for axis in site.axes)
    if tuning.is_slower and queries * keys < _LARGE_MASK:
        return False
    if site.place.destination.captures_graphs:
        return True
    # Layers share the plan, and the call of the compiled graph. That costs as much again, and far more with autograd.
    cost = tuning.launch_cost + (6 if site.differentiable else 2) * tuning.plan_cost / _layers(site)
    return bool(batches * heads * max(queries, _SDPA_TILE) * keys >= cost)


def _trains_bias(site: Site) -> bool:
    return site.differentiable and site.place.lifter.needs_gradient(site.problem.reading.bias)


def _expands_bias(site: Site) -> bool:
    """Where several scores share an entry of the bias, the kernel would add their gradients in no fixed order."""
    return _trains_bias(site) and torch.are_deterministic_algorithms_enabled()


def _variant(site: Site) -> Variant:
    problem, axes, bias = site.problem, site.axes, bias_of(site)
    form, by_distance = None, False
    if bias is not None:
        rows = site.hint(axes.query.size) if axes.query in axes_in(bias[0]) or _expands_bias(site) else 1
        form = torch.float32 if (dtype := float_dtype(bias[0])) == torch.float64 else dtype, rows == 1
        by_distance = bias[1][3] != axes.key and not _expands_bias(site)
    flags = planned.flags(site, by_distance)
    # Backward reads the output, whose rounding shows in the gradients. Only eager's fused kernel does the same.
    if site.differentiable and problem.dtype.itemsize == 2 and not site.eager.rows_as_sdpa:
        flags |= Flag.WIDE_OUTPUT
    if problem.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        flags |= Flag.TF32
    sizes = [site.hint(x.axes[3].size) for x in problem.operands[1:]]
    features = problem.sinks is not None, problem.softcap, problem.mask.fill, bool(problem.dropout), int(flags)
    return Variant.of(problem.dtype, sizes[0], sizes[1], form, *features)


def _tuning(site: Site, variant: Variant) -> verdict.Tuning:
    device = site.result.device
    if site.place.destination.is_preview:
        return verdict.Tuning.default(variant)
    if importlib.util.find_spec("triton") is None:
        raise Declined("Triton is not installed.")
    import triton

    if device.type == "cuda":
        return verdict.on_device(variant, site.differentiable, device)
    require_device(site, device.type == "cpu" and triton.knobs.runtime.interpret, "gpu_flash")
    if variant.dtype == torch.bfloat16:
        raise Declined("Triton's interpreter has no bfloat16.")
    return verdict.Tuning.default(variant)


def _may_be_full(site: Site, outline: forms.Outline) -> bool:
    """Whether torch's flash kernels could take the site, should its padding turn out to hide nothing."""
    problem = site.problem
    is_padding = outline.others == problem.whole_mask.keep and site.axes.query not in axes_in(outline.others)
    is_plain = not (site.differentiable or problem.dropout or problem.reading.bias is not None)
    is_large = _scores(site) * _layers(site) >= MIN_SCORES_TO_SYNC
    return is_padding and bool(leaves_in(outline.others)) and is_plain and is_large and takes_flash(site)


def _emit(
    site: Site, rest: Site, outline: forms.Outline, variant: Variant, tuning: verdict.Tuning, emitter: Emitter
) -> Attended:
    call, problem, axes = emitter.call, site.problem, site.axes
    inputs = PlanInputs.of(rest, emitter)
    if (bias := problem.reading.stored_bias) is not None and _expands_bias(site):
        dense = emitter.builder.cast(emitter.whole(bias, axes), variant.bias_dtype or problem.dtype)
        inputs = replace(inputs, bias=dense, bias_by_distance=False)
    # Only a plan that reads a query x key tensor is worth looking up, and none is worth cutting a device graph in two.
    reads_all = variant.bias == Bias.DENSE or (outline.others is not TRUE and axes.query in axes_in(outline.others))
    reads_all &= not site.place.destination.captures_graphs
    more = [emitter.tensor(term, axes) for term in outline[:4]], planned.fill(site), problem.mask.adds_bias
    plan = inputs.plan(ops.reusable_plan if reads_all else ops.plan, site, emitter, *more, site.differentiable)
    parts = emitter.builder.shared((Plan, plan), lambda: _parts(plan, emitter))
    query, *tensors = planned.tensors(site, inputs, emitter)
    if problem.scale <= 0:  # the kernel takes the highest product for the highest score
        query = call(torch.mul, query, -1 if problem.scale else 0)
        site = site.with_problem(scale=-problem.scale or 1.0)
    flags = planned.flags(site, inputs.bias_by_distance) | variant.flags
    flags |= Flag.MAY_BE_FULL.value if _may_be_full(site, outline) else 0
    arguments = query, *tensors, *parts, planned.seed(site, emitter), list(tuning.tilings)
    attend = ops.attend_differentiable if site.differentiable else ops.attend
    return planned.attended(site, emitter, call(attend, *arguments, *planned.numbers(site, flags)))


def _parts(plan: Node, emitter: Emitter) -> list[Node]:
    return [emitter.call(operator.getitem, plan, position) for position in range(len(example(plan)))]


GPU_FLASH = Kernel(
    "gpu_flash", "Flash attention in Triton that skips hidden tiles, with one code for every mask.", select
)
