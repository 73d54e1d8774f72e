"""The integer and boolean constructors against plain evaluation."""

import itertools
import operator

import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attnpass.masks import algebra as alg
from attnpass.masks.bounds import bounds, fits, limits
from attnpass.masks.formula import reindex
from attnpass.masks.terms import FALSE, TRUE, Axis, Floor, IsZero, Max, Min, Mod, NonNegative, Select

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
N = sympy.Symbol("n", integer=True, positive=True)
Q, K = Axis("q", 6), Axis("k", N)
MEANING = {
    sympy.Add: lambda *x: sum(x),
    sympy.Mul: lambda *x: int(torch.tensor(x).prod()),
    sympy.Pow: operator.pow,
    sympy.And: lambda *x: all(x),
    sympy.Or: lambda *x: any(x),
    sympy.Not: operator.not_,
    Floor: operator.floordiv,
    Mod: operator.mod,
    Max: max,
    Min: min,
    Select: lambda c, a, b: a if c else b,
    NonNegative: lambda x: x >= 0,
    IsZero: lambda x: x == 0,
}
POINTS = [{Q: q, K: k, N: n} for n in (1, 2, 7) for q in range(6) for k in range(n)]


def evaluate(term, point):
    if term in point:
        return point[term]
    if type(term) not in MEANING:
        return bool(term) if term in (TRUE, FALSE) else int(term.xreplace({N: sympy.Integer(point[N])}))
    return MEANING[type(term)](*(evaluate(part, point) for part in term.args))


def combine(table, *parts):
    """Strategies of (term, Python function of a point), built side by side."""

    def build(rule, *operands):
        ours, plain = rule
        return ours(*(term for term, _ in operands)), lambda point: plain(*(value(point) for _, value in operands))

    return st.builds(build, st.sampled_from(table), *parts)


def constants(low, high):
    return st.integers(low, high).map(lambda x: (sympy.Integer(x), lambda _: x))


def symbols(*choices):
    return st.sampled_from([(x, operator.itemgetter(x)) for x in choices])


COMPARISONS = [(alg.at_least, operator.ge), (alg.below, operator.lt), (alg.equal, operator.eq)]
SUMS = [(operator.add,) * 2, (operator.sub,) * 2, (operator.sub,) * 2, (alg.maximum, max), (alg.minimum, min)]
DIVISIONS = [(alg.floor_div, operator.floordiv), (alg.modulo, operator.mod)]
integers = st.recursive(
    symbols(Q, K, Q, K, N) | constants(-4, 4),
    lambda inner: (
        combine(SUMS, inner, inner)
        | combine([(lambda a, b: alg.expanded(a * b), operator.mul)], inner, constants(-3, 4) | symbols(N))
        | combine(DIVISIONS, inner, constants(1, 8) | symbols(N))
        | combine([(alg.where, MEANING[Select])], combine(COMPARISONS, inner, inner), inner, inner)
    ),
    max_leaves=7,
)
tests = st.recursive(
    combine(COMPARISONS, integers, integers),
    lambda inner: (
        combine([(alg.negation, operator.not_)], inner)
        | combine([(lambda *x: alg.all_of(x), operator.and_), (lambda *x: alg.any_of(x), operator.or_)], inner, inner)
        | combine([(alg.where, MEANING[Select])], inner, inner, inner)
    ),
    max_leaves=4,
)


@seeded
@given(integers | tests)
def test_simplified_terms_keep_their_value(case):
    term, value = case
    assert [evaluate(term, point) for point in POINTS] == [value(point) for point in POINTS]


@seeded
@given(integers)
def test_bounds_contain_every_value(case):
    term, value = case
    for low, high in (bounds(term), limits(term)):
        for point in POINTS:
            size = {N: sympy.Integer(point[N])}
            assert low.xreplace(size) <= value(point) <= high.xreplace(size)


@seeded
@given(tests, tests)
def test_a_proven_implication_holds(a, b):
    proven = alg.implies(a[0], b[0])
    assert not proven or all(b[1](point) for point in POINTS if a[1](point))


@pytest.mark.parametrize(
    ("shape", "new_shape"), itertools.product([(24,), (2, 3, 4), (4, 1, 6), (3, 8), (2, 2, 2, 3)], repeat=2)
)
def test_reindex_follows_a_reshape(shape, new_shape):
    axes = [Axis(f"i{dim}", size) for dim, size in enumerate(shape)]
    index = reindex(tuple(axis.value for axis in axes), *(tuple(map(sympy.Integer, s)) for s in (shape, new_shape)))
    numbers = torch.arange(24)
    for position in itertools.product(*map(range, shape)):
        point = dict(zip(axes, position, strict=True)) | {N: 1}
        assert numbers.view(new_shape)[tuple(evaluate(i, point) for i in index)] == numbers.view(shape)[position]


def test_equal_inequalities_are_equal_terms():
    assert alg.below(K, Q + 1) == alg.at_least(Q, K) == alg.at_least(2 * Q + 1, 2 * K) == alg.negation(alg.below(Q, K))


def test_a_sum_is_a_multiple_only_if_each_part_is():
    assert alg.exact_quotient(4 * Q + K, sympy.Integer(4)) is None
    assert alg.floor_div(6 * K + Q, sympy.Integer(6)) == K


def test_ranges_decide_comparisons():
    assert alg.at_least(Q, 0) is TRUE
    assert alg.at_least(K, N) is FALSE
    assert alg.all_of([alg.at_least(Q, K), alg.at_least(Q + 3, K)]) == alg.at_least(Q, K)


def test_narrow_integers_may_wrap():
    assert fits(Q + 250, torch.uint8)
    assert not fits(Q + 251, torch.uint8)
    assert not fits(Q * 2**62, torch.int64)
