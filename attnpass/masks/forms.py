"""The forms that a predicate can be proven to have: a band, padding, documents."""

import functools
from typing import NamedTuple

import sympy
from sympy.logic.boolalg import Boolean

from attnpass.masks import algebra, overflow
from attnpass.masks.bounds import within
from attnpass.masks.terms import TRUE, ZERO, Axes, Axis, IsZero, NonNegative, Term, axes_in, leaves_in


class Band(NamedTuple):
    """`query - behind <= key <= query + ahead`, where None is no limit, and the other conditions of the predicate."""

    behind: sympy.Expr | None
    ahead: sympy.Expr | None
    others: list[Boolean]


def band(keep: Boolean, query: Axis, key: Axis) -> Band:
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
    return Band(limits.get(1), limits.get(-1), others)


def padding(keep: Boolean, axes: Axes) -> tuple[Boolean, Boolean] | None:
    """(live keys, live queries), if no condition ties the two together."""
    tests = algebra.conjuncts(keep)
    if axes.head in axes_in(keep) or any({axes.query, axes.key} <= axes_in(test) for test in tests):
        return None
    of_queries = [test for test in tests if axes.query in axes_in(test)]
    return algebra.all_of(test for test in tests if test not in of_queries), algebra.all_of(of_queries)


def key_padding(keep: Boolean, axes: Axes) -> Boolean:
    """The conditions that read data and hide a key from all queries alike."""
    tests = (test for test in algebra.conjuncts(keep) if leaves_in(test))
    return algebra.all_of(test for test in tests if axes_in(test) & {axes.query, axes.key} == {axes.key})


class Outline(NamedTuple):
    """A key is visible if it lies from its query's first to its last, has its id, and passes the other conditions."""

    first: Term
    last: Term
    query_ids: Term
    key_ids: Term
    others: Boolean


def outline(keep: Boolean, axes: Axes) -> Outline:
    query, key = axes.query, axes.key
    firsts, lasts, of_queries, others = (list[Term]() for _ in range(4))
    ids = None
    for test in algebra.conjuncts(keep):
        # A band from an offset that is data may wrap around, and is still one run of keys for each query.
        behind, ahead, _ = band(algebra.unwrapped(test), query, key)
        subject = None if behind is ahead is None else getattr(overflow.exact(test, bare=False), "subject", None)
        if subject is not None and key not in axes_in(limit := subject - (key if ahead is None else -key)):
            (firsts if ahead is None else lasts).append(-limit if ahead is None else limit)
        elif axes_in(test) & {query, key} == {query}:
            of_queries.append(test)
        elif ids is not None or (ids := _equal_ids(test, query, key)) is None:
            others.append(test)
    first = functools.reduce(algebra.maximum, firsts) if firsts else ZERO
    last = functools.reduce(algebra.minimum, lasts) if lasts else key.size - 1
    last = algebra.where(algebra.all_of(of_queries), last, sympy.S.NegativeOne)
    return Outline(first, last, *(ids or (ZERO, ZERO)), algebra.all_of(others))


def _equal_ids(test: Boolean, query: Axis, key: Axis) -> tuple[Term, Term] | None:
    """The two sides, if the test is that a value of the query equals one of the key."""
    if not {query, key} <= axes_in(test) or not isinstance(test := overflow.separated(test, query, key), IsZero):
        return None
    parts = algebra.summands(test.subject)
    if any({query, key} <= axes_in(part) for part in parts):
        return None
    key_ids = sympy.Add(*(part for part in parts if key in axes_in(part)))
    return algebra.expanded(key_ids - test.subject), key_ids


def documents(keep: Boolean, axes: Axes) -> Outline | None:
    """For a mask that is no more than a band, padding and one set of documents. `others` then gives the live keys."""
    if axes.head in axes_in(keep):
        return None
    found = outline(keep, axes)
    return None if axes.query in axes_in(found.others) else found


def sure_keys(keep: Boolean, axes: Axes) -> list[sympy.Expr]:
    """Keys, in terms of the query, that it sees whatever the data are."""
    query, key = axes.query, axes.key
    guesses = query.value, algebra.expanded(query.value + key.size - query.size), ZERO, key.size - 1
    return [x for x in guesses if within(x, key.size) and algebra.substitute(keep, {key: x}) is TRUE]


def causal(axes: Axes, from_end: bool = False) -> Boolean:
    """No key after the query: aligned at the top left, as SDPA's `is_causal` is, or `from_end` at the bottom right."""
    return algebra.at_least(axes.query.value + (axes.key.size - axes.query.size if from_end else 0), axes.key.value)
