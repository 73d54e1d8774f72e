"""Where the batch and the tokens lie in a tensor."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import sympy

from attnpass.errors import Declined
from attnpass.masks import algebra
from attnpass.masks.terms import Axis, Load, axes_in

Shape = Sequence[sympy.Expr]


class Mixes(Exception):
    """An op does not keep tokens apart, as far as can be told."""


class Run(NamedTuple):
    """An axis within a dimension, which may hold others too: the axis is `index // step % size`."""

    dim: int
    step: sympy.Expr
    size: sympy.Expr

    def reshaped(self, old: Shape, new: Shape) -> "Run":
        flat_step = self.step * math.prod(old[self.dim + 1 :])
        for dim, size in enumerate(new):
            step = _quotient(flat_step, math.prod(new[dim + 1 :]))
            if step is not None and _quotient(size, step * self.size) is not None:
                return Run(dim, step, self.size)
        raise Mixes


class Layout(NamedTuple):
    """A batch of one has no run. Neither has an axis along which a tensor is the same."""

    batch: Run | None
    token: Run | None

    @classmethod
    def of_load(cls, load: Load, batch: Axis, token: Axis) -> "Layout":
        return cls(_run_in(load, batch), _run_in(load, token))

    @property
    def grid(self) -> tuple[sympy.Expr, sympy.Expr]:
        batch, token = (sympy.S.One if run is None else run.size for run in self)
        return batch, token

    def reshaped(self, old: Shape, new: Shape) -> "Layout":
        return Layout(*(run and run.reshaped(old, new) for run in self))

    def packed(self, shape: Shape, rows: sympy.Expr) -> tuple[sympy.Expr, ...]:
        """The shape with one batch entry of `rows` tokens."""
        sizes = list(shape)
        for run, size in zip(self, (1, rows), strict=True):
            if run is not None:
                sizes[run.dim] = _times(sizes[run.dim], run.size) * size
        return tuple(sizes)

    def split(self, shape: Shape) -> tuple[list[sympy.Expr], list[int]]:
        """A finer shape in which each run is a dimension, and those dimensions, the batch first."""
        sizes: list[sympy.Expr] = []
        places = {}
        for dim, size in enumerate(shape):
            for run in self._outermost_first(dim):
                outer = _times(size, run.step * run.size)
                sizes += [outer] if outer != 1 else []
                places[run], size = len(sizes), run.step
                sizes.append(run.size)
            sizes += [size] if size != 1 else []
        return sizes, [places[run] for run in self if run is not None]

    def _outermost_first(self, dim: int) -> list[Run]:
        runs = [run for run in self if run is not None and run.dim == dim]
        return runs[::-1] if len(runs) == 2 and _quotient(runs[0].step, runs[1].step * runs[1].size) is None else runs


NO_TOKENS = Layout(None, None)


def _quotient(size: sympy.Expr | int, divisor: sympy.Expr | int) -> sympy.Expr | None:
    return algebra.exact_quotient(sympy.sympify(size), sympy.sympify(divisor))


def _times(size: sympy.Expr, part: sympy.Expr) -> sympy.Expr:
    if (count := _quotient(size, part)) is None:
        raise Declined(f"Dynamo has two names for one size, {size} and {part}.")
    return count


def _run_in(load: Load, axis: Axis) -> Run | None:
    dims = [dim for dim, index in enumerate(load.indices) if axis in axes_in(index)]
    if not dims:
        return None
    index, size = algebra.expanded(load.indices[dims[0]]), load.leaf.shape[dims[0]]
    run = Run(dims[0], index.coeff(axis), axis.size)
    if len(dims) > 1 or run.step == 0 or _quotient(size, run.step * run.size) is None:
        raise Mixes
    # The index is this axis alone, or it counts through the whole dimension in row-major order.
    if algebra.modulo(algebra.floor_div(index, run.step), run.size) != axis:
        raise Mixes
    return run
