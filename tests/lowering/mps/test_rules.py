"""Each rule against the op that it replaces, as the shader computes it."""

import functools
import math
import operator
from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from attnpass.compat import mps as compat_mps
from attnpass.errors import Declined
from attnpass.lowering.mps.rules import RULES
from tests.lowering.mps.bodies import LANES, Body

aten = torch.ops.aten
b8, u8, i8, i16, i32, i64, f32 = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    torch.float32,
)
floor_divide, trunc_divide = (functools.partial(torch.div, rounding_mode=mode) for mode in ("floor", "trunc"))


def nonzero(x):
    return torch.where(x == 0, 7, x)


def spread(a, b):
    """Up to just under 2^23, the largest integers that do without limbs."""
    return a.int() * 255 + b


# name: (the rewrite that it must report, function, operand dtypes)
EXACT = {
    "not_bool": ("logical_not", operator.invert, b8),
    **{f"not_{x}": ("integer_not", operator.invert, x) for x in (u8, i16, i64)},
    **{f"xor_{x}": ("xor", operator.xor, x, x) for x in (b8, i16, i64)},
    "logical_xor": ("xor", torch.logical_xor, f32, i16),
    **{f"left_shift_{x}": ("shift", lambda a: a << 5, x) for x in (i8, i32, i64)},
    **{f"right_shift_{x}": ("shift", lambda a: a >> 3, x) for x in (i16, i64)},
    "long_right_shift": ("shift", lambda a: a >> 40, i64),
    "variable_shift": ("shift", lambda a, b: (a >> (b & 7)) + (1 << (b & 31).long()), i16, i8),
    "floor_divide": ("floor_divide", lambda a, b, c: spread(a, b) // nonzero(c), i16, i8, i16),
    "floor_divide_by_negative": ("floor_divide", lambda a: a // -12, i64),
    "floor_divide_wide": ("floor_divide", lambda a: a // 8191, i64),
    "floor_divide_by_wide": ("floor_divide", lambda a, b: a // nonzero(b), i16, i64),
    "floor_divide_float": ("floor_divide", lambda a: floor_divide(a.clamp(-1e6, 1e6).nan_to_num(), 3), f32),
    "trunc_divide": ("trunc_divide", lambda a, b, c: trunc_divide(spread(a, b), nonzero(c)), i16, i8, i16),
    "trunc_divide_wide": ("trunc_divide", lambda a: trunc_divide(a, -7), i64),
    "trunc_divide_float": ("trunc_divide", trunc_divide, f32, f32),
    "remainder": (None, lambda a, b, c: spread(a, b) % nonzero(c), i16, i8, i16),
    "remainder_wide": ("wide_integers", lambda a: a % 7 + a % -9 + a % (1 << 20), i64),
    "remainder_by_wide": ("wide_integers", lambda a, b: a % nonzero(b), i16, i64),
    "remainder_float": (None, lambda a: a.clamp(-1e6, 1e6) % 3, f32),
    "fmod": ("fmod", lambda a, b: torch.fmod(a, nonzero(b)), i16, i8),
    "fmod_float": ("fmod", lambda a: torch.fmod(a.clamp(-1e6, 1e6), -0.25), f32),
    **{name: (name, getattr(torch, name), f32) for name in ("floor", "ceil", "trunc", "round", "reciprocal")},
    **{f"clamp_{x}": ("clamp", lambda a: a.clamp(-3, 9), x) for x in (i16, i64, f32)},
    "clamp_tensors": ("clamp", torch.clamp, f32, f32, f32),
    **{f"maximum_{x}": ("min_max", torch.maximum, x, y) for x, y in ((i16, i64), (i8, f32))},
    **{f"minimum_{x}": ("min_max", torch.min, x, x) for x in (i32, f32)},
    **{f"relu_{x}": ("relu", torch.relu, x) for x in (i16, f32)},
    **{f"sign_{x}": ("sign", torch.sign, x) for x in (i64, f32)},
    "isnan": ("float_class", torch.isnan, f32),
    "isinf": ("float_class", torch.isinf, f32),
    "square": ("small_power", lambda a: a**2, f32),
    "cube": ("small_power", lambda a: a.long() ** 3, i16),
    "power_of_two": ("exponential", lambda a: 2 ** (a & 31).long(), i8),
    "boolean_sum": ("boolean_sum", lambda a, b: (a + b) * 3, b8, b8),
    "add_alpha": ("alpha", lambda a, b: torch.add(a, b, alpha=-3), i64, i16),
    "sub_alpha": ("alpha", lambda a, b: torch.sub(a, b, alpha=0.5), f32, i8),
    "to_int": ("cast_to_int", lambda a: a.nan_to_num().clamp(-1e18, 1e18).long(), f32),
    **{f"to_bool_{x}": ("cast_to_bool", lambda a: a.bool() * 3, x) for x in (i64, f32)},
    **{f"narrowing_{x}": ("wrap_around", lambda a, x=x: a.to(x), i64) for x in (u8, i8, i16, i32)},
    **{f"overflow_{x}": ("wrap_around", lambda a, b: a * b - b, x, x) for x in (u8, i16, i32)},
    "wide_arithmetic": ("wide_integers", lambda a, b: a * b + a - abs(b), i64, i64),
    "wide_bits": ("wide_integers", lambda a, b: (a & b) - (a | 1 << 40), i64, i32),
    "wide_constant": ("wide_integers", lambda a: a.long() * 1000003 % 7, i16),
    "long_constant": ("wide_integers", lambda a: a + 0x123456789ABCDEF1, i64),
    "wide_to_float": ("wide_integers", lambda a: a / 4, i32),
    **{f"wide_{x}": ("wide_integers", getattr(torch, x), i64, i64) for x in ("lt", "le", "eq", "ne")},
    "half_against_number": (None, lambda a: a >= 0.3, torch.bfloat16),
}
UP_TO_ROUNDING = {
    "sigmoid": ("sigmoid", torch.sigmoid),
    **{name: ("logarithm", getattr(torch, name)) for name in ("log2", "log10", "log1p")},
    "exponential": ("exponential", lambda a: 3.0 ** a.clamp(-20, 20)),
    "inverse_cube": ("small_power", lambda a: a.clamp(-1e9, 1e9) ** -3),
    "inverse_root": ("small_power", lambda a: aten.pow(a.abs(), -0.5)),
}
INTEGER_EDGES = [
    sign * (1 << bits) + step
    for bits in (0, 7, 15, 16, 23, 24, 31, 32, 48, 63)
    for sign in (1, -1)
    for step in (-1, 0, 1)
]
FLOAT_EDGES = [math.nan, math.inf, -math.inf, 0.3, -1e-10, 2.9999998, -0.99999994, 8388607.5, -8388607.5]


def values_of(dtype):
    if dtype == b8:
        element = st.booleans()
    elif dtype.is_floating_point:
        halves = st.integers(-20, 20).map(lambda n: n / 2)
        element = st.floats(width=32, allow_subnormal=False) | halves | st.sampled_from(FLOAT_EDGES)
    else:
        info = torch.iinfo(dtype)
        edges = st.sampled_from([x for x in INTEGER_EDGES if info.min <= x <= info.max])
        element = st.integers(info.min, info.max) | st.integers(max(info.min, -20), 20) | edges
    return st.lists(element, min_size=LANES, max_size=LANES).map(lambda values: torch.tensor(values, dtype=dtype))


def for_all(dtypes, test):
    seeded = settings(max_examples=8, derandomize=True, database=None, deadline=None, phases=[Phase.generate])
    seeded(given(st.tuples(*map(values_of, dtypes)))(test))()


def elementwise(function, *dtypes):
    examples = [torch.zeros(LANES, dtype=dtype) for dtype in dtypes]
    return Body(lambda lane, *tensors: function(*(x[lane] for x in tensors)), *examples)


def is_upstream(rewrite):
    mode = {"floor_divide": "floor", "trunc_divide": "trunc"}.get(rewrite)
    return mode is not None and compat_mps.shader_has(aten.div.Tensor_mode, i32, 2, (("rounding_mode", mode),))


@pytest.mark.parametrize("name", EXACT)
def test_rule_is_exact(name):
    rewrite, function, *dtypes = EXACT[name]
    result = function(*(torch.ones(LANES, dtype=dtype) for dtype in dtypes)).dtype
    body = elementwise(function, *dtypes)
    assert rewrite is None or rewrite in body.rewrites or is_upstream(rewrite)
    # The shader returns float32, which would hide the low bits of an integer.
    difference = (
        elementwise(lambda want, *xs: function(*xs).long() - want, i64, *dtypes) if result in (i32, i64) else None
    )

    def agrees(tensors):
        want = function(*tensors)
        for run in (Body.in_shader, Body.in_torch):
            if difference is None:
                torch.testing.assert_close(run(body, *tensors), want.float(), rtol=0, atol=0, equal_nan=True)
            else:
                assert not run(difference, want.long(), *tensors).any()
                assert run(difference, want.long() ^ 1, *tensors).all()

    for_all(dtypes, agrees)


@pytest.mark.parametrize("name", UP_TO_ROUNDING)
def test_rule_is_right_up_to_rounding(name):
    rewrite, function = UP_TO_ROUNDING[name]
    body = elementwise(function, f32)
    assert rewrite in body.rewrites

    def agrees(tensors):
        torch.testing.assert_close(body.in_shader(*tensors), function(*tensors), rtol=2e-6, atol=1e-30, equal_nan=True)

    for_all([f32], agrees)


def test_every_rule_has_a_property_test():
    tested = {case[0] for case in (*EXACT.values(), *UP_TO_ROUNDING.values())}
    assert {rule.name for rules in RULES.values() for rule in rules if rule.name} <= tested


@pytest.mark.parametrize(
    ("function", "dtypes", "reason"),
    [
        (torch.erf, [f32], "no aten.erf"),
        (lambda a: a % 1000003, [i64], "large or unknown"),
        (operator.floordiv, [i64, i64], "large or unknown"),
        (lambda a: a // 0.1, [f32], "whole constant"),
        (torch.fmod, [f32, f32], "whole constant"),
        (lambda a: a % 0, [i16], "by zero"),
        (operator.lshift, [i16, i16], "shifts by"),
        (lambda a: a**9, [f32], "No exact rule"),
        (torch.pow, [f32, f32], "No exact rule"),
        (lambda a: torch.log2(a).floor(), [f32], "only approximates"),
        (lambda a: a.sigmoid() > 0.5, [f32], "only approximates"),
        (operator.lt, [torch.bfloat16, i16], "rounded to"),
        (lambda a: a.bfloat16() > 5, [f32], "keeps in float32"),
    ],
)
def test_declines_what_it_cannot_do_exactly(function, dtypes, reason):
    with pytest.raises(Declined, match=reason):
        elementwise(function, *dtypes)


def test_small_integers_need_no_limbs():
    assert Body(lambda lane: (lane * 1000 + 7) % 11 > 3).rewrites == ()


def ops_of(body):
    return {node.target for node in body.legal.body.graph.nodes}


@pytest.fixture
def generator_table():
    from torch._inductor.codegen.metal_flex_attention_template import _OP_TABLE

    compat_mps.shader_has.cache_clear()
    with mock.patch.dict(_OP_TABLE):
        yield _OP_TABLE
    compat_mps.shader_has.cache_clear()


def test_rule_stops_firing_once_torch_has_the_op(generator_table):
    generator_table[aten.floor.default] = ("float", "metal::floor({})")
    body, values = elementwise(torch.floor, f32), torch.randn(LANES) * 5
    assert body.rewrites == ()
    assert aten.floor.default in ops_of(body)
    assert torch.equal(body.in_shader(values), values.floor())


def test_float_op_without_a_rule_works_once_torch_has_it(generator_table):
    generator_table[aten.tan.default] = ("float", "metal::precise::sin({0}) / metal::precise::cos({0})")
    values = torch.rand(LANES) * 2 - 1
    torch.testing.assert_close(elementwise(torch.tan, f32).in_shader(values), values.tan())


def test_rule_keeps_firing_for_integers_that_torch_would_round(generator_table):
    generator_table[aten.bitwise_not.default] = ("int", "~(int){}")
    assert elementwise(operator.invert, i16).rewrites == ()
    assert aten.bitwise_not.default not in ops_of(elementwise(operator.invert, i64))


def test_floor_division_is_left_to_torch_from_2_14():
    assert ("floor_divide" in Body(lambda lane: lane // 5).rewrites) == (torch.__version__ < "2.14")
