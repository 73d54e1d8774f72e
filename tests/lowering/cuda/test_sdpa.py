"""What the CUDA target does by default."""

import math

import pytest
import torch
import torch.nn.functional as F

import attnpass
from attnpass.compat import cuda
from tests.harness import assert_same, padding, qkv, with_gradients
from tests.lowering.cuda.runs import OnCuda, hidden_by, indices, moved, refusal


def sdpa_call(compiled):
    (node,) = (node for node in compiled.nodes() if node.target is F.scaled_dot_product_attention)
    return node


def fused(function):
    return OnCuda(function, compiler="only_fused_sdpa")


def biased(q, k, v, bias):
    return (q @ k.mT / 4 + bias).softmax(-1).to(v.dtype) @ v


def causal_from_end(q, k, v):
    i, j = indices(q, k)
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, j <= i + (k.size(2) - q.size(2)))


@pytest.mark.parametrize(("queries", "is_causal"), [(40, True), (1, False)])
def test_flags_and_grouped_heads_replace_the_mask_and_the_copies(queries, is_causal):
    compiled = OnCuda(causal_from_end).check(*qkv(queries, 40, kv_heads=2, dtype=torch.float16, requires_grad=True))
    call = sdpa_call(compiled)
    assert (call.args[3:], call.kwargs["is_causal"], call.kwargs["enable_gqa"]) == ((None,), is_causal, True)


def test_a_causal_mask_behind_a_cache_goes_to_the_flash_kernel():
    compiled = OnCuda(causal_from_end, dynamic=True, compiler="aot_eager")
    for queries, keys in ((9, 40), (17, 31)):
        compiled.check(*qkv(queries, keys, batch=3, kv_heads=2, dtype=torch.float16, requires_grad=True))
    assert "causal_from_end" in compiled.site.rewrites
    assert (compiled.count(cuda.flash_op()), compiled.count(torch.arange)) == (1, 0)


@pytest.mark.parametrize(("queries", "dtype"), [(9, torch.float32), (50, torch.float16)])
def test_the_mask_stays_where_flash_cannot_take_it(queries, dtype):
    compiled = OnCuda(causal_from_end)
    compiled(*moved(qkv(queries, 40, kv_heads=2, dtype=dtype)))
    assert "causal_from_end" not in compiled.site.rewrites
    assert sdpa_call(compiled).args[3] is not None


@pytest.mark.parametrize(
    ("spelling", "fill", "dtype"),
    [
        ("added", "lowest", torch.float32),
        ("added", "lowest", torch.bfloat16),
        ("added", -10000.0, torch.float64),
        ("overwritten", -1e9, torch.float32),
    ],
)
def test_hand_written_attention_with_a_finite_fill_is_fused_in_training(spelling, fill, dtype):
    def attend(q, k, v, pad):
        i, j = indices(q, k)
        return hidden_by(spelling, fill, q, k, v, (j <= i) & pad[:, None, None])

    compiled = OnCuda(attend).check(*qkv(dtype=dtype, requires_grad=True), padding(0, 31).flip(1))
    assert compiled.largest_tensor() < 2 * 4 * 70 * 70


@pytest.mark.parametrize("fill", [-1e9, -10000.0])
def test_any_added_fill_is_fused_if_no_row_can_be_empty(fill):
    def attend(q, k, v):
        i, j = indices(q, k)
        return hidden_by("added", fill, q, k, v, (j <= i) & (j > i - 9))

    OnCuda(attend).check(*qkv(dtype=torch.bfloat16, requires_grad=True))


def test_a_fill_that_swallows_only_some_scores_is_declined_in_training():
    def attend(q, k, v, pad):
        return hidden_by("added", -1e9, q, k, v, pad[:, None, None])

    assert "fused gradient" in refusal(attend, "sdpa", *qkv(requires_grad=True), padding(0, 31))


@pytest.mark.parametrize("adds", [True, False])
def test_empty_rows_keep_their_dropout_and_its_gradient(adds):
    lowest = torch.finfo(torch.float32).min

    def attend(q, k, v, pad, kept=None):
        scores, keep = q @ k.mT / 4, pad[:, None, None]
        weights = (scores + torch.where(keep, 0, lowest) if adds else scores.masked_fill(~keep, lowest)).softmax(-1)
        return (F.dropout(weights, 0.5) if kept is None else weights * kept * 2) @ v

    # With the identity as V the output is the weights, which shows the ones that were dropped.
    q, k, _ = qkv(16, requires_grad=True)
    inputs = q, k, torch.eye(16).repeat(2, 4, 1, 1).requires_grad_(), padding(0, 9, total=16)
    compiled = OnCuda(attend)
    got = moved(with_gradients(compiled, *moved(inputs)), "cpu")
    kept = got[0] != 0
    assert compiled.site.kernel == "sdpa"
    assert 0.4 < kept[0].float().mean() < 0.6
    assert_same(got, with_gradients(attend, *inputs, kept))


def test_overwriting_hides_an_infinite_key():
    q, k, v = qkv()
    k[1, :, 50] = math.inf
    OnCuda(lambda *x: hidden_by("overwritten", -math.inf, *x)).check(q, k, v, padding(70, 31)[:, None, None])


def test_the_kernel_gets_a_last_stride_of_one():
    def attend(q, keys_last, v, rows):
        return (q @ keys_last).masked_fill(~rows[:, None, :, None], -1e9).softmax(-1) @ v

    q, k, v = qkv()
    call = sdpa_call(OnCuda(attend).check(q / 4, k.mT.contiguous(), v, padding(70, 31)))
    assert [x.meta["example_value"].stride(-1) for x in call.args] == [1] * 4


@pytest.mark.parametrize(("start", "size"), [(0, 16), (1, 16), (0, 13)])
def test_the_kernel_gets_aligned_operands(start, size):
    def attend(*packed):
        q, k, v = (x[..., start : start + size] for x in packed)
        return hidden_by("added", -math.inf, q, k, v, torch.ge(*indices(q, k)))

    fused(attend).check(*qkv(size=17 + 7 * start, dtype=torch.float16, requires_grad=True))


@pytest.mark.parametrize(("keys", "value_size"), [(50, 16), (40, 32)])
def test_heads_stay_repeated_where_flash_cannot_take_the_call(keys, value_size):
    def attend(q, k, v):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, torch.ge(*indices(q, k)))

    fused(attend).check(*qkv(40, keys, kv_heads=2, value_size=value_size, dtype=torch.float16))


def test_what_would_crash_the_fused_kernels_is_declined():
    assert "at most 65535" in refusal(biased, "sdpa", *qkv(2, batch=65536, heads=1, size=4), torch.zeros(2, 2))

    def attend(q, k, v, slopes):
        i, j = indices(q, k)
        return biased(q, k, v, slopes * (i - j))

    assert "Only the bias" in refusal(attend, "sdpa", *qkv(), torch.rand(4, 1, 1, requires_grad=True))


def test_a_float_mask_that_is_data_is_fused():
    compiled, lowest, (q, k, v) = fused(biased), torch.finfo().min, qkv(20)
    causal = torch.ge(*indices(q, k))
    live = padding(0, 9, total=20).flip(1)[:, None, None]
    for future, padded in ((lowest, lowest), (-math.inf, lowest), (-1e9, -1e9)):
        compiled.check(q * 4, k, v, torch.randn(2, 1, 20, 20).where(live, padded).where(causal, future))
    compiled.check(q, k, v, torch.where(live & causal, 0, -math.inf))
    assert len(compiled.graphs) == 1


def test_the_data_masks_that_stay_unfused():
    for dtype in (torch.float16, torch.bfloat16):
        assert "rounds away" in refusal(biased, "sdpa", *qkv(9, dtype=dtype), torch.zeros(9, 9, dtype=dtype))
    assert "gradient is wrong" in refusal(biased, "sdpa", *qkv(9, requires_grad=True), torch.zeros(9, 9))


def test_a_fill_that_the_operands_cannot_hold_is_not_turned_into_minus_infinity():
    def attend(q, k, v, pad):
        return biased(q, k, v, torch.where(pad[:, None, None], 0, -1e9))

    assert "cannot hold" in refusal(attend, "sdpa", *qkv(dtype=torch.float16), padding(0, 31))


def test_the_portable_kernel_does_not_narrow_a_data_mask():
    inputs = *qkv(9, dtype=torch.bfloat16), torch.full((9, 9), torch.finfo(torch.float32).min)
    compiled = OnCuda(biased, "sdpa", target="cpu", strict=False)
    assert_same(compiled(*inputs), biased(*inputs))
    assert "cannot hold" in compiled.site.declined[0]


def test_a_preview_says_which_kernel_would_take_a_site():
    def attend(q, k, v, pad):
        return F.scaled_dot_product_attention(q, k, v, pad[:, None, None])

    def preview(dtype, **options):
        return attnpass.explain(attend, target="cuda", **options)(*qkv(dtype=dtype), padding(70, 31)).sites[0]

    assert preview(torch.bfloat16).kernel == "gpu_flash"
    assert "too narrow" in preview(torch.float64).declined[0]
    assert preview(torch.bfloat16, kernels=["sdpa"]).kernel == "sdpa"
