"""`maximum` gives a score that equals its floor half of the gradient, which no kernel does."""

from dataclasses import replace

import torch

from attnpass.masks import algebra, pointwise
from attnpass.masks.lift import Lifter
from attnpass.masks.rows import for_some_key
from attnpass.masks.terms import TRUE, Const
from attnpass.site import Problem

aten = torch.ops.aten


def with_halved_gradient(problem: Problem, floor: Const | None, lifter: Lifter) -> Problem:
    """Such a score has weight only in a row with none higher.

    There the floor swallows any product, so halving Q changes no value, and halves the gradients of both Q and K.
    """
    if floor is None:
        return problem
    assert floor.dtype is not None
    above = algebra.negation(pointwise.compared(aten.le.Tensor, problem.mask.as_bias(floor.dtype), floor))
    if (has_higher := for_some_key(above, problem.axes, lifter)) is TRUE:
        return problem
    share = algebra.where(has_higher, Const(1, problem.dtype), Const(0.5, problem.dtype))
    query = pointwise.arithmetic(aten.mul.Tensor, problem.query.term, share)
    return replace(problem, query=replace(problem.query, term=query))
