"""Turns terms back into graph nodes. Each result has a dimension per axis, of size 1 where the term is constant."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from sympy import And, Not, Or
from torch.fx import Node

from attnpass.graph.builder import Builder
from attnpass.graph.nodes import example
from attnpass.masks import algebra as alg
from attnpass.masks import overflow, pointwise
from attnpass.masks.bounds import never_negative
from attnpass.masks.lift import Lifter
from attnpass.masks.terms import (
    Axis,
    Floor,
    Holds,
    IsZero,
    Leaf,
    Load,
    Max,
    Min,
    Mod,
    NonNegative,
    Op,
    Select,
    Term,
    Wrapped,
    axes_in,
    float_dtype,
    is_size,
    leaves_in,
)

Axes = tuple[Axis, ...]
_FOLDS: dict[type, Callable[..., Any]] = {
    And: torch.logical_and,
    Or: torch.logical_or,
    Max: torch.maximum,
    Min: torch.minimum,
}
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.pow,
    Floor: operator.floordiv,
    Mod: operator.mod,
}


class Emitter:
    def __init__(self, lifter: Lifter, builder: Builder) -> None:
        self.lifter, self.builder = lifter, builder
        self.call = builder.call

    def tensor(self, term: Term, axes: Axes) -> Node:
        """Integers come out as int64. Equal terms share their nodes across the graph."""
        leaves = self.leaf_nodes(term)
        differentiable = self.builder.differentiable and float_dtype(term) is not None
        key = (term, tuple(axis if axis in axes_in(term) else None for axis in axes), leaves)
        return self.builder.shared((key, differentiable, self.builder.device), lambda: self._compute(term, axes))

    def leaf_nodes(self, term: Term) -> tuple[Node, ...]:
        """With the term, they tell one value from another."""
        return tuple(self.lifter.node_of(leaf, self.builder) for leaf in leaves_in(term))

    def whole(self, term: Term, axes: Axes) -> Node:
        """The same, expanded to the full size of every axis."""
        return self.builder.expand(self.tensor(term, axes), [axis.size for axis in axes])

    def number(self, term: Term) -> Any:
        """A Python number, or the node of a symbolic one."""
        if isinstance(term, Leaf):
            return self.lifter.node_of(term, self.builder)
        return pointwise.number(term) if pointwise.is_constant(term) else self.builder.size(term)

    def _operand(self, term: Term, axes: Axes) -> Any:
        return self.number(term) if is_size(term) else self.tensor(term, axes)

    def _compute(self, term: Term, axes: Axes) -> Node:
        call = self.call
        if pointwise.is_constant(term) or is_size(term):
            dtype = float_dtype(term) or (torch.bool if alg.is_test(term) else torch.int64)
            return call(torch.full, (1,) * len(axes), self.number(term), dtype=dtype, device=self.builder.device)
        if isinstance(term, Axis):
            positions = call(torch.arange, term.size, device=self.builder.device)
            return self._unsqueezed(positions, [term], axes)
        if isinstance(term, Holds):
            return self.tensor(term.subject, axes)
        if isinstance(term, Load | Op):
            node = self.load(term, axes) if isinstance(term, Load) else self._op(term, axes)
            return self.builder.cast(node, torch.int64) if pointwise.is_integer(example(node).dtype) else node
        if isinstance(term, Wrapped):
            return self.tensor(overflow.computable(term), axes)
        if isinstance(term, NonNegative | IsZero):
            if pointwise.is_constant(term := overflow.exact(term)):
                return self.tensor(term, axes)
            difference, strict = term.difference() if isinstance(term, NonNegative) else (term.subject, False)
            a, b = overflow.sides(difference)
            compare = torch.eq if isinstance(term, IsZero) else torch.gt if strict else torch.ge
            return call(compare, self.tensor(a, axes), self._operand(b, axes))
        if isinstance(term, Not | Select):
            function = torch.where if isinstance(term, Select) else torch.logical_not
            return call(function, *(self.tensor(part, axes) for part in term.args))
        if type(term) in _FOLDS:
            function, parts = _FOLDS[type(term)], [self.tensor(part, axes) for part in term.args]
        else:
            function, parts = _ARITHMETIC[type(term)], [self._operand(part, axes) for part in term.args]
        return functools.reduce(functools.partial(call, function), parts)

    def _op(self, term: Op, axes: Axes) -> Node:
        signature = term.signature
        operands = [
            self.number(operand) if dtype is None else self.builder.cast(self.tensor(operand, axes), dtype)
            for operand, dtype in zip(term.operands, signature.operands, strict=True)
        ]
        if signature.op is pointwise.CAST:
            return self.builder.cast(operands[0], signature.result)
        # The cast undoes what autocast may do at the site, which is not where the op was written.
        return self.builder.cast(self.call(signature.op, *operands, **dict(signature.keywords)), signature.result)

    def load(self, load: Load, axes: Axes) -> Node:
        """In the leaf's own dtype, and as a view where that is possible."""
        if (split := axis_split(load, axes)) is not None:
            axis, outer, inner = split
            position = axes.index(axis)
            finer = (*axes[:position], outer, inner, *axes[position + 1 :])
            node = self.tensor(alg.substitute(load, {axis: outer.value * inner.size + inner.value}), finer)
            node = self.call("expand", node, tuple(x.size if x in (outer, inner) else -1 for x in finer))
            return self.call("flatten", node, position, position + 1)
        node = self.lifter.node_of(load.leaf, self.builder)
        if example(node).device != self.builder.device:
            # Eager narrows a number on the host as it uses it, and Metal could not hold it.
            is_too_wide = load.leaf.dtype == torch.float64 and self.builder.device.type == "mps"
            node = self.call("to", node, self.builder.device, *[torch.float32] * is_too_wide)
        if _is_whole(load, axes):
            return node
        runs = [_run_of(index, size) for index, size in zip(load.indices, load.leaf.shape, strict=True)]
        used = [axis for run in runs if run is not None for axis in run[2]]
        if None in runs or len(set(used)) < len(used):
            return self.call(torch.ops.aten.index.Tensor, node, [self.tensor(index, axes) for index in load.indices])
        for dim, run in reversed(list(enumerate(runs))):
            assert run is not None
            node = self._view_run(node, dim, load.leaf.shape[dim], *run)
        return self._unsqueezed(node, used, axes)

    def _view_run(
        self, node: Node, dim: int, size: sympy.Expr, start: sympy.Expr, step: sympy.Expr, axes: Axes
    ) -> Node:
        """Replace a dimension by one for each of `axes`."""
        if not axes:
            return self.call("squeeze", node, dim) if size == 1 else self.call("select", node, dim, start)
        count = math.prod(axis.size for axis in axes)
        if step != 1:
            node = self.call(torch.ops.aten.slice.Tensor, node, dim, start, start + (count - 1) * step + 1, step)
        elif alg.expanded(count - size) != 0:
            node = self.call("narrow", node, dim, start, count)
        return self.call("unflatten", node, dim, tuple(axis.size for axis in axes)) if len(axes) > 1 else node

    def _unsqueezed(self, node: Node, present: Sequence[Axis], axes: Axes) -> Node:
        node = self.builder.permute(node, [present.index(axis) for axis in axes if axis in present])
        if len(present) == len(axes):
            return node
        return self.call(operator.getitem, node, tuple(slice(None) if axis in present else None for axis in axes))


def axis_split(term: Term, axes: Sequence[Axis]) -> tuple[Axis, Axis, Axis] | None:
    """An axis that the term divides evenly, as (axis, quotient, remainder). Folded heads give such terms."""
    for part in sorted(term.atoms(Floor, Mod), key=sympy.default_sort_key):
        axis, divisor = part.args
        if axis in axes and (count := alg.exact_quotient(axis.size, divisor)) not in (None, 1):
            return axis, Axis(f"{axis.name}_outer", count), Axis(f"{axis.name}_inner", divisor)
    return None


def _is_whole(load: Load, axes: Axes) -> bool:
    """Whether the leaf already has one dimension for each axis, in order."""
    return len(load.indices) == len(axes) and all(
        index == 0 if size == 1 else index == axis and size == axis.size
        for index, size, axis in zip(load.indices, load.leaf.shape, axes, strict=True)
    )


def _run_of(index: sympy.Expr, size: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr, Axes] | None:
    """(start, step, axes) if the index walks evenly through a dimension as its axes count in row-major order."""
    strides = {axis: alg.expanded(index).coeff(axis) for axis in axes_in(index)}
    start = alg.expanded(index - sum(stride * axis for axis, stride in strides.items()))
    if not is_size(start) or not all(is_size(stride) and stride.is_positive for stride in strides.values()):
        return None
    last = start + sum(stride * (axis.size - 1) for axis, stride in strides.items())
    if start.is_negative or never_negative(alg.expanded(last - size)):
        return None  # out of range: let the gather raise, as it does in eager
    for innermost in strides:
        order = [innermost]
        while len(order) < len(strides):
            wanted = alg.expanded(strides[order[0]] * order[0].size)
            outer = next((axis for axis in strides if strides[axis] == wanted and axis not in order), None)
            if outer is None:
                break
            order.insert(0, outer)
        else:
            return start, strides[innermost], tuple(order)
    return None if strides else (start, sympy.S.One, ())
