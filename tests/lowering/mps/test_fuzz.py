"""Random integer expressions, whose ranges decide between float32 and limbs at every step."""

import operator
import random

import pytest
import torch

from attnpass.errors import Declined
from tests.lowering.mps.bodies import LANES, Body

DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
CONSTANTS = (1, 3, 100, 255, 4097, 32767, (1 << 23) - 1, 1 << 23, (1 << 24) + 1, 1000000007)
BINARY = (
    *(operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor),
    *(torch.maximum, torch.minimum),
    lambda a, b: torch.where(a < b, a + 1, b),
    lambda a, b: a + (a == b),
)
WITH_CONSTANT = (
    *(operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.floordiv, operator.mod),
    *(torch.fmod, torch.clamp_min, torch.clamp_max),
    lambda a, n: torch.div(a, n, rounding_mode="trunc"),
    lambda a, n: a >> abs(n) % 30,
    lambda a, n: a << abs(n) % 30,
)
UNARY = (operator.neg, operator.invert, abs, torch.sign)


def expression(rng, depth):
    """A function of a list of operands."""
    if depth == 0:
        return operator.itemgetter(rng.randrange(len(DTYPES) + 1))
    inner, other, number = expression(rng, depth - 1), expression(rng, rng.randrange(depth)), rng.choice(CONSTANTS)
    binary, with_constant, unary, dtype = map(rng.choice, (BINARY, WITH_CONSTANT, UNARY, DTYPES[:3]))
    number *= rng.choice((1, 1, -1))
    shapes = [
        lambda xs: binary(inner(xs), other(xs)),
        lambda xs: with_constant(inner(xs).long(), number),
        lambda xs: unary(inner(xs)),
        lambda xs: inner(xs).to(dtype),
    ]
    return rng.choices(shapes, (5, 5, 1, 1))[0]


def values(rng, dtype):
    info = torch.iinfo(dtype)
    sizes = [rng.choice((info.bits, rng.randrange(info.bits))) for _ in range(LANES)]
    numbers = [rng.choice((info.min, info.max, *[rng.randint(-(1 << n), 1 << n)] * 6)) for n in sizes]
    return torch.tensor([min(max(x, info.min), info.max) for x in numbers], dtype=dtype)


def agrees(seed):
    """None if the expression is declined."""
    rng = random.Random(seed)
    function = expression(rng, 4)

    def difference(lane, want, *tensors):
        return function([lane, *(x[lane] for x in tensors)]).long() - want[lane]

    try:
        body = Body(difference, *(values(rng, dtype) for dtype in (torch.int64, *DTYPES)))
    except Declined:
        return None
    samples = [[values(rng, dtype) for dtype in DTYPES] for _ in range(5)]
    return not any(body.in_shader(function([torch.arange(LANES), *xs]).long(), *xs).any() for xs in samples)


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 300), marks=pytest.mark.slow)], ids=str)
def test_integer_expressions_are_exact(seeds):
    outcomes = {seed: agrees(seed) for seed in seeds}
    assert [seed for seed, outcome in outcomes.items() if outcome is False] == []
    assert sum(outcome is None for outcome in outcomes.values()) < len(seeds) / 3
