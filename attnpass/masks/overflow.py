"""Rewrites integer comparisons so that int64 arithmetic evaluates them exactly.

A term is an exact integer, so the algebra may move any summand across a comparison. A machine may not: timestamps,
sentinels and hashes lie near the ends of int64. The results here are for evaluating, and are not in normal form.
"""

import functools

import sympy
import torch
from sympy import And, Integer, Not, Or
from sympy.logic.boolalg import Boolean

from attnpass.masks import algebra
from attnpass.masks.bounds import HIGHEST, LOWEST, fits, limits
from attnpass.masks.terms import (
    FALSE,
    TRUE,
    Axis,
    Floor,
    IsZero,
    Max,
    Min,
    Mod,
    NonNegative,
    Op,
    Select,
    Signature,
    Wrapped,
    axes_in,
    is_size,
)

# Summands within _SMALL cannot outweigh one that was clamped to _SATURATED, nor make it overflow.
_SMALL, _SATURATED = 2**60, 2**61
_HALF_WORD = Integer(2**32)
_SMALL_FACTOR = 2**20
_XOR = Signature(torch.ops.aten.bitwise_xor.Scalar, (torch.int64, None), torch.int64)


def sides(difference: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """(a, b) with a - b = difference and no negation, which could overflow on a sentinel."""
    negative = sympy.Add(*(part for part in algebra.summands(difference) if part.could_extract_minus_sign()))
    return algebra.expanded(difference - negative), -negative


@functools.lru_cache(maxsize=4096)
def exact(test: NonNegative | IsZero, bare: bool = True) -> Boolean:
    """The same test, with a subject that does not overflow however its summands are shared between the two sides.

    With `bare`, one value against another stays as it is, since comparing them needs no arithmetic.
    """
    low, high = limits(test.subject)
    if high < 0 or (low > 0 and isinstance(test, IsZero)):
        return FALSE
    if low >= 0 and isinstance(test, NonNegative):
        return TRUE
    parts = algebra.summands(test.subject)
    large = [part for part in parts if max(map(abs, limits(part))) * len(parts) > _SMALL]
    if not large or (bare and _is_bare(test)):
        return test
    return type(test)(test.subject - sympy.Add(*large) + _saturated(large))


def _is_bare(test: NonNegative | IsZero) -> bool:
    difference = test.difference()[0] if isinstance(test, NonNegative) else test.subject
    return all(not side.is_Add and fits(side, torch.int64) for side in sides(difference))


def _saturated(parts: list[sympy.Expr]) -> sympy.Expr:
    """Their sum, or a value of its sign near _SATURATED if it is larger than that."""
    factor, value = parts[0].as_coeff_Mul()
    if len(parts) == 1 and abs(factor) <= _SMALL_FACTOR:
        return factor * _clamped(value, _SATURATED // abs(factor))
    upper, lower = [], []
    for part in parts:
        factor, value = part.as_coeff_Mul()
        factor, value = (factor, value) if abs(factor) <= _SMALL_FACTOR else (1, part)
        value = Wrapped(value) if is_size(value) and not value.is_Integer else value
        upper.append(factor * (value // _HALF_WORD if value.is_Integer else Floor(value, _HALF_WORD)))
        lower.append(factor * (value % _HALF_WORD if value.is_Integer else Mod(value, _HALF_WORD)))
    low = sympy.Add(*lower)
    high = _clamped(sympy.Add(*upper, Floor(low, _HALF_WORD)), _SATURATED // _HALF_WORD)
    return high * _HALF_WORD + Mod(low, _HALF_WORD)


def _clamped(value: sympy.Expr, limit: int) -> sympy.Expr:
    return Max(Min(value, limit), -limit)


def computable(wrapped: Wrapped) -> sympy.Expr:
    """The sum inside, with its sizes as tensors. Python would compute them without wrapping around."""

    def product(part: sympy.Expr) -> sympy.Expr:
        return sympy.Mul(*(Wrapped(x) if is_size(x) and not x.is_Integer else x for x in sympy.Mul.make_args(part)))

    inner = wrapped.args[0]
    return (
        inner if is_size(inner) and not (inner.is_Add or inner.is_Mul) else sum(map(product, algebra.summands(inner)))
    )


def separated(test: Boolean, query: Axis, key: Axis) -> Boolean:
    """The same test, with exact comparisons that set a value of the query against one of the key where they can."""
    if isinstance(test, And | Or | Not):
        return test.func(*(separated(part, query, key) for part in test.args))
    if not isinstance(test, NonNegative | IsZero):
        return test
    for part in algebra.summands(test.subject):
        sign, wrapped = part.as_coeff_Mul()
        if not isinstance(wrapped, Wrapped) or abs(sign) != 1 or not {query, key} <= axes_in(wrapped):
            continue
        rest = test.subject - part
        axis = query if key in axes_in(rest) else key
        inner = algebra.summands(wrapped.args[0])
        if any({query, key} <= axes_in(x) for x in (rest, *inner)):
            break
        moving = sympy.Add(*(x for x in inner if axis in axes_in(x)))
        fixed, moving = algebra.wrapped(wrapped.args[0] - moving), algebra.wrapped(moving)
        if isinstance(test, IsZero):
            if not fits(-sign * rest, torch.int64):
                break
            return exact(IsZero(_atom(moving) - Wrapped(algebra.expanded(-sign * rest - fixed))))
        at_least = _sum_at_least(fixed, _atom(moving), -rest if sign > 0 else rest + 1)
        return at_least if sign > 0 else Not(at_least)
    return exact(test)


def _atom(value: sympy.Expr) -> sympy.Expr:
    return Wrapped(value) if value.is_Add or value.is_Mul else value


def _sum_at_least(fixed: sympy.Expr, moving: sympy.Expr, least: sympy.Expr) -> Boolean:
    """Whether `fixed + moving`, wrapped around, is at least `least`.

    The values of `moving` for which it is run from `first` to `last`, and may pass over the end of int64 on the way.
    """
    first = Wrapped(algebra.expanded(least - fixed))
    # HIGHEST - fixed. Spelt as a subtraction, a C++ compiler could assume that it does not overflow.
    last = Op.of(_XOR, fixed, Integer(HIGHEST))
    in_one_piece = NonNegative(algebra.expanded(last + least + 1))
    always, never = exact(NonNegative(LOWEST - least)), exact(NonNegative(least - HIGHEST - 1))

    def limit(if_always: int, if_never: int, otherwise: sympy.Expr) -> sympy.Expr:
        for condition, value in ((always, if_always), (never, if_never)):
            otherwise = otherwise if condition is FALSE else Select(condition, value, otherwise)
        return otherwise

    start = limit(LOWEST, HIGHEST, first)
    stop = limit(HIGHEST, LOWEST, Select(in_one_piece, last, HIGHEST))
    second_stop = limit(LOWEST, LOWEST, Select(in_one_piece, LOWEST, Wrapped(last + 1)))
    return Or(And(NonNegative(moving - start), NonNegative(stop - moving)), NonNegative(second_stop - moving - 1))
