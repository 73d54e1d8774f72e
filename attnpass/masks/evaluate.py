"""Evaluates terms on real tensors, at chosen indices only. Reports use it; kernels go through `emit`."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from sympy import And, Not, Or
from torch import Tensor

from attnpass.masks import algebra, overflow, pointwise
from attnpass.masks.terms import (
    ZERO,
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
    float_dtype,
    is_size,
)

_FOLDS: dict[type, Callable[..., Any]] = {
    And: operator.and_,
    Or: operator.or_,
    Max: torch.maximum,
    Min: torch.minimum,
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.pow,
    Floor: operator.floordiv,
    Mod: operator.mod,
}


@dataclass(frozen=True)
class Values:
    """What a term's symbols stand for in one call. Results are on the CPU, wherever the leaves are."""

    leaves: Mapping[Leaf, Any]
    sizes: Mapping[sympy.Symbol, int]
    indices: Mapping[Axis, Tensor]  # they broadcast against each other

    def at(self, indices: Mapping[Axis, Tensor]) -> "Values":
        return replace(self, indices={**self.indices, **indices})

    def size(self, size: sympy.Expr) -> int:
        return int(size.xreplace({symbol: sympy.Integer(self.sizes[symbol]) for symbol in size.free_symbols}))

    def unexpanded(self, term: Term) -> Term:
        """The term without the indices that an expanded leaf does not vary with."""
        loads = {}
        for load in term.atoms(Load):
            strides = self.leaves[load.leaf].stride()
            if 0 in strides:
                loads[load] = Load(load.leaf, *(i if n else ZERO for i, n in zip(load.indices, strides, strict=True)))
        return algebra.substitute(term, loads)

    def of(self, term: Term) -> Tensor:
        if pointwise.is_constant(term) or is_size(term):
            dtype = float_dtype(term) or (torch.bool if algebra.is_test(term) else torch.int64)
            return torch.tensor(self._number(term), dtype=dtype)
        if isinstance(term, Axis):
            return self.indices[term]
        if isinstance(term, Holds):
            return self.of(term.subject)
        if isinstance(term, Load):
            return self.gather(term.leaf, list(map(self.of, term.indices)))
        if isinstance(term, Op):
            return _widened(self._op(term))
        if isinstance(term, Wrapped):
            return self.of(overflow.computable(term))
        if isinstance(term, NonNegative | IsZero):
            if pointwise.is_constant(term := overflow.exact(term)):
                return self.of(term)
            difference, strict = term.difference() if isinstance(term, NonNegative) else (term.subject, False)
            compare = torch.eq if isinstance(term, IsZero) else torch.gt if strict else torch.ge
            return compare(*map(self.of, overflow.sides(difference)))
        if isinstance(term, Not):
            return ~self.of(term.args[0])
        if isinstance(term, Select):
            condition, a, b = map(self.of, term.args)
            return torch.where(condition, a, b)
        result: Tensor = functools.reduce(_FOLDS[type(term)], map(self.of, term.args))
        return result

    def gather(self, leaf: Leaf, indices: list[Tensor]) -> Tensor:
        """An index out of range would be a fatal assertion on an accelerator, so it is clamped."""
        tensor = self.leaves[leaf]
        inside = (index.clamp(0, size - 1).to(tensor.device) for index, size in zip(indices, tensor.shape, strict=True))
        return _widened(tensor[tuple(inside)].cpu())

    def _number(self, term: Term) -> Any:
        if isinstance(term, Leaf):
            return self.leaves[term]
        return pointwise.number(term) if pointwise.is_constant(term) else self.size(term)

    def _op(self, term: Op) -> Tensor:
        signature = term.signature
        # With no dimension an operand would take no part in choosing the dtype.
        operands = [
            self._number(operand) if dtype is None else torch.atleast_1d(self.of(operand)).to(dtype)
            for operand, dtype in zip(term.operands, signature.operands, strict=True)
        ]
        result: Tensor = (
            operands[0] if signature.op is pointwise.CAST else signature.op(*operands, **dict(signature.keywords))
        )
        return result.to(signature.result)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.long() if pointwise.is_integer(tensor.dtype) else tensor
