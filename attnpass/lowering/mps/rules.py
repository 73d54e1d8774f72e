"""How each pointwise op is written for the shader. A rule gets operands of one kind; None means "try the next"."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from attnpass.errors import Declined
from attnpass.lowering.mps import arithmetic, scalars, wide
from attnpass.lowering.mps.arithmetic import Value, add, compare, mul, sub, where
from attnpass.lowering.mps.scalars import bounds, is_constant, kind_of

aten = torch.ops.aten
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
LOGICAL = ("logical_and", "logical_or", "logical_not", "logical_xor")
# On floats, these turn a difference in rounding into a different answer.
STEPWISE = ("floor", "ceil", "trunc", "round", "sign", "remainder", "fmod", "floor_divide", "trunc_divide")
_MAX_EXPONENT = 8


@dataclass(frozen=True)
class Rule:
    name: str  # for the report; empty where the op stays what it was
    kinds: tuple[type, ...]
    write: Callable[..., Value | None]
    repairs: bool  # the generator accepts the op and gets it wrong, so the rule fires whatever torch says
    approximates: bool  # equal up to the last bits only


RULES: dict[str, list[Rule]] = defaultdict(list)
_ANY, _NUMBERS = (bool, int, float), (int, float)


def rule(
    name: str, ops: str, kinds: tuple[type, ...], repairs: bool = False, approximates: bool = False
) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    def register(write: Callable[..., Value]) -> Callable[..., Value]:
        for op in ops.split():
            RULES[op].append(Rule(name, kinds, write, repairs, approximates))
        return write

    return register


def _like(x: Value, number: int) -> Value:
    return kind_of(x)(number)


@rule("boolean_sum", "add", (bool,), repairs=True)
def boolean_sum(a: Value, b: Value, alpha: Value = True) -> Value:
    return scalars.either(a, scalars.both(b, bool(alpha)))


@rule("alpha", "add", _NUMBERS, repairs=True)
def add_with_alpha(a: Value, b: Value, alpha: Value = 1) -> Value | None:
    return None if alpha == 1 else add(a, mul(b, _like(b, alpha)))


@rule("alpha", "sub", _NUMBERS, repairs=True)
def sub_with_alpha(a: Value, b: Value, alpha: Value = 1) -> Value | None:
    return None if alpha == 1 else sub(a, mul(b, _like(b, alpha)))


rule("", "add", _NUMBERS)(lambda a, b, alpha=1: add(a, b))
rule("", "sub", _NUMBERS)(lambda a, b, alpha=1: sub(a, b))
rule("", "mul", _NUMBERS)(mul)
rule("", "div", (float,))(scalars.div)
rule("", "mul logical_and bitwise_and minimum", (bool,))(scalars.both)
rule("", "logical_or bitwise_or maximum", (bool,))(scalars.either)
rule("", "logical_not", (bool,))(scalars.negation)
rule("", "bitwise_and", (int,))(functools.partial(arithmetic.bitwise, operator.and_))
rule("", "bitwise_or", (int,))(functools.partial(arithmetic.bitwise, operator.or_))
rule("", "where", _ANY)(where)
rule("", "neg", (int,))(functools.partial(sub, 0))
for _name in COMPARISONS:
    rule("", _name, _ANY)(functools.partial(compare, _name))
for _name in ("neg", "abs", "exp", "exp2", "log", "sqrt", "rsqrt", "tanh", "sin", "cos"):
    rule("", _name, (float,))(functools.partial(scalars.function_of, getattr(aten, _name).default))

rule("logical_not", "bitwise_not", (bool,))(scalars.negation)
rule("xor", "bitwise_xor logical_xor", (bool,))(functools.partial(compare, "ne"))
rule("min_max", "maximum", _NUMBERS, repairs=True)(arithmetic.maximum)
rule("min_max", "minimum", _NUMBERS, repairs=True)(arithmetic.minimum)
rule("clamp", "clamp_min", _NUMBERS)(arithmetic.maximum)
rule("clamp", "clamp_max", _NUMBERS)(arithmetic.minimum)
rule("floor", "floor", (float,))(scalars.floored)
rule("trunc", "trunc", (float,))(scalars.truncated)
rule("reciprocal", "reciprocal", (float,))(functools.partial(scalars.div, 1.0))
rule("", "floor ceil trunc round", (int,))(lambda x: x)


@rule("", "abs", (int,))
def magnitude(x: Value) -> Value:
    result = where(compare("lt", x, 0), sub(0, x), x)
    largest = max(map(abs, bounds(x)))
    return wide.known_within(result, 0, largest) if largest < 1 << 63 else result


@rule("integer_not", "bitwise_not", (int,))
def integer_not(x: Value) -> Value:
    return sub(-1, x)


@rule("xor", "bitwise_xor", (int,))
def integer_xor(a: Value, b: Value) -> Value:
    difference = sub(arithmetic.bitwise(operator.or_, a, b), arithmetic.bitwise(operator.and_, a, b))
    return wide.known_within(difference, *scalars.bitwise_bounds(operator.xor, bounds(a), bounds(b)))


def _power_of_two(count: Value) -> Value:
    low, high = bounds(count)
    if low < 0 or high > 62:
        raise Declined("It shifts by an amount that may be negative or above 62.")
    power = 1 << low
    for exponent in range(low + 1, high + 1):
        power = where(compare("eq", count, exponent), 1 << exponent, power)
    return power


@rule("shift", "bitwise_left_shift __lshift__", (int,))
def shift_left(x: Value, count: Value) -> Value:
    return mul(x, _power_of_two(count))


@rule("shift", "bitwise_right_shift __rshift__", (int,))
def shift_right(x: Value, count: Value) -> Value:
    return arithmetic.divmod_of(x, _power_of_two(count))[0]


def _exact_divisor(b: Value) -> float:
    """Metal rounds the quotient before it floors it. With these divisors that never crosses a whole number."""
    if not (is_constant(b) and b and (b.is_integer() or abs(math.frexp(b)[0]) == 0.5)):
        raise Declined("It floor-divides floats, which the shader does exactly only by a whole constant.")
    return b


@rule("floor_divide", "floor_divide", _NUMBERS)
def floor_divide(a: Value, b: Value) -> Value:
    if kind_of(a) is int:
        return arithmetic.divmod_of(a, b)[0]
    return scalars.floored(scalars.div(a, _exact_divisor(b)))


@rule("", "remainder", _NUMBERS)
def remainder(a: Value, b: Value) -> Value:
    return arithmetic.divmod_of(a, b)[1] if kind_of(a) is int else scalars.remainder(a, _exact_divisor(b))


def _rounds_away_from_zero(a: Value, b: Value, rest: Value) -> Value:
    return scalars.both(compare("ne", rest, 0), compare("ne", compare("lt", a, 0), compare("lt", b, 0)))


@rule("trunc_divide", "trunc_divide", _NUMBERS)
def trunc_divide(a: Value, b: Value) -> Value:
    if kind_of(a) is float:
        return scalars.truncated(scalars.div(a, b))
    quotient, rest = arithmetic.divmod_of(a, b)
    return add(quotient, scalars.as_integer(_rounds_away_from_zero(a, b, rest), 0, 1))


@rule("fmod", "fmod", _NUMBERS)
def fmod(a: Value, b: Value) -> Value:
    if kind_of(a) is float:
        rest = scalars.remainder(scalars.function_of(aten.abs.default, a), abs(_exact_divisor(b)))
        return where(compare("lt", a, 0.0), mul(rest, -1.0), rest)
    rest = arithmetic.divmod_of(a, b)[1]
    return where(_rounds_away_from_zero(a, b, rest), sub(rest, b), rest)


@rule("ceil", "ceil", (float,))
def ceil(x: Value) -> Value:
    return mul(scalars.floored(mul(x, -1.0)), -1.0)


@rule("round", "round", (float,))
def round_half_to_even(x: Value) -> Value:
    whole = scalars.truncated(x)
    fraction = scalars.function_of(aten.abs.default, sub(x, whole))
    odd = compare("ne", scalars.remainder(whole, 2.0), 0.0)
    outwards = scalars.either(compare("gt", fraction, 0.5), scalars.both(compare("eq", fraction, 0.5), odd))
    return where(outwards, add(whole, sign(x)), whole)


@rule("clamp", "clamp", _NUMBERS, repairs=True)
def clamp(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else arithmetic.maximum(x, low)
    return x if high is None else arithmetic.minimum(x, high)


@rule("relu", "relu", _NUMBERS)
def relu(x: Value) -> Value:
    return arithmetic.maximum(x, _like(x, 0))


@rule("sign", "sign", _NUMBERS)
def sign(x: Value) -> Value:
    zero = _like(x, 0)
    return where(compare("gt", x, zero), _like(x, 1), where(compare("lt", x, zero), _like(x, -1), zero))


@rule("float_class", "isnan", _ANY)
def is_nan(x: Value) -> Value:
    return compare("ne", x, x)


@rule("float_class", "isinf", (float,))
def is_infinite(x: Value) -> Value:
    return compare("eq", scalars.function_of(aten.abs.default, x), math.inf)


@rule("small_power", "pow", _NUMBERS)
def small_power(x: Value, exponent: Value) -> Value | None:
    if not is_constant(exponent):
        return None
    if abs(exponent) == 0.5:
        return scalars.function_of((aten.sqrt if exponent > 0 else aten.rsqrt).default, x)
    if exponent not in range(-_MAX_EXPONENT if kind_of(x) is float else 0, _MAX_EXPONENT + 1):
        return None
    power = functools.reduce(mul, [x] * abs(int(exponent))) if exponent else _like(x, 1)
    return power if exponent >= 0 else scalars.div(1.0, power)


@rule("exponential", "pow", _NUMBERS, approximates=True)
def exponential(base: Value, exponent: Value) -> Value | None:
    if kind_of(base) is int:
        return _power_of_two(exponent) if base == 2 else None
    if not (is_constant(base) and 0 < base < math.inf and base != 1):
        return None
    return scalars.function_of(aten.exp2.default, mul(exponent, scalars.float32(math.log2(base))))


@rule("sigmoid", "sigmoid", (float,), approximates=True)
def sigmoid(x: Value) -> Value:
    return scalars.div(1.0, add(scalars.function_of(aten.exp.default, mul(x, -1.0)), 1.0))


def _logarithm(base: int, x: Value) -> Value:
    return scalars.div(scalars.function_of(aten.log.default, x), scalars.float32(math.log(base)))


rule("logarithm", "log2", (float,), approximates=True)(functools.partial(_logarithm, 2))
rule("logarithm", "log10", (float,), approximates=True)(functools.partial(_logarithm, 10))


@rule("logarithm", "log1p", (float,), approximates=True)
def log1p(x: Value) -> Value:
    """The second factor gives back what rounding `1 + x` lost."""
    total = add(x, 1.0)
    corrected = mul(scalars.function_of(aten.log.default, total), scalars.div(x, sub(total, 1.0)))
    return where(scalars.either(compare("eq", total, 1.0), compare("eq", x, math.inf)), x, corrected)


def name_and_keywords(op: Any, keywords: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The key of an ATen call in RULES, and the keywords that are left for the rule."""
    name, keywords = op.overloadpacket.__name__, dict(keywords)
    name = name if name.startswith("__") else name.removesuffix("_")
    if name == "div" and (mode := keywords.pop("rounding_mode", None)):
        return f"{mode}_divide", keywords
    if name in ("max", "min") and op is op.overloadpacket.other:
        return f"{name}imum", keywords
    return name, keywords
