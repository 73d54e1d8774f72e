"""Integers near the ends of int64 give eager's mask, and stay cheap."""

import itertools
import sys

import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnpass
from attnpass.masks import overflow, pointwise
from attnpass.masks.evaluate import Values
from attnpass.masks.terms import Axis, Leaf, Load
from tests.harness import Compiled, assert_same, check, positions, qkv

aten, i64 = torch.ops.aten, torch.int64
LOWEST, HIGHEST = -sys.maxsize - 1, sys.maxsize
EXTREMES = [LOWEST, LOWEST + 1, LOWEST + 4, -(2**62), -3, -1, 0, 1, 4, 2**32, 2**62, HIGHEST - 4, HIGHEST - 1, HIGHEST]
DATA, COUNT = torch.tensor(EXTREMES), len(EXTREMES)
Q, K, LEAF = Axis("q", COUNT), Axis("k", COUNT), Leaf("data", i64, (sympy.Integer(COUNT),))
ROWS, COLUMNS = torch.arange(COUNT)[:, None], torch.arange(COUNT)
VALUES = Values({LEAF: DATA}, {}, {Q: ROWS, K: COLUMNS})


def applying(ops, result, *operands):
    """A strategy of (term, the tensor that eager computes). An operand may be a Python number."""

    def apply(op, *pairs):
        terms, tensors = zip(*pairs, strict=True)
        dtypes = [i64 if torch.is_tensor(x) else None for x in tensors]
        return pointwise.apply(op, terms, dtypes, result), op(*tensors)

    return st.builds(apply, st.sampled_from(ops), *operands)


def numbers(*choices):
    return st.sampled_from([(sympy.Integer(x), x) for x in choices])


leaves = st.sampled_from([(Q, ROWS), (K, COLUMNS), (Load(LEAF, Q), DATA[ROWS]), (Load(LEAF, K), DATA[COLUMNS])])
integers = st.recursive(
    leaves,
    lambda inner: (
        applying([aten.add.Tensor, aten.sub.Tensor, aten.sub.Tensor, aten.maximum.default], i64, inner, inner)
        | applying([aten.add.Scalar, aten.sub.Scalar, aten.mul.Scalar], i64, inner, numbers(*EXTREMES))
        | applying([aten.floor_divide.Scalar, aten.remainder.Scalar], i64, inner, numbers(2, 7, 2**40))
        | applying([aten.abs.default, aten.neg.default, aten.bitwise_not.default], i64, inner)
    ),
    max_leaves=3,
)
COMPARISONS = [aten.ge, aten.gt, aten.le, aten.lt, aten.eq]
tests = applying([op.Tensor for op in COMPARISONS], torch.bool, integers, integers) | applying(
    [op.Scalar for op in COMPARISONS], torch.bool, integers, numbers(*EXTREMES)
)


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(tests)
def test_comparisons_equal_int64_arithmetic(case):
    term, want = case
    for form in (term, overflow.separated(term, Q, K)):
        assert VALUES.of(form).expand(COUNT, COUNT).equal(want.expand(COUNT, COUNT))


BY_DATA = {
    "unlimited": lambda at, i, j: (at[i] - at[j]).abs() <= HIGHEST,
    "window": lambda at, i, j: (at[i] - at[j] >= 0) & (at[i] - at[j] < 9),
    "shifted": lambda at, i, j: at[j] > at[i] - 9,
    "equal": lambda at, i, j: at[i] - at[j] == 0,
    "offset": lambda at, i, j: j <= i + at[0],
    "reach": lambda at, i, j: i - j + 5 <= at[i],
}


@pytest.mark.parametrize(
    ("name", "kernel", "compiler"),
    [*itertools.product(BY_DATA, ["cpu_flash", "sliced_sdpa"], ["eager"]), ("window", "cpu_flash", "inductor")],
)
def test_timestamps_and_sentinels(name, kernel, compiler):
    def attend(q, k, v, at):
        return sdpa(q, k, v, BY_DATA[name](at, *positions(q, k)))

    inputs, steps = qkv(210, heads=1, size=8), torch.arange(210)
    compiled = check(attend, *inputs, steps, expect=kernel, kernels=[kernel], compiler=compiler)
    for at in (steps + 17 * 10**17, steps + (HIGHEST - 100), HIGHEST - steps, DATA.repeat(15)):
        assert_same(compiled(*inputs, at), attend(*inputs, at))
    assert len(compiled.graphs) == 1
    assert compiled.largest_tensor() < 210 * 210 / 4


BY_ARGUMENT = {
    "compared": (lambda i, j, n: (i - j).abs() <= n, 1),
    "subtracted": (lambda i, j, n: j > i - n, 1),
    "overflowing": (lambda i, j, n: j < i + n, 2),
}


@pytest.mark.parametrize("name", BY_ARGUMENT)
def test_an_integer_argument_recompiles_only_where_eager_overflows(name):
    keep, graphs = BY_ARGUMENT[name]

    def attend(q, k, v, window):
        return sdpa(q, k, v, keep(*positions(q, k), window))

    compiled, inputs = Compiled(attend, dynamic=True), qkv()
    for window in (9, 11, 2**40, HIGHEST):
        assert_same(compiled(*inputs, window), attend(*inputs, window))
    assert [site.kernel for site in compiled.sites] == ["cpu_flash"] * graphs


def test_a_mask_keeps_its_name_although_it_may_overflow():
    def attend(q, k, v, cached):
        i, j = positions(q, k)
        return sdpa(q, k, v, j <= i + cached)

    (site,) = attnpass.explain(attend)(*qkv(), torch.tensor(HIGHEST - 9)).sites
    assert site.mask == "causal (offset cached)"
    assert site.tiles.full == 0  # all but ten rows wrap around, and see nothing
