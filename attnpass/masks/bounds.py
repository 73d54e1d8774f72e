"""Interval bounds on integer terms. They may be loose, never wrong, and they add no guard."""

import functools

import sympy
import torch
from sympy import oo

from attnpass.masks.terms import ZERO, Axis, Const, Floor, Leaf, Load, Max, Min, Mod, Op, Select, float_dtype, is_size

Bounds = tuple[sympy.Expr, sympy.Expr]
_UNBOUNDED = (-oo, oo)
# To rule out overflow, sizes and the int64 data that masks do arithmetic on are taken to be below these.
_LARGEST_SIZE, _LARGEST_DATUM = 2**28, 2**31


def never_negative(term: sympy.Expr) -> bool:
    return _holds_for_all_sizes(bounds(term)[0])


def within(term: sympy.Expr, size: sympy.Expr) -> bool:
    return never_negative(term) and never_negative(size - 1 - term)


def fits(term: sympy.Expr, dtype: torch.dtype) -> bool:
    """Whether `dtype` holds the term's value without wrapping around."""
    low, high = bounds(term, True)
    return bool(torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max)


def _holds_for_all_sizes(size: sympy.Expr) -> bool:
    return size is oo or (size is not -oo and bool(sympy.expand(size).is_nonnegative))


def _lowest(*values: sympy.Expr, otherwise: sympy.Expr = -oo) -> sympy.Expr:
    def below(a: sympy.Expr, b: sympy.Expr) -> bool:
        return a == b or a is -oo or b is oo or (a is not oo and b is not -oo and _holds_for_all_sizes(b - a))

    return next((a for a in values if all(below(a, b) for b in values)), otherwise)


def _highest(*values: sympy.Expr, otherwise: sympy.Expr = oo) -> sympy.Expr:
    return -_lowest(*(-value for value in values), otherwise=-otherwise)


def _times(a: Bounds, b: Bounds) -> Bounds:
    if a[0] == a[1] and a[0].is_Integer and a[0] != 0:
        return (a[0] * b[0], a[0] * b[1]) if a[0] > 0 else (a[0] * b[1], a[0] * b[0])
    if all(low is not -oo and _holds_for_all_sizes(low) for low in (a[0], b[0])):
        return a[0] * b[0], oo if oo in (a[1], b[1]) else a[1] * b[1]
    corners = [ZERO if x == 0 or y == 0 else x * y for x in a for y in b]
    if any(corner.has(oo, -oo) and not corner.is_Number for corner in corners):
        return _UNBOUNDED
    return _lowest(*corners), _highest(*corners)


@functools.lru_cache(maxsize=4096)
def bounds(term: sympy.Expr, numeric: bool = False) -> Bounds:
    """The least and greatest value, in terms of sizes; or, if `numeric`, as numbers for an overflow check."""
    if term.is_Integer or (is_size(term) and not numeric):
        return term, term
    if isinstance(term, Axis):
        return ZERO, bounds(term.size, numeric)[1] - 1
    if isinstance(term, Load | Op):
        dtype = term.leaf.dtype if isinstance(term, Load) else term.signature.result
        assert dtype is not None
        if dtype != torch.int64 or (numeric and isinstance(term, Op) and _may_be_huge(term)):
            return sympy.Integer(torch.iinfo(dtype).min), sympy.Integer(torch.iinfo(dtype).max)
        return (sympy.Integer(-_LARGEST_DATUM), sympy.Integer(_LARGEST_DATUM)) if numeric else _UNBOUNDED
    if isinstance(term, Select):
        (low, high), (other_low, other_high) = bounds(term.args[1], numeric), bounds(term.args[2], numeric)
        return _lowest(low, other_low), _highest(high, other_high)
    if not isinstance(term, sympy.Add | sympy.Mul | sympy.Pow | Floor | Mod | Max | Min):
        limit = sympy.Integer(_LARGEST_SIZE)
        return (-limit, limit) if is_size(term) else _UNBOUNDED
    parts = [bounds(part, numeric) for part in term.args]
    lows, highs = zip(*parts, strict=True)
    if isinstance(term, sympy.Add):
        return -oo if -oo in lows else sum(lows), oo if oo in highs else sum(highs)
    if isinstance(term, sympy.Mul):
        return functools.reduce(_times, parts)
    if isinstance(term, sympy.Pow):
        return functools.reduce(_times, [parts[0]] * int(term.exp))
    if isinstance(term, Mod):
        return ZERO, highs[1] - 1
    if isinstance(term, Max):
        return _highest(*lows, otherwise=lows[1]), _highest(*highs)
    if isinstance(term, Min):
        return _lowest(*lows), _lowest(*highs, otherwise=highs[1])
    return _quotient_bounds(lows[0], highs[0], term.args[1])


def _may_be_huge(op: Op) -> bool:
    """An op that can grow was left uninterpreted because it may wrap around, as a hash does."""
    if op.signature.name in ("add", "sub", "rsub", "mul", "pow") or "shift" in op.signature.name:
        return True
    integers = [x for x in op.operands if isinstance(x, sympy.Expr) and not isinstance(x, Const | Leaf)]
    limits = [limit for x in integers if float_dtype(x) is None for limit in bounds(x, True)]
    return any(abs(limit) > _LARGEST_DATUM for limit in limits)


def _quotient_bounds(low: sympy.Expr, high: sympy.Expr, divisor: sympy.Expr) -> Bounds:
    if low.is_Integer and high.is_Integer and divisor.is_Integer:
        return low // divisor, high // divisor
    whole = sympy.expand((high + 1) / divisor) if high is not oo else oo
    return _lowest(low, ZERO), whole - 1 if whole.is_integer else _highest(high, ZERO)
