"""No step runs in a narrower dtype than eager's."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.harness import check, qkv

HIDDEN = torch.ones(70, 70).triu(1).bool() | (torch.arange(70) < 5)
TIMES = 0.1 * (1.7e9 + torch.arange(70.0).double())
IN_FLOAT64 = {
    "times": lambda s: s + TIMES,
    "added": lambda s: s + HIDDEN.double() * -1e9,
    "lowest": lambda s: s.double().masked_fill(HIDDEN, torch.finfo(torch.float64).min),
    "shifted back": lambda s: ((s := s + TIMES) - s.amax(-1, keepdim=True).detach()).float(),
}


@pytest.mark.parametrize("name", IN_FLOAT64)
def test_float64_scores_stay_float64(name):
    def attend(q, k, v):
        return IN_FLOAT64[name](q @ k.mT / 4).softmax(-1).type_as(v) @ v

    check(attend, *qkv(requires_grad=True), expect="sliced_sdpa")


def test_a_float64_score_mod():
    check(lambda *x: flex_attention(*x, lambda s, b, h, i, j: s + TIMES[j]), *qkv(), expect="sliced_sdpa")


def test_float64_scores_that_eager_narrows_are_narrowed():
    def attend(q, k, v):
        return (q @ k.mT + HIDDEN.double() * -1e9).float().softmax(-1) @ v

    check(attend, *qkv(), expect="cpu_flash")


@pytest.mark.parametrize("kernel", ["cpu_flash", "sdpa"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("temperature", [torch.tensor(2e-5), 2e-5])
def test_a_temperature_does_not_overflow_float16(temperature, autocast, kernel):
    def attend(q, k, v):
        with torch.autocast("cpu", torch.float16, autocast):
            scores = (q @ k.mT).masked_fill(HIDDEN.triu(1), -torch.inf)
            return (scores.float() / temperature).softmax(-1).half() @ v

    def by_tensor(q, k, v):
        with torch.autocast("cpu", torch.float16, autocast):
            return ((q @ k.mT).float() / temperature).softmax(-1).half() @ v

    # Each query points at one key, so that rounding cannot change which key takes all the weight.
    k = (4 * torch.eye(70)).half().expand(1, 2, 70, 70)
    function = by_tensor if torch.is_tensor(temperature) else attend
    check(function, k, k.clone(), torch.randn(1, 2, 70, 70).half(), expect=kernel, kernels=[kernel])


def test_a_mask_in_16_bits_under_a_wider_bias_is_left_alone():
    def attend(q, k, v, mask, bias):
        return ((q @ k.mT + mask).float() + bias).softmax(-1).half() @ v

    inputs = *qkv(dtype=torch.float16), (HIDDEN * -1e4).half(), torch.randn(70, 70) - 1e5
    check(attend, *inputs, refusal="rounded to torch.float16, and then changed in torch.float32")


def test_a_float32_mask_is_not_rounded_to_the_dtype_of_q():
    def attend(q, k, v, mask):
        return sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), mask)

    inputs = *qkv(kv_heads=2, dtype=torch.bfloat16), 500 + torch.randn(70, 70)
    check(attend, *inputs, expect="sdpa", kernels=["sdpa"])
