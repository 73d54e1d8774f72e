"""The arguments by which fusion attention takes a site, and whether it can take the site at all."""

import math
from dataclasses import dataclass, replace

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch.fx import Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.graph.nodes import example
from attnpass.lowering.kernel import require_device, require_expressed
from attnpass.lowering.npu import vendor
from attnpass.lowering.varlen import BNSD, BSND, ORDER
from attnpass.masks.emit import Emitter
from attnpass.masks.lift import Origin
from attnpass.masks.reading import Fill
from attnpass.masks.terms import TRUE, Axis, Load, Term, axes_in, float_dtype, is_size
from attnpass.site import Operand, Site


@dataclass(frozen=True)
class Arguments:
    dtype: torch.dtype  # that the kernel runs in
    layout: str
    keep: Boolean  # what its boolean mask or its window must let through
    added: Term | None = None  # what goes through `pse`


def arguments_for(site: Site) -> Arguments:
    problem, reading = site.problem, site.problem.reading
    require_expressed(site)
    if problem.has_extras:
        raise Declined("Fusion attention is not used for a softcap, sinks or log-sum-exp.")
    if problem.dtype not in vendor.DTYPES:
        raise Declined(f"Fusion attention does not take {problem.dtype}.")
    # The layout that most of Q, K and V have in memory. Sizes play no part: heads and tokens may be equally many.
    layout = BSND if sum(_is_token_major(x, site) for x in problem.operands) >= 2 else BNSD
    if site.place.destination.captures_graphs and site.place.destination.compiler != vendor.TORCHAIR:
        layout = BNSD  # the only one for which graph capture is documented
    if reading.bias is None and reading.is_boolean and not (reading.averages and problem.dropout):
        arguments = Arguments(problem.dtype, layout, reading.keep)
    else:
        arguments = _with_bias(site, layout)
    _check_sizes(site, arguments.dtype)
    require_device(site, on_device := site.result.device.type == "npu", "the NPU")
    if on_device and not vendor.has_fusion_attention():
        raise Declined("Fusion attention needs an Ascend 910B or a later chip, and the 310B has none.")
    if on_device and problem.dropout and not vendor.takes_v3(site.place.destination.compiler):
        raise Declined("On the Ascend 950, and under torchair, a call can lose the dropout seed that backward needs.")
    return arguments


def _with_bias(site: Site, layout: str) -> Arguments:
    """A fill such as -10000 is a bias too: large enough scores outweigh it, and empty rows attend through it."""
    problem, reading = site.problem, site.problem.reading
    mask, hides = reading.mask, reading.fill is Fill.HIDES
    if reading.overwrites and not hides:
        raise Declined(f"Hidden scores are overwritten with {mask.fill:g}, and `pse` can only add to them.")
    if site.eager.score_dtype is not None and not reading.overwrites:
        raise Declined("Eager rounds the masked scores to 16 bits, which the kernel does not; empty rows would differ.")
    if site.differentiable and site.place.lifter.needs_gradient(mask.bias):
        raise Declined("The bias needs a gradient, and torch_npu's fake kernel gives `pse` none.")
    sums = mask.bias is not None and mask.adds_bias and not hides
    mask = mask if sums else replace(mask, bias=reading.stored_bias)
    # `pse` has the dtype of Q. Rather than round the bias, the kernel runs in float32.
    exact = reading.holds_fill(problem.dtype) and (site.eager.rows_as_sdpa or not sums)
    # float16 has no finite value low enough to stand for a -inf in the bias.
    exact = exact and (mask.bias is None or float_dtype(mask.bias) == problem.dtype != torch.float16)
    # Q takes the scale first, which only a power of two does without rounding.
    exact = exact and math.frexp(problem.scale)[0] == 0.5 and problem.scale <= 1
    dtype = problem.dtype if exact else torch.float32
    # `pse` alone would do, but a window saves work, and only a boolean mask stops a NaN in a hidden key.
    masks_too = hides and (reading.overwrites or static_window(site) is not None)
    return Arguments(dtype, layout, mask.keep if masks_too else TRUE, mask.as_bias(dtype))


def _check_sizes(site: Site, dtype: torch.dtype) -> None:
    axes, head_size = site.axes, site.problem.query.axes[3].size
    limits = {
        "sequences in a batch": (axes.batch.size, vendor.MAX_BATCH),
        "heads": (axes.head.size, vendor.MAX_HEADS),
        "queries": (axes.query.size, vendor.MAX_TOKENS),
        "keys": (axes.key.size, vendor.MAX_TOKENS),
        "features in a head": (head_size, vendor.MAX_HEAD_SIZE),
    }
    for what, (size, limit) in limits.items():
        if not site.holds(sympy.Le(size, limit)):
            raise Declined(f"Fusion attention takes at most {limit} {what}.")
    if not site.holds(sympy.Eq(site.problem.value.axes[3].size, head_size)):
        raise Declined("Fusion attention needs K and V of one shape.")
    step = vendor.FLOAT32_HEAD_SIZE_STEP
    if dtype == torch.float32 and not compat.divides(step, head_size, site.result):
        raise Declined(f"In float32 the head size must be a multiple of {step}.")
    if site.problem.dropout == 1:
        raise Declined("Fusion attention cannot drop every weight.")


def require_python_operators(site: Site) -> None:
    if site.place.destination.compiler == vendor.TORCHAIR:
        raise Declined("torchair cannot convert an operator that is written in Python.")


def static_window(site: Site) -> vendor.Window | None:
    """The window that says all of the predicate, if the sizes alone decide that."""
    behind, ahead, others = site.problem.reading.band
    if others or not all(limit is None or is_size(limit) for limit in (behind, ahead)):
        return None
    return vendor.window_of(behind, ahead, sympy.expand(site.axes.key.size - site.axes.query.size))


def _is_token_major(operand: Operand, site: Site) -> bool:
    _, head, token, feature = operand.axes
    for load in operand.term.atoms(Load):
        origin = site.place.lifter.origins[load.leaf]
        if isinstance(origin, Origin) and {head, token, feature} <= axes_in(load):
            strides = [site.hint(compat.size_expr(stride)) for stride in example(origin.node).stride()]
            steps = [
                max(stride for stride, index in zip(strides, load.indices, strict=True) if axis in axes_in(index))
                for axis in (head, token)
            ]
            return steps[1] > steps[0]
    return False


def emit_operands(site: Site, arguments: Arguments, emitter: Emitter) -> list[Node]:
    order, operands = ORDER[arguments.layout], site.problem.operands
    return [
        emitter.builder.cast(emitter.whole(x.term, tuple(x.axes[n] for n in order)), arguments.dtype) for x in operands
    ]


def extent(term: Term, axes: tuple[Axis, ...]) -> tuple[sympy.Expr, ...]:
    """The shape that the emitter gives the term."""
    return tuple(axis.size if axis in axes_in(term) else sympy.S.One for axis in axes)
