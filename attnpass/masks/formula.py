"""A tensor as a function from an index to a term, and the views of such a tensor."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import sympy
import torch
from sympy.logic.boolalg import Boolean

from attnpass.masks import algebra as alg
from attnpass.masks import pointwise
from attnpass.masks.terms import TRUE, ZERO, Axis, Holds, Leaf, Load, Op, Term, is_size

Index = tuple[sympy.Expr, ...]
Shape = tuple[sympy.Expr, ...]
# From an element of a view's base: whether the view holds it, and at which index.
Locate = Callable[[Index], tuple[Boolean, Index]]


@dataclass(frozen=True, eq=False)
class Formula:
    shape: Shape
    dtype: torch.dtype
    element: Callable[[Index], Term]
    locate: Locate | None = None  # set on views through which a write can be followed

    def __post_init__(self) -> None:
        object.__setattr__(self, "element", functools.cache(self.element))

    @classmethod
    def of_leaf(cls, leaf: Leaf) -> "Formula":
        assert leaf.dtype is not None
        boolean = leaf.dtype == torch.bool
        return cls(leaf.shape, leaf.dtype, lambda index: Holds(Load(leaf, *index)) if boolean else Load(leaf, *index))

    @classmethod
    def filled(cls, shape: Shape, dtype: torch.dtype, term: Term) -> "Formula":
        return cls(shape, dtype, lambda _: term)

    def at(self, index: Sequence[sympy.Expr]) -> Term:
        """The element at `index`, broadcasting as torch does."""
        own = zip(self.shape, index[len(index) - len(self.shape) :], strict=True)
        return self.element(tuple(ZERO if size == 1 else alg.expanded(i) for size, i in own))

    def near(self, index: Sequence[sympy.Expr]) -> Term:
        """Like `at` for an index that may be out of range, where any value will do but reading must be safe."""
        term = self.at(index)
        if not term.has(Load, Op):
            return term
        return self.at([alg.minimum(alg.maximum(i, ZERO), size - 1) for i, size in zip(index, self.shape, strict=True)])

    def axes(self, prefix: str = "i") -> tuple[Axis, ...]:
        return _axes(prefix, self.shape)

    def to(self, dtype: torch.dtype) -> "Formula":
        if dtype == self.dtype:
            return self
        return Formula(self.shape, dtype, lambda index: pointwise.cast(self.at(index), self.dtype, dtype))

    def as_base(self) -> "Formula":
        return replace(self, locate=lambda index: (TRUE, index))

    def view(self, shape: Shape, source: Callable[[Index], Sequence[sympy.Expr]], inverse: Locate | None) -> "Formula":
        """A view whose element at `index` is ours at `source(index)`."""
        outer = self.locate

        def locate(base_index: Index) -> tuple[Boolean, Index]:
            assert outer is not None
            assert inverse is not None
            inside, ours = outer(base_index)
            inside_too, index = inverse(ours)
            return alg.all_of([inside, inside_too]), index

        return Formula(shape, self.dtype, lambda index: self.at(source(index)), locate if outer and inverse else None)

    def permute(self, order: Sequence[int]) -> "Formula":
        order = [dim % len(order) for dim in order]
        return self.view(
            tuple(self.shape[dim] for dim in order),
            lambda index: [index[order.index(dim)] for dim in range(len(order))],
            lambda index: (TRUE, tuple(index[dim] for dim in order)),
        )

    def reshape(self, shape: Shape) -> "Formula":
        return self.view(
            shape,
            lambda index: reindex(index, shape, self.shape),
            lambda index: (TRUE, reindex(index, self.shape, shape)),
        )

    def slice(self, dim: int, start: sympy.Expr, step: sympy.Expr, count: sympy.Expr) -> "Formula":
        def inverse(index: Index) -> tuple[Boolean, Index]:
            offset = index[dim] - start
            inside = [alg.at_least(offset, 0), alg.below(offset, count * step), alg.is_zero(alg.modulo(offset, step))]
            return alg.all_of(inside), with_item(index, dim, alg.floor_div(offset, step))

        return self.view(
            with_item(self.shape, dim, count), lambda index: with_item(index, dim, start + index[dim] * step), inverse
        )


@functools.lru_cache(maxsize=1024)
def _axes(prefix: str, shape: Shape) -> tuple[Axis, ...]:
    return tuple(Axis(f"{prefix}{dim}", size) for dim, size in enumerate(shape))


def with_item(items: Sequence[sympy.Expr], position: int, item: sympy.Expr) -> Index:
    return (*items[:position], item, *items[position + 1 :])


def wrapped(index: sympy.Expr, size: sympy.Expr) -> sympy.Expr:
    """A Python-style index, which counts from the end if it is negative."""
    if is_size(index) and index.is_negative:
        return index + size
    return alg.where(alg.at_least(index, 0), index, index + size)


def reindex(index: Index, shape: Shape, new_shape: Shape) -> Index:
    """Where an element lies after a reshape. Dimensions are matched in the smallest groups, to keep terms simple."""
    old = [(i, size) for i, size in zip(index, shape, strict=True) if size != 1]
    new = [size for size in new_shape if size != 1]
    result: list[sympy.Expr] = []
    while old and new:
        groups = ((m, n) for m in range(1, len(old) + 1) for n in range(1, len(new) + 1))
        m, n = next(
            ((m, n) for m, n in groups if alg.expanded(math.prod(s for _, s in old[:m]) - math.prod(new[:n])) == 0),
            (len(old), len(new)),
        )
        result += alg.unflatten(alg.flatten(*zip(*old[:m], strict=True)), new[:n])
        old, new = old[m:], new[n:]
    coordinates = iter(result)
    return tuple(ZERO if size == 1 else next(coordinates, ZERO) for size in new_shape)
