"""Integers whose range passes what float32 holds exactly, as 16-bit limbs. They wrap around as int64 does."""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from attnpass.lowering.mps import scalars
from attnpass.lowering.mps.scalars import Code, Narrow, bounds, code_of, corners, is_constant

LIMB_BITS = 16
_DIGIT_BITS = 8  # products and long division need the room that half limbs leave
# Half of what is exact, so that a remainder's intermediate product and a carry still are.
NARROW = scalars.EXACT // 2
MAX_DIVISOR = NARROW >> _DIGIT_BITS


@dataclass(frozen=True)
class Wide:
    limbs: tuple[Narrow, ...]  # lowest first; only the last one has a sign
    low: int
    high: int
    kind = int

    @property
    def code(self) -> Code:
        return code_of(*self.limbs)


Integer = Any  # a Wide, a Scalar or a Python int


def is_narrow(low: int, high: int) -> bool:
    return low > -NARROW and high < NARROW


def _limb_count(low: int, high: int) -> int:
    return max((x if x >= 0 else ~x).bit_length() for x in (low, high)) // LIMB_BITS + 1


def _carried(columns: Sequence[Narrow], count: int, bits: int) -> list[Narrow]:
    """The lowest `count` digits, in two's complement, of the sum of `column << (bits * position)`."""
    base, carry, digits = 1 << bits, 0, []
    for position, column in enumerate([*columns, *[0] * count][:count]):
        total = scalars.add(column, carry)
        low, high = bounds(total)
        least = -base // 2 if position == count - 1 else 0
        if least <= low and high < least + base:
            digit, carry = total, 0
        else:
            digit = scalars.add(scalars.bitwise(operator.and_, scalars.sub(total, least), base - 1), least)
            # A constant may be too large to divide as a float.
            shifted = total >> bits if is_constant(total) else scalars.div(scalars.sub(total, digit), base)
            carry = scalars.as_integer(shifted, low >> bits, high >> bits)
        digits.append(digit)
    return digits


def limbs_of(x: Integer, count: int | None = None) -> list[Narrow]:
    return _carried(x.limbs if isinstance(x, Wide) else [x], count or _limb_count(*bounds(x)), LIMB_BITS)


def _digits_of(x: Integer) -> list[Narrow]:
    columns = [column for limb in limbs_of(x) for column in (limb, 0)]
    return _carried(columns, len(columns), _DIGIT_BITS)


def _nearest_float(columns: Sequence[Narrow]) -> Narrow:
    """Exact up to 2^24. Beyond that it is rounded, but keeps its sign and stays beyond."""
    total = scalars.as_float(columns[-1])
    for column in reversed(columns[:-1]):
        total = scalars.add(scalars.mul(total, float(1 << LIMB_BITS)), column)
    return total


def _fitted(low: int, high: int, bits: int) -> tuple[int, int]:
    limit = 1 << bits - 1
    return (low, high) if -limit <= low and high < limit else (-limit, limit - 1)


def from_limbs(columns: Sequence[Narrow], low: int, high: int, bits: int = 64) -> Integer:
    """The integer that the columns add up to, which lies in this range before it wraps around at `bits`."""
    low, high = _fitted(low, high, bits)
    if low == high:
        return low
    limbs = _carried(columns, _limb_count(low, high), LIMB_BITS)
    if all(map(is_constant, limbs)):
        return sum(limb << LIMB_BITS * position for position, limb in enumerate(limbs))
    code_of(*limbs).note("wide_integers")
    return scalars.as_integer(_nearest_float(limbs), low, high) if is_narrow(low, high) else Wide((*limbs,), low, high)


def _from_digits(columns: Sequence[Narrow], low: int, high: int) -> Integer:
    digits = _carried(columns, 2 * _limb_count(*_fitted(low, high, 64)), _DIGIT_BITS)
    pairs = zip(digits[::2], digits[1::2], strict=True)
    return from_limbs([scalars.add(a, scalars.mul(b, 1 << _DIGIT_BITS)) for a, b in pairs], low, high)


def from_whole_float(x: Narrow) -> Integer:
    base, limbs = float(1 << LIMB_BITS), []
    for _ in range(64 // LIMB_BITS):
        limb = scalars.remainder(x, base)
        limbs.append(scalars.as_integer(limb, 0, int(base) - 1))
        x = scalars.div(scalars.sub(x, limb), base)
    return from_limbs(limbs, -(1 << 63), (1 << 63) - 1)


def as_float(x: Integer) -> Narrow:
    return _nearest_float(x.limbs) if isinstance(x, Wide) else scalars.as_float(x)


def _columnwise(function: Callable[[Narrow, Narrow], Narrow], a: Integer, b: Integer) -> list[Narrow]:
    return [function(x, y) for x, y in itertools.zip_longest(limbs_of(a), limbs_of(b), fillvalue=0)]


def add(a: Integer, b: Integer) -> Integer:
    return from_limbs(_columnwise(scalars.add, a, b), *corners(operator.add, bounds(a), bounds(b)))


def sub(a: Integer, b: Integer) -> Integer:
    return from_limbs(_columnwise(scalars.sub, a, b), *corners(operator.sub, bounds(a), bounds(b)))


def mul(a: Integer, b: Integer) -> Integer:
    columns: list[Narrow] = [0] * (64 // _DIGIT_BITS)
    for (i, x), (j, y) in itertools.product(enumerate(_digits_of(a)), enumerate(_digits_of(b))):
        if i + j < len(columns):
            columns[i + j] = scalars.add(columns[i + j], scalars.mul(x, y))
    return _from_digits(columns, *corners(operator.mul, bounds(a), bounds(b)))


def divmod_of(a: Integer, divisor: Narrow) -> tuple[Integer, Narrow]:
    """Long division by a number from 1 to MAX_DIVISOR."""
    rest, digits = 0, []
    for digit in reversed(_digits_of(a)):
        quotient, rest = scalars.divmod_of(scalars.add(scalars.mul(rest, 1 << _DIGIT_BITS), digit), divisor)
        digits.append(scalars.known_within(quotient, -(1 << _DIGIT_BITS), (1 << _DIGIT_BITS) - 1))
    return _from_digits(digits[::-1], *corners(operator.floordiv, bounds(a), bounds(divisor))), rest


def compare(name: str, a: Integer, b: Integer) -> Narrow:
    return scalars.compare(name, _nearest_float(_columnwise(scalars.sub, a, b)), 0.0)


def _aligned(a: Integer, b: Integer) -> list[tuple[Narrow, Narrow]]:
    count = max(_limb_count(*bounds(x)) for x in (a, b))
    return list(zip(limbs_of(a, count), limbs_of(b, count), strict=True))


def bitwise(function: Callable[[int, int], int], a: Integer, b: Integer) -> Integer:
    limbs = [scalars.bitwise(function, x, y) for x, y in _aligned(a, b)]
    return from_limbs(limbs, *scalars.bitwise_bounds(function, bounds(a), bounds(b)))


def where(condition: Narrow, a: Integer, b: Integer) -> Integer:
    ends = (*bounds(a), *bounds(b))
    return from_limbs([scalars.where(condition, x, y) for x, y in _aligned(a, b)], min(ends), max(ends))


def known_within(x: Integer, low: int, high: int) -> Integer:
    if not isinstance(x, Wide):
        return scalars.known_within(x, low, high)
    return from_limbs(x.limbs, max(x.low, low), min(x.high, high))
