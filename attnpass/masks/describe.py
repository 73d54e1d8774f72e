"""A mask in words."""

import sympy
from sympy.logic.boolalg import Boolean

from attnpass.masks import algebra
from attnpass.masks.program import by_distance
from attnpass.masks.scores import Mask
from attnpass.masks.terms import (
    FALSE,
    Axis,
    BlockTable,
    Const,
    Floor,
    Holds,
    IsZero,
    Load,
    Mod,
    NonNegative,
    Term,
    axes_in,
)

_LONGEST_FORMULA = 60


def band(keep: Boolean, query: Axis, key: Axis) -> tuple[sympy.Expr | None, sympy.Expr | None, list[Boolean]]:
    """(behind, ahead, the other conjuncts), where the first two mean `query - behind <= key <= query + ahead`."""
    limits: dict[int, sympy.Expr] = {}
    others = []
    for test in algebra.conjuncts(keep):
        for sign in (1, -1) if isinstance(test, NonNegative) else ():
            limit = algebra.expanded(test.subject - sign * (key - query))
            if sign not in limits and not axes_in(limit) & {query, key}:
                limits[sign] = limit
                break
        else:
            others.append(test)
    return limits.get(1), limits.get(-1), others


def describe(mask: Mask, query: Axis, key: Axis) -> str:
    behind, ahead, others = band(mask.keep, query, key)
    words = _band_words(behind, ahead, key.size - query.size) + sorted(_test_words(x, query, key) for x in others)
    if mask.bias is not None and not (isinstance(mask.bias, Const) and mask.bias.value == 0):
        words.append(_bias_words(mask.bias, query, key))
    return ", ".join(dict.fromkeys(words)) or "full"


def _band_words(behind: sympy.Expr | None, ahead: sympy.Expr | None, cached: sympy.Expr) -> list[str]:
    if ahead is None:
        return [] if behind is None else [f"keys from {_short(behind)} back"]
    if behind == ahead and behind != 0:
        return [f"window ±{_short(ahead)}"]
    offset = "" if ahead == 0 else " (bottom-right)" if ahead == cached else f" (offset {_short(ahead)})"
    return [f"causal{offset}"] + ([] if behind is None else [f"window {_short(algebra.expanded(behind + ahead + 1))}"])


def _test_words(test: Boolean, query: Axis, key: Axis) -> str:
    axes = axes_in(test)
    if test is FALSE:
        return "nothing visible"
    if test.has(BlockTable):
        return "listed blocks"
    if query not in axes:
        return "key padding" if key in axes else "whole rows"
    if key not in axes:
        return "query padding"
    if isinstance(test, Holds) and isinstance(test.subject, Load):
        return "dense mask"
    parts = algebra.summands(test.subject) if isinstance(test, IsZero | NonNegative) else ()
    if len(parts) == 2 and (parts[0] + parts[1]).xreplace({query: key}) == 0:
        if isinstance(test, NonNegative):
            return "ordered by " + ("chunk" if test.has(Floor) else "position")
        core = parts[0].as_coeff_Mul()[1]
        if isinstance(core, Floor | Mod) and isinstance(core.args[0], Axis):
            return f"{'chunks of' if isinstance(core, Floor) else 'dilation'} {core.args[1]}"
        return "packed documents"
    tables = [x for x in test.atoms(Load) if {query, key} <= axes_in(x)]
    return "dense mask" if tables else _short(test)


def _bias_words(bias: Term, query: Axis, key: Axis) -> str:
    if query not in axes_in(bias):
        return "key bias" if key in axes_in(bias) else "constant bias"
    return "relative bias" if by_distance(bias, query, key) else "dense bias"


def _short(term: Term) -> str:
    text = str(term)
    return text if len(text) <= _LONGEST_FORMULA else text[: _LONGEST_FORMULA - 1] + "…"
