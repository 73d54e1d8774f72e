"""Writes, grad modes and changing numbers around a site, each of which invites a wrong rewrite."""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import dropout
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.harness import Compiled, assert_same, check, padding, positions, qkv

planned_kernels = pytest.mark.parametrize("kernel", ["cpu_flash", "sliced_sdpa"])


def biased(q, k, v, bias):
    return (q @ k.mT / 4 + bias).softmax(-1) @ v


@planned_kernels
@pytest.mark.parametrize("attend", [biased, lambda q, k, v, mask: sdpa(q, k, v, mask > 0)])
def test_a_mask_may_be_refilled_before_backward(attend, kernel):
    inputs, masks = qkv(requires_grad=True), torch.randn(2, 2, 1, 70, 70)

    def gradients(function):
        mask = masks[0].clone()
        first = function(*inputs, mask)
        mask.numpy()[:] = masks[1]
        return torch.autograd.grad((first * function(*inputs, mask)).sum(), inputs)

    assert_same(gradients(Compiled(attend, kernels=[kernel], compiler="inductor")), gradients(attend))


@planned_kernels
def test_a_bias_and_a_cache_may_be_written_after_the_site(kernel):
    def attend(q, k, v, bias):
        out = biased(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), bias)
        bias.zero_()
        k[:, :, 0] = 0
        return out

    q, k, v = qkv(kv_heads=2)
    check(attend, q.requires_grad_(), k, v, torch.randn(70, 70), kernels=[kernel], expect=kernel)


@planned_kernels
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_plan_is_not_shared_across_a_write(dtype, kernel):
    def attend(q, k, v, mask, hidden):
        first = sdpa(q, k, v, mask)
        mask.scatter_(-1, hidden, False if dtype == torch.bool else -math.inf)
        return first, sdpa(q, k, v, mask)

    mask = torch.full((2, 4, 70, 70), dtype == torch.bool, dtype=dtype)
    check(attend, *qkv(), mask, torch.randint(70, (2, 4, 70, 30)), kernels=[kernel], expect=kernel)


def frozen_weights(q, k, v, bias):
    with torch.no_grad():
        weights = (q @ k.mT / 4).softmax(-1)
    return weights @ v


def frozen_scaling(q, k, v, bias):
    scores = q @ k.mT
    with torch.no_grad():
        scores.mul_(0.25)
    return scores.softmax(-1) @ v


def bias_cleared_after_use(q, k, v, bias):
    source = bias + 0
    doubled = source * 2
    with torch.no_grad():
        source.zero_()
    return sdpa(q, k, v, doubled)


def bias_viewed_under_no_grad(q, k, v, bias):
    with torch.no_grad():
        frozen = bias[None, None]
    return sdpa(q, k, v, frozen * 1 + bias)


@pytest.mark.parametrize(
    ("attend", "outcome"),
    [
        (frozen_weights, {"refusal": "under no_grad"}),
        (frozen_scaling, {"refusal": "changed in place"}),
        (bias_cleared_after_use, {"expect": "cpu_flash"}),
        (bias_viewed_under_no_grad, {"expect": "cpu_flash"}),
    ],
)
def test_no_grad_cuts_the_same_gradients_as_in_eager(attend, outcome):
    check(attend, *qkv(requires_grad=True), torch.randn(70, 70, requires_grad=True), compiler="eager", **outcome)


def reused_through_the_output(q, k, v):
    weights = dropout((q @ k.mT).softmax(-1), 0.5)
    return (weights @ v).sub_(weights @ v)


def with_a_tangent(q, k, v):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(biased(forward_ad.make_dual(q, v), k, v, 0)).tangent


def diagonal_hidden(q, k, v):
    scores = q @ k.mT
    scores.diagonal(0, -2, -1).fill_(-math.inf)
    return scores.softmax(-1) @ v


@pytest.mark.parametrize(
    ("attend", "reason"),
    [
        (reused_through_the_output, "used elsewhere"),
        (with_a_tangent, "forward-mode"),
        (diagonal_hidden, "changed in place"),
        (lambda q, k, v: (q.long() @ k.long().mT).float().softmax(-1) @ v, "integers"),
    ],
)
def test_declines_with_a_reason(attend, reason):
    check(attend, *qkv(), refusal=reason, compiler="eager")


def test_an_output_may_be_reshaped_in_place():
    check(lambda q, k, v: biased(q, k, v, 0).transpose_(1, 2), *qkv(), expect="cpu_flash", compiler="eager")


def test_borrowing_the_weights_dtype_is_not_a_use_of_them():
    def attend(q, k, v):
        weights = torch.linalg.matmul(q, k.mT).softmax(-1)
        return (weights @ v.type_as(weights)).type_as(weights)

    check(attend, *qkv(), expect="cpu_flash")


def test_the_math_backend_has_the_true_gradient_on_empty_rows():
    def attend(q, k, v, mask):
        with sdpa_kernel(SDPBackend.MATH):
            return sdpa(q, k, v, mask)

    check(
        attend,
        *qkv(requires_grad=True),
        torch.where(padding(0, 30), 0, torch.finfo().min)[:, None, None],
        expect="cpu_flash",
    )


@pytest.mark.parametrize(("target", "kernel"), [("cpu", "sliced_sdpa"), ("cuda", "sdpa")])
def test_no_sdpa_call_is_added_where_the_program_has_narrowed_its_backends(target, kernel):
    def attend(q, k, v):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return (q @ k.mT).softmax(-1) @ v

    outcome = {"expect": "cpu_flash"} if target == "cpu" else {"expect": "gpu_flash"}
    site = check(attend, *qkv(), target=target, kernels=[kernel], **outcome).site
    assert "math backend off" in site.declined[0]


def test_a_float32_scalar_is_not_rounded_before_it_multiplies_a_half_mask():
    def attend(q, k, v, pad, fill):
        return sdpa(q, k, v, (1 - pad[:, None, None].half()) * fill)

    check(attend, *qkv(dtype=torch.float16), padding(60, 30), torch.tensor(-1e9), expect="cpu_flash")


def test_a_temperature_schedule_does_not_recompile():
    def attend(q, k, v, temperature):
        return ((q @ k.mT).masked_fill(torch.lt(*positions(q, k)), -math.inf) / temperature).softmax(-1) @ v

    compiled, inputs = Compiled(attend, compiler="inductor"), qkv()
    for temperature in (4.0, 3.5, 3.0, 2.5):
        assert_same(compiled(*inputs, temperature), attend(*inputs, temperature))
    assert len(compiled.graphs) == 2


def test_changing_head_sizes_do_not_recompile():
    compiled = Compiled(lambda *x: sdpa(*x, is_causal=True))
    for size in (8, 12, 20, 24):
        inputs = qkv(size=size)
        assert_same(compiled(*inputs), sdpa(*inputs, is_causal=True))
    assert [site.kernel for site in compiled.sites] == ["cpu_flash"] * 2


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="Dynamo fails on this program before any backend sees it")
def test_a_mod_follows_a_changing_float_and_may_return_only_its_lse():
    def attend(q, k, v, slope):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + slope * (j - i), return_lse=True)[1]

    compiled, inputs = Compiled(attend, compiler="inductor"), qkv()
    for slope in (0.1, 0.2, 0.3):
        assert_same(compiled(*inputs, slope), attend(*inputs, slope))
    assert {site.kernel for site in compiled.sites} == {"cpu_flash"}


def test_a_mod_keeps_the_dtypes_of_its_captures():
    ids = torch.arange(70, dtype=torch.int32) * 40_001
    levels = (torch.arange(70) % 2 * 0.1).bfloat16()

    def mod(score, b, h, i, j):
        return score + (ids[i] * ids[j] % 7) * 0.3 + (levels[j] == 0.1) * 2

    check(lambda *x: flex_attention(*x, mod), *qkv(), expect="cpu_flash")
