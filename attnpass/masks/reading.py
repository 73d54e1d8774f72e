"""What a mask's fill and bias mean to a kernel. Every kernel goes by this one reading, which knows no device."""

import enum
import functools
import math
from dataclasses import dataclass, replace

import sympy
import torch
from sympy.logic.boolalg import Boolean

from attnpass.masks import algebra, forms, pointwise
from attnpass.masks.scores import Mask
from attnpass.masks.terms import TRUE, Axes, Const, Op, Term, axes_in, float_dtype, leaves_in
from attnpass.masks.thresholds import FAINT, SWALLOWING, WEIGHTLESS

_POLYNOMIAL = {"neg", "abs", "_to_copy", "add", "sub", "rsub", "mul"}


class Fill(enum.Enum):
    """What becomes of a key outside the predicate."""

    HIDES = enum.auto()  # it has no weight: the fill is -inf, or there is no such key
    WEIGHTLESS = enum.auto()  # it has none beside a visible key, and a row without one weighs all keys alike
    ADDED = enum.auto()  # the fill is a bias, which large scores outweigh
    WRITTEN = enum.auto()  # the fill takes the score's place, and may have weight


@dataclass(frozen=True)
class Reading:
    mask: Mask  # without a bias of zero, or a fill that no key takes
    axes: Axes

    @classmethod
    def of(cls, mask: Mask, axes: Axes) -> "Reading":
        if isinstance(mask.bias, Const) and mask.bias.value == 0:
            mask = replace(mask, bias=None)
        return cls(Mask(bias=mask.bias) if mask.keep is TRUE else mask, axes)

    @property
    def keep(self) -> Boolean:
        return self.mask.keep

    @property
    def bias(self) -> Term | None:
        return self.mask.bias

    @property
    def fill(self) -> Fill:
        mask = self.mask
        if mask.fill == -math.inf:
            return Fill.HIDES
        adds = mask.adds_score or (mask.adds_bias and mask.bias is not None)
        if mask.fill <= (SWALLOWING if adds else WEIGHTLESS):
            return Fill.WEIGHTLESS
        return Fill.ADDED if mask.adds_score else Fill.WRITTEN

    @property
    def overwrites(self) -> bool:
        """Whether hidden scores are replaced, which stops their gradient and any NaN in them."""
        return not self.mask.adds_score

    @property
    def is_boolean(self) -> bool:
        """Whether the predicate alone says which keys have weight, in any row that has a key inside it."""
        return self.fill in (Fill.HIDES, Fill.WEIGHTLESS) and self.has_tame_bias

    @functools.cached_property
    def may_be_empty(self) -> bool:
        """Whether the predicate may leave a row without a key."""
        return not forms.sure_keys(self.keep, self.axes)

    @property
    def averages(self) -> bool:
        """Whether there may be rows that give the mean of V."""
        return self.may_be_empty and self.fill is Fill.WEIGHTLESS

    @functools.cached_property
    def has_tame_bias(self) -> bool:
        """Whether the bias is proven not to act as a second mask, which could hide a whole row."""
        bias, axes = self.bias, self.axes
        if bias is None:
            return True
        if any(_is_zero(algebra.substitute(bias, {axes.key: x})) for x in forms.sure_keys(self.keep, axes)):
            return True
        ops = (op for op in bias.atoms(Op) if axes_in(op) & {axes.query, axes.key})
        return (
            all(pointwise.is_integer(leaf.dtype) for leaf in leaves_in(bias))
            and all(abs(x.value) < -FAINT for x in bias.atoms(Const))
            and all(abs(x) < 2**20 for x in bias.atoms(sympy.Integer))
            and all(op.signature.name in _POLYNOMIAL for op in ops)
        )

    @property
    def band(self) -> forms.Band:
        return forms.band(self.keep, self.axes.query, self.axes.key)

    @property
    def stored_bias(self) -> Term | None:
        """The bias before any cast that only widens it. A kernel that widens as it reads saves that copy."""
        bias = self.bias
        while isinstance(bias, Op) and bias.signature.op is pointwise.CAST:
            source = float_dtype(bias.operands[0])
            if source is None or source.itemsize >= bias.signature.result.itemsize:
                break
            bias = bias.operands[0]
        return bias

    def holds_fill(self, dtype: torch.dtype) -> bool:
        return bool(pointwise.constant(self.mask.fill, dtype).value == self.mask.fill)


def _is_zero(term: Term) -> bool:
    """As a bias by distance is on the diagonal, whatever its slopes."""
    if not isinstance(term, Op):
        return pointwise.is_constant(term) and pointwise.number(term) == 0
    name, zeros = term.signature.name, [_is_zero(operand) for operand in term.operands]
    return any(zeros) if name == "mul" else name in _POLYNOMIAL and all(zeros)
