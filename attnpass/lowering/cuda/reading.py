"""Whether a site's mask can be taken as a boolean one, and what is proven about its rows. Nothing here edits."""

import math
from dataclasses import dataclass, replace

import sympy
from sympy.logic.boolalg import Boolean

from attnpass.lowering.empty_rows import sure_keys
from attnpass.masks import algebra, pointwise
from attnpass.masks.scores import FAINT, Mask
from attnpass.masks.terms import TRUE, Const, Op, Term, axes_in, leaves_in
from attnpass.site import Axes, Site

# Adding this much to a score leaves nothing of the score.
SWALLOWING_FILL = -1e30
# A score overwritten with this much has no weight beside a visible one. bfloat16 stores -1e9 as -9.98e8.
_WEIGHTLESS_FILL = -9.9e8
_KEEP_ZERO = {"neg", "abs", "_to_copy"}
_POLYNOMIAL = _KEEP_ZERO | {"add", "sub", "rsub", "mul"}


@dataclass(frozen=True)
class Reading:
    """Keys outside `keep` have no weight in any row that has a key inside it."""

    keep: Boolean
    bias: Term | None  # which hides no row
    may_be_empty: bool
    averages: bool  # the fill is finite, so a row without a visible key weighs all keys alike


def plain_mask(site: Site) -> Mask:
    """The whole mask, without a bias of zero or a fill that nothing takes."""
    mask = site.whole_mask
    if isinstance(mask.bias, Const) and mask.bias.value == 0:
        mask = replace(mask, bias=None)
    return Mask(bias=mask.bias) if mask.keep is TRUE else mask


def read(site: Site) -> Reading | None:
    """None if the fill or the bias must be computed as written."""
    mask = plain_mask(site)
    adds = mask.adds_score or (mask.adds_bias and mask.bias is not None)
    if mask.fill > (SWALLOWING_FILL if adds else _WEIGHTLESS_FILL) or not has_tame_bias(mask, site.axes):
        return None
    may_be_empty = not sure_keys(mask.keep, site.axes)
    return Reading(mask.keep, mask.bias, may_be_empty, may_be_empty and mask.fill != -math.inf)


def has_tame_bias(mask: Mask, axes: Axes) -> bool:
    """Whether the bias is proven not to act as a second mask, which could hide a whole row."""
    bias = mask.bias
    if bias is None or any(_is_zero(algebra.substitute(bias, {axes.key: x})) for x in sure_keys(mask.keep, axes)):
        return True
    ops = (op for op in bias.atoms(Op) if axes_in(op) & {axes.query, axes.key})
    return (
        all(pointwise.is_integer(leaf.dtype) for leaf in leaves_in(bias))
        and all(abs(x.value) < -FAINT for x in bias.atoms(Const))
        and all(abs(x) < 2**20 for x in bias.atoms(sympy.Integer))
        and all(op.signature.name in _POLYNOMIAL for op in ops)
    )


def _is_zero(term: Term) -> bool:
    """As a bias by distance is on the diagonal, whatever its slopes."""
    if not isinstance(term, Op):
        return pointwise.is_constant(term) and pointwise.number(term) == 0
    name, zeros = term.signature.name, [_is_zero(operand) for operand in term.operands]
    return any(zeros) if name == "mul" else name in _POLYNOMIAL and all(zeros)
