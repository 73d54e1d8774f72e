"""What happens to a score between Q.K and the softmax, found by peeling its term one op at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from sympy.logic.boolalg import Boolean

from attnpass import compat
from attnpass.errors import Declined
from attnpass.masks import algebra as alg
from attnpass.masks import pointwise
from attnpass.masks.pointwise import arithmetic
from attnpass.masks.terms import TRUE, Axis, Const, Leaf, Load, Op, Select, Term, axes_in, float_dtype, symbols_in
from attnpass.masks.thresholds import FAINT, SWALLOWING, UNBEATABLE

aten = torch.ops.aten


@dataclass(frozen=True)
class Mask:
    """Where `keep` holds, a key's score is `score + bias`.

    Elsewhere it is `fill`, plus the score if `adds_score`, plus the bias if `adds_bias`. A finite fill is
    kept as written, because it decides what a row without a visible key gives.
    """

    keep: Boolean = TRUE
    bias: Term | None = None
    fill: float = -math.inf
    adds_score: bool = True
    adds_bias: bool = True

    def hidden_by(self, keep: Boolean, fill: float, dtype: torch.dtype) -> "Mask":
        """After `where(keep, scores, fill)`."""
        if keep is TRUE:
            return self
        replaces = not self.adds_score and not (self.adds_bias and self.bias is not None)
        if self.keep is TRUE or (fill == self.fill and (replaces or fill == -math.inf)):
            return Mask(alg.all_of([self.keep, keep]), self.bias, fill, adds_score=False, adds_bias=False)
        if self.adds_score:
            return Mask(bias=self.as_bias(dtype)).hidden_by(keep, fill, dtype)
        # A kernel has one fill. That is the highest, and the bias says how far below it the others lie.
        highest, wide = max(fill, self.fill), torch.promote_types(dtype, torch.float32)
        if self.bias is not None:
            wide = torch.promote_types(wide, float_dtype(self.bias) or wide)
        earlier = replace(self, fill=self.fill - highest).as_bias(wide)
        bias = alg.where(keep, earlier, pointwise.constant(fill - highest, wide))
        return Mask(alg.all_of([self.keep, keep]), bias, highest, adds_score=False)

    def floored(self, floor: Const, clamp: compat.OpOverload, differentiable: bool) -> "Mask":
        """After `clamp(scores, floor)`. The floor is so low that the mask alone says which scores reach it."""
        if self.bias is None:
            return replace(self, fill=floor.value, adds_score=False) if self.fill < floor.value else self
        assert floor.dtype is not None
        total, overwrites = self.as_bias(floor.dtype), self.keep is not TRUE and not self.adds_score
        raised, keep = arithmetic(clamp, total, floor), self.keep if overwrites else TRUE
        if differentiable:  # a score that is raised gets no gradient, like one that is overwritten
            keep = alg.all_of([keep, alg.negation(pointwise.compared(aten.lt.Tensor, total, floor))])
        if keep is TRUE:
            return Mask(bias=raised)
        if not overwrites or (self.fill <= floor.value and not self.adds_bias):
            return Mask(keep, raised, floor.value, adds_score=False, adds_bias=False)
        fill, raised = max(self.fill, floor.value), _widened(raised)
        return Mask(keep, alg.where(keep, raised, arithmetic(aten.sub.Tensor, raised, fill)), fill, adds_score=False)

    def plus(self, term: Term) -> "Mask":
        """After `scores + term`."""
        if _is_sum(term) and any(_splits_off(part) for part in term.operands):
            # The mask with the most axes gains most from being the predicate.
            first, second = sorted(term.operands, key=lambda part: -len(symbols_in(part)) * bool(_as_mask(part)))
            return self.plus(first).plus(second)
        if (split := _as_mask(term)) is not None:
            keep, shown, fill = split
            if fill == -math.inf and (self.keep is TRUE or self.fill == fill):
                return replace(self, keep=alg.all_of([self.keep, keep]), fill=fill).plus(shown)
            if self.keep is TRUE and (self.bias is None or _is_zero(shown)):
                bias = self.bias if _is_zero(shown) else shown
                return Mask(keep, bias, fill, adds_score=True, adds_bias=_is_zero(shown))
        # Beside -inf a bias changes nothing. Eager may not have added it there, so no NaN may flow back to it.
        adds_bias = self.keep is TRUE or self.fill != -math.inf
        if self.bias is None:
            return replace(self, bias=term, adds_bias=adds_bias)
        if _is_zero(term):
            return self
        earlier = self.bias
        if not self.adds_bias and self.fill != -math.inf:
            earlier = alg.where(self.keep, earlier, Const(0, float_dtype(earlier)))
        return replace(self, bias=arithmetic(aten.add.Tensor, _widened(earlier), term), adds_bias=adds_bias)

    def mapped(self, change: Callable[[Term], Term], dtype: torch.dtype) -> "Mask":
        """With a scaling or a cast applied to the fill and the bias."""
        fill = change(pointwise.constant(self.fill, dtype))
        return replace(self, fill=fill.value, bias=None if self.bias is None else change(self.bias))

    def substituted(self, values: dict[Term, Term]) -> "Mask":
        bias = None if self.bias is None else alg.substitute(self.bias, values)
        return replace(self, keep=alg.substitute(self.keep, values), bias=bias)

    def as_bias(self, dtype: torch.dtype) -> Term:
        """One term to add to the scores. The same mask only if `adds_score`, or if the fill swallows any score."""
        shown = Const(0, dtype) if self.bias is None else pointwise.as_float(self.bias, dtype)
        hidden = pointwise.constant(self.fill, dtype)
        if self.adds_bias and self.fill != -math.inf:
            hidden = arithmetic(aten.add.Tensor, hidden, shown)
        return alg.where(self.keep, shown, hidden)

    @property
    def terms(self) -> tuple[Term, ...]:
        return (self.keep,) if self.bias is None else (self.keep, self.bias)

    @property
    def hides(self) -> bool:
        """Whether the fill is low enough to call the keys outside `keep` hidden."""
        return self.fill < FAINT

    @property
    def is_rounded(self) -> bool:
        """Whether something is added to the scores that may round away a part of them."""
        return self.bias is not None or (self.keep is not TRUE and self.adds_score and self.fill > SWALLOWING)

    @property
    def is_empty(self) -> bool:
        return self.keep is TRUE and self.bias is None


def _is_zero(term: Term) -> bool:
    return isinstance(term, Const) and term.value == 0


def _is_sum(term: Term) -> bool:
    return isinstance(term, Op) and _plain_name(term) == "add" and None not in term.signature.operands


def _splits_off(term: Term) -> bool:
    """Whether a sum may be taken apart at this operand. In 16 bits a moderate fill rounds the rest of it away."""
    split, dtype = _as_mask(term), float_dtype(term)
    if split is None or dtype is None:
        return _is_sum(term) and any(map(_splits_off, term.operands))
    return dtype.itemsize > 2 or split[2] < UNBEATABLE


def _plain_name(op: Op) -> str:
    return "" if op.signature.keywords else op.signature.name


def _widened(term: Term) -> Term:
    return pointwise.as_float(term, torch.promote_types(float_dtype(term) or torch.float32, torch.float32))


def _as_mask(term: Term) -> tuple[Boolean, Term, float] | None:
    """(keep, the term where it holds, the fill elsewhere)."""
    if isinstance(term, Select):
        condition, a, b = term.args
        options = [(condition, a, b), (alg.negation(condition), b, a)]
        fills = [(keep, shown, x.value) for keep, shown, x in options if isinstance(x, Const) and x.value < FAINT]
        return min(fills, key=lambda option: option[2], default=None)
    return None


def added_mask(term: Term) -> Mask:
    """The mask that adding `term` to the scores makes."""
    mask = Mask().plus(term)
    return replace(mask, bias=None) if mask.keep is not TRUE and mask.bias is not None and _is_zero(mask.bias) else mask


@dataclass(frozen=True)
class Scores:
    """mask(softcap * tanh(scale * factor * Q.K / softcap)), where a softcap of 0 means none."""

    dtype: torch.dtype
    scale: float = 1.0
    factor: Term | None = None  # a scale that is known only at run time
    softcap: float = 0.0
    mask: Mask = Mask()
    rounded_in: torch.dtype | None = None  # the dtype in which a bias or a moderate fill rounds the scores
    halved_at: Const | None = None  # a floor that takes half the gradient of the scores that equal it

    def times(self, number: float) -> "Scores":
        sums_two = self.mask.keep is not TRUE and self.mask.bias is not None and self.mask.adds_bias
        if sums_two and abs(number) < 1 and -math.inf < self.mask.fill < UNBEATABLE:
            raise Declined("A fill and a bias, whose sum may have overflowed, are scaled down.")
        if not math.isfinite(number) or (number <= 0 and (self.softcap or self.mask.keep is not TRUE)):
            raise Declined(f"Masked or capped scores are multiplied by {number}.")
        mask = self.mask.mapped(lambda term: arithmetic(aten.mul.Tensor, term, number), self.dtype)
        if self.mask.keep is TRUE:
            mask = replace(mask, fill=-math.inf)
        if number != 1:
            self.require_no_wider_step()
        return replace(self, scale=self.scale * number, softcap=self.softcap * number, mask=mask)

    def require_no_wider_step(self) -> None:
        if self.rounded_in is not None and self.rounded_in.itemsize < self.dtype.itemsize:
            raise Declined(f"The masked scores are rounded to {self.rounded_in}, and then changed in {self.dtype}.")

    def check(self, key: Axis) -> None:
        """Raise Declined unless a Site can stand for these scores."""
        if self.factor is not None and key in axes_in(self.factor):
            raise Declined("The scores are scaled by a factor that differs from key to key.")
        if self.halved_at is not None and self.softcap:
            raise Declined("Capped scores go through `maximum`, whose gradient in an empty row is not reproduced.")

    def computed_in(self, operands: torch.dtype) -> torch.dtype:
        """A dtype for Q, K and V in which no step is narrower than eager's. Kernels keep scores in 32 bits."""
        dtype = torch.float64 if self.dtype == torch.float64 else operands
        if dtype == torch.float64 and self.rounded_in not in (None, dtype):
            if operands != dtype:
                return operands if self.factor is None else torch.float32  # float64 came too late to matter
            raise Declined(f"The masked scores are rounded to {self.rounded_in}, and the rest runs in {dtype}.")
        return dtype if self.factor is None else torch.promote_types(dtype, torch.float32)

    def scaled_query(self, query: Term, dtype: torch.dtype) -> Term:
        """Q in `dtype`, with the run-time factor folded in."""
        query = pointwise.as_float(query, dtype)
        return (
            query if self.factor is None else pointwise.as_float(arithmetic(aten.mul.Tensor, query, self.factor), dtype)
        )

    def floored(self, lowest: float, clamp: compat.OpOverload, differentiable: bool) -> "Scores":
        """After a clamp at the dtype's lowest value, by which models keep a sum of masks from reaching -inf."""
        mask, floor = self.mask, pointwise.constant(lowest, self.dtype)
        if floor.value == -math.inf:
            return self
        may_tie = mask.bias is not None or (mask.keep is not TRUE and mask.adds_score and mask.fill == floor.value)
        halves = differentiable and may_tie and clamp is aten.maximum.default
        return replace(self.masked(mask.floored(floor, clamp, differentiable)), halved_at=floor if halves else None)

    def masked(self, mask: Mask) -> "Scores":
        if mask.keep is not TRUE and mask.bias is not None and _is_zero(mask.bias):
            mask = replace(mask, bias=None)
        if (mask.bias, mask.is_rounded) != (self.mask.bias, self.mask.is_rounded) and mask.is_rounded:
            self.require_no_wider_step()
        if (
            self.rounded_in is not None
            and pointwise.constant(mask.fill, self.rounded_in).value == -math.inf < mask.fill
        ):
            self.require_no_wider_step()
        narrowest = min(self.dtype, self.rounded_in or self.dtype, key=lambda dtype: dtype.itemsize)
        return replace(self, mask=mask, rounded_in=narrowest if mask.is_rounded else None)


class Peeler:
    """`product` is the element that `start` describes. `symbolic` gives the float that a leaf stands for."""

    def __init__(
        self, product: Load, start: Scores, symbolic: Callable[[Leaf], torch.SymFloat], differentiable: bool
    ) -> None:
        self.product, self.start, self.symbolic, self.differentiable = product, start, symbolic, differentiable

    def peel(self, term: Term) -> Scores:
        if term == self.product:
            return self.start
        if isinstance(term, Select) and not self._has_score(term.args[0]):
            return self._select(*term.args)
        carriers = [i for i, x in enumerate(term.operands) if self._has_score(x)] if isinstance(term, Op) else []
        if len(carriers) != 1:
            raise Declined("The scores are combined with themselves, which is not a mask or a bias.")
        position, name = carriers[0], _plain_name(term)
        inner, others = term.operands[position], term.operands[:position] + term.operands[position + 1 :]
        scores = self.peel(inner)
        widens = term.signature.op is pointwise.CAST and term.signature.result.itemsize > scores.dtype.itemsize
        if scores.halved_at is not None and not widens:
            raise Declined("The scores change after `maximum`, whose gradient in an empty row is then not reproduced.")
        if name == "mul" or (name == "div" and position == 0):
            return self._scaled(scores, name, others[0])
        if name == "add" and len(others) == 1:
            return self._plus(scores, others[0])
        if name == "sub" and len(others) == 1:
            negated = arithmetic(aten.mul.Tensor, self._tensor(others[0], scores.dtype), -1.0)
            return self._plus(scores, negated) if position == 0 else self._plus(scores.times(-1.0), others[0])
        if name == "neg":
            return scores.times(-1.0)
        is_floor = name == "maximum" or (name == "clamp_min" and position == 0)
        if is_floor and isinstance(others[0], Const) and others[0].value < UNBEATABLE:
            clamp = aten.maximum.default if name == "maximum" else aten.clamp_min.Tensor
            return scores.floored(others[0].value, clamp, self.differentiable)
        if name == "tanh" and scores.mask.is_empty and not scores.softcap:
            return replace(scores, softcap=1.0)
        if term.signature.op is pointwise.CAST and term.signature.result.is_floating_point:
            return converted(scores, term.signature.result)
        raise Declined(f"The scores go through {term.signature.name}, which no kernel applies there.")

    def _has_score(self, term: Term) -> bool:
        return self.product.leaf in symbols_in(term)

    def _number(self, term: Term) -> float | None:
        while isinstance(term, Op) and term.signature.op is pointwise.CAST:
            term = term.operands[0] if float_dtype(term.operands[0]) else None
        if isinstance(term, Op) and _plain_name(term) == "mul" and getattr(term.operands[0], "value", None) == 1:
            term = term.operands[1]
        if isinstance(term, Leaf):
            # Taking its value guards on it, and another value would recompile.
            return None if compat.symbols_are_known_to_vary() else float(self.symbolic(term))
        return float(pointwise.number(term)) if term is not None and pointwise.is_constant(term) else None

    def _tensor(self, term: Term, dtype: torch.dtype) -> Term:
        if float_dtype(term) is not None:
            return term
        return pointwise.apply(aten.mul.Tensor, [Const(1, dtype), term], [dtype, None], dtype)

    def _plus(self, scores: Scores, term: Term) -> Scores:
        return scores.masked(scores.mask.plus(self._tensor(term, scores.dtype)))

    def _scaled(self, scores: Scores, name: str, by: Term) -> Scores:
        late = bool(scores.softcap) or scores.mask.keep is not TRUE
        if late and isinstance(by, Leaf) and not scores.softcap and scores.mask.fill == -math.inf:
            late = not self.symbolic(by) > 0  # a positive factor leaves -inf as it is, so only the sign is guarded
        if (pointwise.is_constant(by) or late) and (number := self._number(by)) is not None:
            return scores.times(number if name == "mul" else 1 / number if number else math.inf)
        if late:
            raise Declined("Masked or capped scores are scaled by a tensor, or by a number that changes.")
        scores.require_no_wider_step()
        op = aten.mul.Tensor if name == "mul" else aten.div.Tensor
        one = Const(1, torch.promote_types(scores.dtype, torch.float32))
        bias = None if scores.mask.bias is None else arithmetic(op, scores.mask.bias, by)
        factor = arithmetic(op, one if scores.factor is None else scores.factor, by)
        return replace(scores, factor=factor, mask=replace(scores.mask, bias=bias))

    def _select(self, condition: Boolean, a: Term, b: Term) -> Scores:
        if not self._has_score(a):
            condition, a, b = alg.negation(condition), b, a
        scores = self.peel(a)
        if self._has_score(b):
            other = self.peel(b)
            unmasked = [replace(x, mask=Mask(), rounded_in=None) for x in (scores, other)]
            if unmasked[0] != unmasked[1] or not (scores.mask.adds_score and other.mask.adds_score):
                raise Declined("The scores are computed in two different ways.")
            biases = [x.mask.as_bias(scores.dtype) for x in (scores, other)]
            return unmasked[0].masked(Mask().plus(alg.where(condition, *biases)))
        fill = self._number(b)
        if fill is None or not fill < math.inf:
            raise Declined("Scores are overwritten by a tensor, a number that changes, NaN or +inf.")
        fill = pointwise.constant(fill, scores.dtype).value
        return scores.masked(scores.mask.hidden_by(condition, fill, scores.dtype))


def converted(scores: Scores, dtype: torch.dtype) -> Scores:
    """After a cast. A narrower dtype can turn a finite fill into -inf."""
    if torch.promote_types(scores.dtype, dtype) == dtype or scores.mask.is_empty:
        return replace(scores, dtype=dtype)
    mask = scores.mask.mapped(lambda term: pointwise.as_float(term, dtype), scores.dtype)
    return replace(scores, dtype=dtype).masked(mask)
