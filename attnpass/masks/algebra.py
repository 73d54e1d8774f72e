"""Constructors for integer and boolean terms. Each returns a normal form, so equal masks tend to be equal terms."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping

import sympy
import torch
from sympy import And, Not, Or
from sympy.logic.boolalg import Boolean

from attnpass import compat
from attnpass.masks.bounds import HIGHEST, LOWEST, fits, never_negative, within
from attnpass.masks.terms import (
    FALSE,
    TRUE,
    ZERO,
    Axis,
    Floor,
    IsZero,
    Max,
    Min,
    Mod,
    NonNegative,
    Select,
    Term,
    Wrapped,
    axes_in,
    is_size,
    symbols_in,
)

# A comparison is split into cases only when it has this few; the cases multiply.
_MOST_BRANCHES = 4


def expanded(term: sympy.Expr) -> sympy.Expr:
    """Multiply sums out, without looking inside our own functions."""
    term = sympy.sympify(term)
    if term.is_Add:
        return sympy.Add(*map(expanded, term.args))
    if not term.is_Mul or not any(factor.is_Add for factor in term.args):
        return term
    products = [sympy.S.One]
    for factor in term.args:
        products = [product * part for product in products for part in sympy.Add.make_args(expanded(factor))]
    return sympy.Add(*products)


def summands(term: sympy.Expr) -> tuple[sympy.Expr, ...]:
    return tuple(sympy.Add.make_args(expanded(term)))


def wrapped(term: sympy.Expr, largest_argument: int = HIGHEST) -> sympy.Expr:
    """What int64 arithmetic gives for a sum of products. Wrapping once, at the end, equals wrapping at each step."""

    def opened(part: sympy.Expr) -> sympy.Expr:
        return sympy.Mul(*(x.args[0] if isinstance(x, Wrapped) else x for x in sympy.Mul.make_args(part)))

    if fits(term, torch.int64, largest_argument):
        return term
    products = (part.as_coeff_Mul() for part in summands(sympy.Add(*map(opened, summands(term)))))
    term = sympy.Add(*(((factor - LOWEST) % 2**64 + LOWEST) * rest for factor, rest in products))
    return term if fits(term, torch.int64) else Wrapped(term)


def unwrapped(term: Term) -> Term:
    """The term as its author thinks of it, where nothing overflows. It serves to name a mask, never to compute one."""
    while found := term.atoms(Wrapped):
        term = substitute(term, {part: part.args[0] for part in found})
    return term


def exact_quotient(term: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr | None:
    """term / divisor, if that is a whole number by its form."""
    quotient = term / divisor
    factors = [factor for part in sympy.Add.make_args(quotient) for factor in sympy.Mul.make_args(part)]
    fractional = any((x.is_Rational and not x.is_Integer) or (x.is_Pow and x.exp.is_negative) for x in factors)
    return None if fractional else quotient


def _split_multiples(term: sympy.Expr, divisor: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """(whole, rest) with term = whole * divisor + rest."""
    if (whole := exact_quotient(term, divisor)) is not None:
        return expanded(whole), ZERO
    quotients = {part: exact_quotient(part, divisor) for part in summands(term)}
    whole = sympy.Add(*(quotient for quotient in quotients.values() if quotient is not None))
    return whole, sympy.Add(*(part for part, quotient in quotients.items() if quotient is None))


def floor_div(term: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr:
    if is_size(term):
        return term // divisor if term.is_Integer and divisor.is_Integer else compat.size_quotient(term, divisor)
    whole, rest = _split_multiples(term, divisor)
    if within(rest, divisor):
        return whole
    if isinstance(rest, Floor):
        return whole + floor_div(rest.args[0], rest.args[1] * divisor)
    for factor in _smaller_factors(rest, divisor):
        # (a * f + r) // (f * g) is a // g when 0 <= r < f.
        multiple, remainder = _split_multiples(rest, factor)
        if within(remainder, factor):
            return whole + floor_div(multiple, divisor / factor)
    return whole + (floor_div(rest, divisor) if is_size(rest) else Floor(rest, divisor))


def _smaller_factors(term: sympy.Expr, divisor: sympy.Expr) -> list[sympy.Expr]:
    coefficients = [part.as_coeff_Mul()[0] for part in summands(term) if not is_size(part)]
    return [c for c in coefficients if c > 1 and exact_quotient(divisor, c) is not None]


def modulo(term: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr:
    rest = _split_multiples(term, divisor)[1]
    if is_size(rest):
        return expanded(rest - divisor * floor_div(rest, divisor))
    return rest if within(rest, divisor) else Mod(rest, divisor)


def maximum(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr:
    if never_negative(expanded(a - b)) or never_negative(expanded(b - a)):
        return a if never_negative(expanded(a - b)) else b
    return (sympy.Max if is_size(a) and is_size(b) else Max)(a, b)


def minimum(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr:
    if never_negative(expanded(a - b)) or never_negative(expanded(b - a)):
        return b if never_negative(expanded(a - b)) else a
    return (sympy.Min if is_size(a) and is_size(b) else Min)(a, b)


def _by_cases(term: sympy.Expr, test: Callable[[sympy.Expr], Boolean]) -> Boolean | None:
    """Split a test on a `Select` of constants, or on one that ties several axes together."""
    factors = {factor for part in summands(term) for factor in sympy.Mul.make_args(part)}
    selects = [x for x in factors if isinstance(x, Select) and (len(axes_in(x)) > 1 or all(map(is_size, x.args[1:])))]
    if not selects or len(term.atoms(Select)) > _MOST_BRANCHES:
        return None
    chosen = min(selects, key=sympy.default_sort_key)
    condition, *branches = chosen.args
    return where(condition, *(test(term.xreplace({chosen: branch})) for branch in branches))


@functools.lru_cache(maxsize=4096)
def non_negative(term: sympy.Expr) -> Boolean:
    term = expanded(term)
    if never_negative(term):
        return TRUE
    if never_negative(-term - 1):
        return FALSE
    if (split := _by_cases(term, non_negative)) is not None:
        return split
    for part in summands(term):
        coefficient, core = part.as_coeff_Mul()
        rest = term - part
        if isinstance(core, Max | Min) and len(axes_in(core)) > 1 and len(term.atoms(Max, Min)) <= _MOST_BRANCHES:
            combine = any_of if isinstance(core, Max) == bool(coefficient > 0) else all_of
            return combine(non_negative(rest + coefficient * choice) for choice in core.args)
        if isinstance(core, Floor) and abs(coefficient) == 1 and is_size(rest):
            inner, divisor = core.args
            return non_negative(inner + rest * divisor if coefficient > 0 else (rest + 1) * divisor - 1 - inner)
    constant, parts = term.as_coeff_add()
    common = math.gcd(*(int(part.as_coeff_Mul()[0]) for part in parts))
    return NonNegative(sympy.Add(constant // common, *(part / common for part in parts)))


@functools.lru_cache(maxsize=4096)
def is_zero(term: sympy.Expr) -> Boolean:
    term = expanded(term)
    if term == 0:
        return TRUE
    if never_negative(term - 1) or never_negative(-term - 1):
        return FALSE
    if (split := _by_cases(term, is_zero)) is not None:
        return split
    for part in summands(term):
        coefficient, core = part.as_coeff_Mul()
        if len(axes_in(core)) < 2 or abs(coefficient) != 1 or not is_size(term - part):
            continue
        if isinstance(core, Max | Min | Floor):
            return all_of([non_negative(term), non_negative(-term)])
        wanted = -coefficient * (term - part)
        if isinstance(core, Mod) and within(wanted, core.args[1]):
            # (q - k) % n == c compares q % n with (k + c) % n, one axis on each side.
            pieces = summands(core.args[0])
            moved = sympy.Add(*(piece for piece in pieces if piece.could_extract_minus_sign() and axes_in(piece)))
            kept = core.args[0] - moved
            if moved != 0 and axes_in(kept):
                return is_zero(modulo(kept, core.args[1]) - modulo(wanted - moved, core.args[1]))
    return IsZero(-term if term.could_extract_minus_sign() else term)


def at_least(a: sympy.Expr, b: sympy.Expr) -> Boolean:
    return non_negative(sympy.sympify(a - b))


def below(a: sympy.Expr, b: sympy.Expr) -> Boolean:
    return non_negative(sympy.sympify(b - a - 1))


def equal(a: sympy.Expr, b: sympy.Expr) -> Boolean:
    return is_zero(sympy.sympify(a - b))


def negation(test: Boolean) -> Boolean:
    if isinstance(test, And | Or):
        return (any_of if isinstance(test, And) else all_of)(map(negation, test.args))
    return non_negative(-test.subject - 1) if isinstance(test, NonNegative) else Not(test)


@functools.lru_cache(maxsize=16384)
def implies(a: Boolean, b: Boolean) -> bool:
    """True only if it is proven that b holds wherever a does."""
    if a in (b, FALSE) or b is TRUE:
        return True
    if isinstance(b, And):
        return all(implies(a, part) for part in b.args)
    if isinstance(a, Or):
        return all(implies(part, b) for part in a.args)
    if isinstance(a, And) and any(implies(part, b) for part in a.args):
        return True
    if isinstance(b, Or):
        return any(implies(a, part) for part in b.args)
    if isinstance(a, IsZero) and isinstance(b, NonNegative):
        return never_negative(b.subject - a.subject) or never_negative(b.subject + a.subject)
    return isinstance(a, NonNegative) and isinstance(b, NonNegative) and never_negative(b.subject - a.subject)


def _combine(tests: Iterable[Boolean], kind: type[And | Or], covers: Callable[[Boolean, Boolean], bool]) -> Boolean:
    """`covers(a, b)` says that b adds nothing beside a."""
    combined = kind(*tests)
    if not isinstance(combined, kind):
        return combined
    kept: list[Boolean] = []
    for part in combined.args:
        if any(covers(other, part) for other in kept):
            continue
        if not isinstance(part, And | Or) and any(covers(other, negation(part)) for other in kept):
            return FALSE if kind is And else TRUE
        kept = [other for other in kept if not covers(part, other)] + [part]
    return kind(*kept)


def all_of(tests: Iterable[Boolean]) -> Boolean:
    return _combine(tests, And, implies)


def any_of(tests: Iterable[Boolean]) -> Boolean:
    return _combine(tests, Or, lambda a, b: implies(b, a))


def conjuncts(test: Boolean) -> tuple[Boolean, ...]:
    return tuple(test.args) if isinstance(test, And) else () if test is TRUE else (test,)


def is_test(term: Term) -> bool:
    # sympy counts every symbol as a Boolean.
    return isinstance(term, Boolean) and not isinstance(term, sympy.Expr)


def where(condition: Boolean, a: Term, b: Term) -> Term:
    if condition is TRUE or a == b:
        return a
    if condition is FALSE:
        return b
    if (pin := _pinned(condition)) and substitute(a, pin) == substitute(b, pin):
        return b
    if is_test(a):
        opposite = negation(condition)
        if a is TRUE or b is FALSE:
            return any_of([condition, b]) if a is TRUE else all_of([condition, a])
        if a is FALSE or b is TRUE:
            return all_of([opposite, b]) if a is FALSE else any_of([opposite, a])
        return any_of([all_of([condition, a]), all_of([opposite, b])])
    if isinstance(a, Select) and b in a.args[1:]:
        inner, other = (a.args[0], a.args[1]) if a.args[2] == b else (negation(a.args[0]), a.args[2])
        return where(all_of([condition, inner]), other, b)
    if isinstance(b, Select) and a in b.args[1:]:
        return where(negation(condition), b, a)
    return Select(condition, a, b)


def _pinned(condition: Boolean) -> dict[Term, Term] | None:
    """{axis: 0} if the condition holds only at the start of an axis."""
    first_only = isinstance(condition, NonNegative) and isinstance(-condition.subject, Axis)
    return {-condition.subject: ZERO} if first_only else None


_CONSTRUCTORS: dict[type, Callable[..., Term]] = {
    And: lambda *tests: all_of(tests),
    Or: lambda *tests: any_of(tests),
    Not: negation,
    NonNegative: non_negative,
    IsZero: is_zero,
    Select: where,
    Floor: floor_div,
    Mod: modulo,
    Max: maximum,
    Min: minimum,
    Wrapped: wrapped,
    sympy.Mul: lambda *factors: expanded(sympy.Mul(*factors)),
}


def substitute(term: Term, values: Mapping[Term, Term]) -> Term:
    """Replace subterms, all at once, and simplify what contains them."""
    affected = frozenset().union(*map(symbols_in, values))

    @functools.cache
    def rebuild(part: Term) -> Term:
        if part in values:
            return values[part]
        if not part.args or affected.isdisjoint(symbols_in(part)):
            return part
        return _CONSTRUCTORS.get(type(part), part.func)(*map(rebuild, part.args))

    return rebuild(term)


def unflatten(index: sympy.Expr, sizes: Iterable[sympy.Expr]) -> tuple[sympy.Expr, ...]:
    """The row-major coordinates of a flat index."""
    first, *others = list(sizes) or [None]
    coordinates: list[sympy.Expr] = []
    for size in reversed(others):
        coordinates.insert(0, modulo(index, size))
        index = floor_div(index, size)
    return () if first is None else (ZERO if first == 1 else index, *coordinates)


def flatten(coordinates: Iterable[sympy.Expr], sizes: Iterable[sympy.Expr]) -> sympy.Expr:
    index = ZERO
    for coordinate, size in zip(coordinates, sizes, strict=True):
        if isinstance(coordinate, Mod) and coordinate.args[1] == size:
            # n * (a // n) + a % n is a.
            whole = coordinate.args[0]
            if index == floor_div(whole, size):
                index = whole
                continue
        index = expanded(index * size + coordinate)
    return index
