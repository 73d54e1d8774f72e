"""Several fills in one mask, and clamps: the gradients are eager's, in rows with no visible key too."""

import pytest
import torch

from tests.harness import check, padding, qkv

L, INF, LOWEST = 20, torch.inf, torch.finfo().min
KERNELS = ["cpu_flash", "sliced_sdpa"]
# With left padding, some rows have keys of both kinds and no visible one.
FUTURE, PADDED = torch.ones(L, L).triu(1).bool(), ~padding(0, 13, total=L).flip(1)[:, None, None]


def check_scores(change, *extra, kernel="cpu_flash", dtype=torch.float32, **options):
    def attend(q, k, v, *extra):
        return change(q @ k.mT / 4, *extra).softmax(-1) @ v

    options = options or {"expect": kernel, "kernels": [kernel]}
    return check(attend, *qkv(L, dtype=dtype, requires_grad=True), *extra, **options)


def added(hidden, fill=LOWEST):
    return torch.where(hidden, fill, 0.0)


def maximum(scores):
    return torch.maximum(scores, torch.tensor(torch.finfo(scores.dtype).min, dtype=scores.dtype))


def clamp(scores):
    return scores.clamp(min=torch.tensor(LOWEST))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("first", "second"), [(-1e4, LOWEST), (LOWEST, -1e9), (-INF, -1e4), (-3.0, -5.0)])
def test_two_fills(first, second, kernel):
    check_scores(lambda s: s.masked_fill(FUTURE, first).masked_fill(PADDED, second), kernel=kernel)


def test_minus_infinity_after_a_finite_fill():
    check_scores(lambda s: s.masked_fill(PADDED, -1e9).masked_fill(FUTURE, -INF))


def test_three_fills_around_a_learned_bias():
    def change(scores, bias):
        return (scores.masked_fill(FUTURE, -4.0) + bias).masked_fill(PADDED, -2.0).masked_fill(bias > 1, LOWEST)

    check_scores(change, torch.randn(L, L, requires_grad=True))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("floor", [maximum, clamp])
@pytest.mark.parametrize(
    "mask",
    [
        lambda s, bias: s + added(FUTURE | PADDED),
        lambda s, bias: s + bias,
        lambda s, bias: s.masked_fill(FUTURE.T, LOWEST) + bias,
    ],
    ids=["added", "dense", "overwritten"],
)
def test_clamped_scores(mask, floor, kernel):
    # Where both masks hide a key the sum is below the floor, and where one does it is on it.
    bias = (added(FUTURE) + added(PADDED) + torch.randn(L, L)).requires_grad_()
    check_scores(lambda s, bias: floor(mask(s, bias)), bias, kernel=kernel)


def test_clamped_scores_in_bfloat16():
    mask = added(FUTURE | PADDED, torch.finfo(torch.bfloat16).min).bfloat16()
    check_scores(lambda s, mask: maximum(s + mask), mask, dtype=torch.bfloat16)


def test_a_mask_after_the_clamp():
    check_scores(lambda s: maximum(s + added(PADDED)).masked_fill(FUTURE, -INF))


@pytest.mark.parametrize("floor", [maximum, lambda scores: scores.clamp(min=LOWEST)])
def test_layers_share_the_test_for_empty_rows(floor):
    def layers(x, weights, mask):
        for weight in weights:
            q, k, v = torch.nn.functional.linear(x, weight).view(2, L, 3, 2, 8).permute(2, 0, 3, 1, 4)
            x = (floor(q @ k.mT + mask).softmax(-1) @ v).transpose(1, 2).flatten(2)
        return x

    inputs = torch.randn(2, L, 16), torch.randn(2, 48, 16, requires_grad=True) / 6, added(FUTURE | PADDED)
    assert check(layers, *inputs, expect="cpu_flash").count(torch.any) == (floor is maximum)


@pytest.mark.parametrize(
    "change", [lambda s: maximum(s + added(PADDED)) + added(FUTURE), lambda s: maximum(s.tanh() + added(PADDED))]
)
def test_a_halved_gradient_that_no_factor_on_q_gives_is_left_alone(change):
    check_scores(change, refusal="`maximum`")


def test_a_sum_of_fills_that_overflows_is_not_scaled_back():
    def attend(q, k, v, live, bias):
        return (((q @ k.mT).masked_fill(~live[:, None, None], torch.finfo().min) + bias) / 3).softmax(-1) @ v

    check(attend, *qkv(), padding(0, 31), torch.full((70,), torch.finfo().min), refusal="may have overflowed")
