"""Elementwise ops on terms, with torch's dtypes: exact where we interpret them, an `Op` where we do not."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from attnpass import compat
from attnpass.masks import algebra as alg
from attnpass.masks.bounds import LARGEST_SIZE, fits, never_negative
from attnpass.masks.terms import FALSE, TRUE, ZERO, Const, Holds, Op, Select, Signature, Term, float_dtype, is_size

aten = torch.ops.aten
CAST, DETACH = aten._to_copy.default, aten.detach.default


def wrapped(term: sympy.Expr) -> sympy.Expr:
    """An int64 result. Symbolic integer arguments count as small here: the lifter guards on the result's range."""
    return alg.wrapped(term, LARGEST_SIZE)


def _differ(a: Term, b: Term) -> Term:
    return alg.where(a, alg.negation(b), b)


def _by_size(rule: Callable[[sympy.Expr, sympy.Expr], Term | None]) -> Callable[..., Term | None]:
    return lambda a, n: rule(a, n) if is_size(n) and never_negative(n - 1) else None


def _for_naturals(rule: Callable[[sympy.Expr, sympy.Expr], Term]) -> Callable[..., Term | None]:
    """Rounding towards zero is rounding down where nothing is negative."""
    return _by_size(lambda a, n: rule(a, n) if never_negative(a) else None)


def _named(table: dict[str, Callable[..., Term | None]]) -> dict[str, Callable[..., Term | None]]:
    return {name: rule for names, rule in table.items() for name in names.split()}


_BOOLEAN = _named({
    "bitwise_and logical_and mul minimum clamp_max": lambda a, b: alg.all_of([a, b]),
    "bitwise_or logical_or add maximum clamp_min": lambda a, b: alg.any_of([a, b]),
    "bitwise_not logical_not": alg.negation,
    "bitwise_xor logical_xor ne": _differ,
    "eq": lambda a, b: alg.negation(_differ(a, b)),
})  # fmt: skip
_INTEGER = _named({
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "rsub": lambda a, b: b - a,
    "mul": lambda a, b: alg.expanded(a * b),
    "neg": lambda a: -a,
    "bitwise_not": lambda a: -a - 1,
    "abs": lambda a: alg.maximum(a, wrapped(-a)),
    "maximum clamp_min": alg.maximum,
    "minimum clamp_max": alg.minimum,
    "floor_divide div:floor": _by_size(alg.floor_div),
    "div:trunc": _for_naturals(alg.floor_div),
    "remainder": _by_size(alg.modulo),
    "fmod": _for_naturals(alg.modulo),
    "ge": alg.at_least,
    "le": lambda a, b: alg.at_least(b, a),
    "lt": alg.below,
    "gt": lambda a, b: alg.below(b, a),
    "eq": alg.equal,
    "ne": lambda a, b: alg.negation(alg.equal(a, b)),
})  # fmt: skip


def is_integer(dtype: torch.dtype | None) -> bool:
    return dtype is not None and dtype != torch.bool and not dtype.is_floating_point


def is_constant(term: Term) -> bool:
    return isinstance(term, Const | sympy.Integer) or term in (TRUE, FALSE)


def number(term: Term) -> bool | int | float:
    """The Python value of a constant."""
    return term.value if isinstance(term, Const) else int(term) if isinstance(term, sympy.Integer) else bool(term)


def constant(value: bool | float, dtype: torch.dtype) -> Term:
    """The term for `value` once a tensor of `dtype` stores it."""
    with compat.unset_fake_temporarily():
        source = torch.float64 if isinstance(value, float) else torch.int64
        stored = torch.tensor(value, dtype=source, device="cpu").to(dtype).item()
    return Const(stored, dtype) if dtype.is_floating_point else sympy.sympify(stored)


def cast(term: Term, source: torch.dtype, target: torch.dtype) -> Term:
    if source == target:
        return term
    if is_constant(term):
        return constant(number(term), target)
    if source == torch.bool:
        return alg.where(term, constant(1, target), constant(0, target))
    if target == torch.bool:
        return apply(aten.ne.Scalar, [term, ZERO], [source, None], target)
    if isinstance(term, Select) and any(map(is_constant, term.args[1:])):
        return alg.where(term.args[0], *(cast(branch, source, target) for branch in term.args[1:]))
    if is_integer(source) and is_integer(target) and (target == torch.int64 or fits(term, target)):
        return term
    return Op.of(Signature(CAST, (source,), target), term)


def as_float(term: Term, dtype: torch.dtype) -> Term:
    source = float_dtype(term)
    assert source is not None
    return cast(term, source, dtype)


def detached(term: Term, dtype: torch.dtype) -> Term:
    return term if is_constant(term) else Op.of(Signature(DETACH, (dtype,), dtype), term)


def arithmetic(op: compat.OpOverload, a: Term, b: Term | float) -> Term:
    """`op` on a float term and another, or a Python number. Half precision with float32 gives float32."""
    first, second = float_dtype(a), None if isinstance(b, float) else float_dtype(b)
    assert first is not None
    dtype = torch.promote_types(first, second or first)
    other = Const(b, None) if isinstance(b, float) else as_float(b, dtype) if second else b
    return apply(op, [as_float(a, dtype), other], [dtype, second and dtype], dtype)


def compared(op: compat.OpOverload, a: Term, b: Term) -> Term:
    """A comparison of two float terms of one dtype."""
    return apply(op, [a, b], [float_dtype(a), float_dtype(b)], torch.bool)


def apply(
    op: compat.OpOverload,
    operands: Sequence[Term],
    dtypes: Sequence[torch.dtype | None],
    result: torch.dtype,
    **keywords: Any,
) -> Term:
    """The tensor operands must already have the dtype in which torch computes the op."""
    return _apply(Signature(op, tuple(dtypes), result, tuple(sorted(keywords.items()))), tuple(operands))


@functools.lru_cache(maxsize=4096)
def _apply(signature: Signature, operands: tuple[Term, ...]) -> Term:
    for attempt in (_interpret, _fold, _distribute, _drop_identity):
        if (term := attempt(signature, operands)) is not None:
            return term
    call = Op.of(signature, *operands)
    return Holds(call) if signature.result == torch.bool else call


def _interpret(signature: Signature, operands: tuple[Term, ...]) -> Term | None:
    dtype = next(dtype for dtype in signature.operands if dtype is not None)
    name = ":".join([signature.name, *(str(value) for _, value in signature.keywords)])
    if dtype == torch.bool and name in _BOOLEAN and all(map(alg.is_test, operands)):
        return _BOOLEAN[name](*operands)
    numbers = [operand for operand, typed in zip(operands, signature.operands, strict=True) if typed is None]
    if not is_integer(dtype) or name not in _INTEGER or not all(map(is_size, numbers)):
        return None
    if dtype != torch.int64 and not all(fits(x, dtype) for x in numbers):
        return None
    term = _INTEGER[name](*operands)
    if term is None or alg.is_test(term):
        return term
    return wrapped(term) if dtype == torch.int64 else term if fits(term, dtype) else None


def _fold(signature: Signature, operands: tuple[Term, ...]) -> Term | None:
    if not all(map(is_constant, operands)):
        return None
    with compat.unset_fake_temporarily():
        values = [
            number(operand) if dtype is None else torch.tensor([number(operand)], dtype=dtype, device="cpu")
            for operand, dtype in zip(operands, signature.operands, strict=True)
        ]
        try:
            return constant(signature.op(*values, **dict(signature.keywords)).item(), signature.result)
        except RuntimeError:
            return None  # such as a division by zero in a branch that is never taken


def _distribute(signature: Signature, operands: tuple[Term, ...]) -> Term | None:
    """Move the op into the branches of a `Select`, which is how `(1 - m) * fill` comes to show its mask."""
    for position, operand in enumerate(operands):
        if not isinstance(operand, Select) or not any(map(is_constant, operand.args[1:])):
            continue
        before, after = operands[:position], operands[position + 1 :]
        two_valued = all(map(is_constant, operand.args[1:]))
        small = [is_constant(x) or (two_valued and _is_small_factor(signature, x)) for x in before + after]
        if all(small):
            return alg.where(operand.args[0], *(_apply(signature, (*before, x, *after)) for x in operand.args[1:]))
    return None


def _is_small_factor(signature: Signature, term: Term) -> bool:
    return (isinstance(term, Select) and all(map(is_constant, term.args[1:])) and signature.name == "mul") or (
        signature.name == "mul" and _is_finite(term)
    )


def _is_finite(term: Term) -> bool:
    return (
        isinstance(term, Op)
        and term.signature.op is CAST
        and is_integer(term.signature.operands[0])
        and term.signature.result != torch.float16
    )


def _drop_identity(signature: Signature, operands: tuple[Term, ...]) -> Term | None:
    if signature.name not in ("add", "mul") or signature.keywords or not signature.result.is_floating_point:
        return None
    for kept, other in (operands, operands[::-1]):
        if is_constant(other) and float_dtype(kept) == signature.result:
            if number(other) == (signature.name == "mul"):
                return kept
            if signature.name == "mul" and number(other) == 0 and _is_finite(kept):
                return constant(0, signature.result)
    return None
