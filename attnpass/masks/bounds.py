"""Interval bounds on integer terms. They may be loose, never wrong, and they add no guard."""

import functools

import sympy
import torch
from sympy import oo

from attnpass.masks.terms import ZERO, Axis, Floor, Load, Max, Min, Mod, Op, Select, Wrapped, is_size

Bounds = tuple[sympy.Expr, sympy.Expr]
_UNBOUNDED = (-oo, oo)
LOWEST, HIGHEST = -(2**63), 2**63 - 1
LARGEST_SIZE = 2**28  # the lifter guards the tensor sizes that a mask computes with to stay within this
_LONGEST_AXIS = sympy.Integer(2**48)  # what an address space can hold


def never_negative(term: sympy.Expr) -> bool:
    return _holds_for_all_sizes(bounds(term)[0])


def within(term: sympy.Expr, size: sympy.Expr) -> bool:
    return never_negative(term) and never_negative(size - 1 - term)


def limits(term: sympy.Expr) -> Bounds:
    """The least and greatest value as numbers, whatever the data and the integer arguments are."""
    return bounds(term, HIGHEST)


def fits(term: sympy.Expr, dtype: torch.dtype, largest_argument: int = HIGHEST) -> bool:
    """Whether `dtype` holds the term's value, and every partial sum of it, without wrapping around."""
    lows, highs = zip(*(bounds(part, largest_argument) for part in sympy.Add.make_args(term)), strict=True)
    info = torch.iinfo(dtype)
    return bool(info.min <= sum(min(x, 0) for x in lows) and sum(max(x, 0) for x in highs) <= info.max)


def _holds_for_all_sizes(size: sympy.Expr) -> bool:
    return bool(size >= 0 if size.is_Number else sympy.expand(size).is_nonnegative)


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
def bounds(term: sympy.Expr, largest_argument: int | None = None) -> Bounds:
    """The least and greatest value in terms of sizes; or as numbers, given a limit on symbolic integer arguments."""
    if term.is_Integer or (is_size(term) and largest_argument is None):
        return term, term
    if isinstance(term, Axis):
        high = bounds(term.size, largest_argument)[1]
        return ZERO, (high if largest_argument is None or term.size.is_Integer else min(high, _LONGEST_AXIS)) - 1
    if isinstance(term, Load | Op | Wrapped):
        dtype = term.leaf.dtype if isinstance(term, Load) else term.signature.result if isinstance(term, Op) else None
        info = torch.iinfo(dtype or torch.int64)
        return sympy.Integer(info.min), sympy.Integer(info.max)
    if isinstance(term, Select):
        (low, high), (other_low, other_high) = (bounds(branch, largest_argument) for branch in term.args[1:])
        return _lowest(low, other_low), _highest(high, other_high)
    if not isinstance(term, sympy.Add | sympy.Mul | sympy.Pow | Floor | Mod | Max | Min):
        return _size_limits(term, largest_argument) if largest_argument and is_size(term) else _UNBOUNDED
    parts = [bounds(part, largest_argument) for part in term.args]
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


def _size_limits(size: sympy.Expr, largest_argument: int) -> Bounds:
    """Of a symbol, or of a quotient, remainder or extreme of sizes. Dynamo marks only tensor sizes as positive."""
    if size.is_Symbol:
        limit = sympy.Integer(LARGEST_SIZE if size.is_positive else largest_argument)
        return ZERO if size.is_positive else -limit - 1, limit
    limit = max(abs(x) for part in size.args for x in bounds(part, largest_argument))
    return -limit, limit


def _quotient_bounds(low: sympy.Expr, high: sympy.Expr, divisor: sympy.Expr) -> Bounds:
    if low.is_Integer and high.is_Integer and divisor.is_Integer:
        return low // divisor, high // divisor
    whole = sympy.expand((high + 1) / divisor) if high is not oo else oo
    return _lowest(low, ZERO), whole - 1 if whole.is_integer else _highest(high, ZERO)
