"""Exact arithmetic in the shader. The operands' ranges decide between one float32 and several limbs."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from attnpass import compat
from attnpass.errors import Declined
from attnpass.lowering.mps import scalars, wide
from attnpass.lowering.mps.scalars import Narrow, bounds, corners, is_constant, kind_of

Value = Any  # a Wide, a Scalar or a Python constant. The operands of one op are of one kind.


def kind_of_dtype(dtype: torch.dtype) -> type:
    return bool if dtype == torch.bool else float if dtype.is_floating_point else int


def needs_limbs(*values: Value) -> bool:
    return any(kind_of(x) is int and not wide.is_narrow(*bounds(x)) for x in values)


def _arithmetic(name: str, a: Value, b: Value) -> Value:
    if kind_of(a) is not int:
        return getattr(scalars, name)(a, b)
    fits = wide.is_narrow(*corners(getattr(operator, name), bounds(a), bounds(b)))
    return getattr(scalars if fits and not needs_limbs(a, b) else wide, name)(a, b)


def add(a: Value, b: Value) -> Value:
    return _arithmetic("add", a, b)


def sub(a: Value, b: Value) -> Value:
    return _arithmetic("sub", a, b)


def mul(a: Value, b: Value) -> Value:
    return _arithmetic("mul", a, b)


def compare(name: str, a: Value, b: Value) -> Narrow:
    return (wide if needs_limbs(a, b) else scalars).compare(name, a, b)


def where(condition: Narrow, a: Value, b: Value) -> Value:
    return (wide if needs_limbs(a, b) and not is_constant(condition) else scalars).where(condition, a, b)


def bitwise(function: Callable[[int, int], int], a: Value, b: Value) -> Value:
    fits = wide.is_narrow(*scalars.bitwise_bounds(function, bounds(a), bounds(b)))
    return (scalars if fits and not needs_limbs(a, b) else wide).bitwise(function, a, b)


def _extreme(name: str, pick: Callable[[Any, Any], Any], a: Value, b: Value) -> Value:
    """Metal's own max and min drop a NaN, and have no overload for an int with a float."""
    takes_b = compare(name, b, a)
    if kind_of(a) is int:
        return wide.known_within(where(takes_b, b, a), *corners(pick, bounds(a), bounds(b)))
    return where(scalars.either(takes_b, compare("ne", b, b)), b, a)


def maximum(a: Value, b: Value) -> Value:
    return _extreme("gt", max, a, b)


def minimum(a: Value, b: Value) -> Value:
    return _extreme("lt", min, a, b)


def divmod_of(a: Value, b: Value) -> tuple[Value, Value]:
    """Python's divmod, of integers."""
    least, most = bounds(b)
    if not needs_limbs(a, b):
        return scalars.divmod_of(a, b)
    if least > 0 and most <= wide.MAX_DIVISOR:
        return wide.divmod_of(a, b)
    if not needs_limbs(a):
        # All divisors that are larger than the dividend give the same quotient.
        reach = float(wide.NARROW)
        divisor = scalars.as_integer(maximum(minimum(wide.as_float(b), reach), -reach), -wide.NARROW, wide.NARROW)
        quotient = scalars.divmod_of(a, divisor)[0]
    elif is_constant(b) and b < 0:
        quotient, rest = divmod_of(a, -b)
        quotient = sub(sub(0, quotient), scalars.as_integer(compare("ne", rest, 0), 0, 1))
    elif is_constant(b) and b and b % 2 == 0:
        factor = min(b & -b, wide.MAX_DIVISOR)
        quotient = divmod_of(divmod_of(a, factor)[0], b // factor)[0]
    else:
        raise Declined("An integer that can pass 2^24 is divided by a large or unknown number.")
    return quotient, wide.known_within(sub(a, mul(quotient, b)), min(least + 1, 0), max(most - 1, 0))


def wrapped(x: Value, dtype: torch.dtype) -> Value:
    """An integer as `dtype` stores it."""
    info, (low, high) = torch.iinfo(dtype), bounds(x)
    if info.min <= low and high <= info.max:
        return x
    if not is_constant(x):
        x.code.note("wrap_around")
    if info.bits >= wide.LIMB_BITS:
        return wide.from_limbs(wide.limbs_of(x), low, high, info.bits)
    return add(bitwise(operator.and_, sub(wide.limbs_of(x)[0], info.min), info.max - info.min), info.min)


def cast(x: Value, dtype: torch.dtype) -> Value:
    """The generator turns every cast into one to float. A 16-bit float stays unrounded here too."""
    source, target = kind_of(x), kind_of_dtype(dtype)
    if target is float:
        return wide.as_float(x)
    if source is bool:
        return x if target is bool else scalars.as_integer(x, 0, 1)
    if not is_constant(x) and source is not target:
        x.code.note(f"cast_to_{target.__name__}")
    if target is bool:
        return compare("ne", x, source(0))
    return wrapped(x if source is int else wide.from_whole_float(scalars.truncated(x)), dtype)


def constant(number: Any, dtype: torch.dtype) -> Value:
    """A Python number as a tensor of `dtype` holds it."""
    if not dtype.is_floating_point:
        return cast(number, dtype)
    with compat.unset_fake_temporarily():
        return torch.tensor(number, dtype=dtype, device="cpu").item()
