"""Weights that are set to zero after the softmax, which is the usual cure for rows with no visible key."""

import math
from dataclasses import replace

import torch
from sympy.logic.boolalg import Boolean

from attnpass.errors import Declined
from attnpass.graph.nodes import argument, torch_name
from attnpass.masks import algebra, pointwise
from attnpass.masks.formula import with_item
from attnpass.masks.lift import Lifter, Origin
from attnpass.masks.reading import Fill
from attnpass.masks.rows import for_some_key
from attnpass.masks.terms import (
    TRUE,
    Axis,
    Const,
    Holds,
    Leaf,
    Load,
    Op,
    Select,
    Term,
    axes_in,
    float_dtype,
    symbols_in,
)
from attnpass.site import Problem


def _is_number(term: Term, value: float) -> bool:
    return isinstance(term, Const) and term.value == value


def zeroed(weight: Term, softmax: Leaf) -> tuple[Term, Boolean, bool] | None:
    """(the weight before, where it is kept, whether a NaN outside that becomes zero too)"""
    if isinstance(weight, Select) and softmax not in symbols_in(weight.args[0]):
        condition, a, b = weight.args
        if _is_number(a, 0) or _is_number(b, 0):
            return (a, condition, True) if _is_number(b, 0) else (b, algebra.negation(condition), True)
    if isinstance(weight, Op) and weight.signature.name == "mul":
        for before, factor in (weight.operands, weight.operands[::-1]):
            if isinstance(factor, Select) and {_is_number(x, 1) + 2 * _is_number(x, 0) for x in factor.args[1:]} == {
                1,
                2,
            }:
                condition = factor.args[0]
                return before, condition if _is_number(factor.args[1], 1) else algebra.negation(condition), False
            if algebra.is_test(factor):
                return before, factor, False
    return None


def tests_for_a_key(kept: Boolean, logit: Term, key: Axis, lifter: Lifter) -> bool:
    """Whether `kept` says that some score of the row is above -inf, as in torch's own decomposition of SDPA."""
    load = kept.subject if isinstance(kept, Holds) and isinstance(kept.subject, Load) else None
    origin = None if load is None else lifter.origins[load.leaf]
    if load is None or not isinstance(origin, Origin) or torch_name(origin.node) != "any" or origin.after is not None:
        return False
    tests, dim = lifter.read(argument(origin.node, 0, "input"), origin.node), argument(origin.node, 1, "dim")
    if not isinstance(dim, int) or len(tests.shape) != len(load.indices) or tests.shape[dim] != key.size:
        return False
    test = algebra.negation(tests.at(with_item(load.indices, dim % len(tests.shape), key.value)))
    subject = test.subject if isinstance(test, Holds) else None
    if isinstance(subject, Op) and subject.signature.name == "eq" and _is_number(subject.operands[1], -math.inf):
        return bool(subject.operands[0] == logit)
    dtype = float_dtype(logit)
    return bool(
        test == pointwise.apply(torch.ops.aten.eq.Scalar, [logit, Const(-math.inf, None)], [dtype, None], torch.bool)
    )


def with_zeros(problem: Problem, kept: Boolean, stops_nan: bool, lifter: Lifter) -> tuple[Problem, bool]:
    """The problem that says the same without that step, and whether its empty rows are zeros."""
    mask, reading, value = problem.mask, problem.reading, problem.value
    is_same = kept == mask.keep and kept is not TRUE
    if is_same and reading.is_boolean:
        return replace(problem, mask=replace(mask, fill=-math.inf)), stops_nan or reading.fill is Fill.WEIGHTLESS
    if is_same and reading.fill is Fill.HIDES:
        # A row that the bias empties stays NaN. One that the mask empties gets a sink, which takes all its weight.
        if not stops_nan or problem.sinks is not None or not reading.may_be_empty:
            return problem, False
        has_key = for_some_key(kept, problem.axes, lifter)
        sinks = algebra.where(has_key, Const(-math.inf, problem.dtype), Const(0, problem.dtype))
        return replace(problem, sinks=sinks), False
    # A key whose weight is zeroed for all queries may as well have a value of zero, unless that weight is NaN.
    hides_nan = stops_nan and not (is_same and reading.overwrites and (reading.bias is None or not mask.adds_bias))
    if axes_in(kept) <= set(value.axes) and not hides_nan:
        term = algebra.where(kept, value.term, Const(0, problem.dtype))
        return replace(problem, value=replace(value, term=term)), False
    if not is_same:
        raise Declined("After the softmax, the weights are zeroed by another mask than the one before it.")
    if reading.fill is not Fill.WEIGHTLESS:
        raise Declined(
            f"The weights are zeroed after the softmax, where keys filled with {mask.fill:g} may have had some."
        )
    raise Declined("The weights are zeroed after the softmax, and a bias may hide the keys that are left.")
