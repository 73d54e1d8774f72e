"""Q, K and V in the layout that they already have, and the kernel's result back in the site's."""

import sympy
import torch
from torch.fx import Node

from attnpass import compat
from attnpass.compat import npu
from attnpass.errors import Declined
from attnpass.graph.nodes import example
from attnpass.lowering.npu.vendor import BNSD, BSND
from attnpass.lowering.planned import hint
from attnpass.masks.emit import Emitter
from attnpass.masks.lift import Origin
from attnpass.masks.terms import Axis, Load, Term, axes_in
from attnpass.site import Operand, Site

# From BNSD to the layout, and equally back.
_ORDER = {BNSD: (0, 1, 2, 3), BSND: (0, 2, 1, 3)}


def layout_of(site: Site) -> str:
    """The layout that most of Q, K and V have in memory. Sizes play no part: heads and tokens may be equally many."""
    return BSND if sum(_is_token_major(x, site) for x in (site.query, site.key, site.value)) >= 2 else BNSD


def _is_token_major(operand: Operand, site: Site) -> bool:
    _, head, token, feature = operand.axes
    for load in operand.term.atoms(Load):
        origin = site.lifter.origins[load.leaf]
        if isinstance(origin, Origin) and {head, token, feature} <= axes_in(load):
            strides = [hint(site, compat.size_expr(stride)) for stride in example(origin.node).stride()]
            steps = [
                max(stride for stride, index in zip(strides, load.indices, strict=True) if axis in axes_in(index))
                for axis in (head, token)
            ]
            return steps[1] > steps[0]
    return False


def emit_operands(site: Site, emitter: Emitter, layout: str, dtype: torch.dtype) -> list[Node]:
    npu.torch_npu()
    if site.result.device.type != "npu":
        raise Declined(f"The tensors are on {site.result.device.type}, where only `explain` can preview the NPU.")
    return [
        emitter.builder.cast(emitter.whole(x.term, tuple(x.axes[dim] for dim in _ORDER[layout])), dtype)
        for x in (site.query, site.key, site.value)
    ]


def heads_first(out: Node, emitter: Emitter, layout: str) -> Node:
    return emitter.builder.permute(out, _ORDER[layout])


def extent(term: Term, axes: tuple[Axis, ...]) -> tuple[sympy.Expr, ...]:
    """The shape that the emitter gives the term."""
    return tuple(axis.size if axis in axes_in(term) else sympy.S.One for axis in axes)
