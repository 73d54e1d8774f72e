"""Biases, finite fills and empty rows, in SDPA, in hand-written attention and in flex_attention."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex

from tests.harness import assert_same, padding, qkv
from tests.lowering.npu.on_device.runs import COMPRESSED_BYTES, OnDevice, Run, indices, moved
from tests.lowering.npu.stand_in import vendor

sdpa = F.scaled_dot_product_attention
LOWEST = torch.finfo(torch.float32).min


def left_padded(q, k, live):
    i, j = indices(q, k)
    return (j <= i) & live[:, None, None]


def added(fill):
    return lambda q, k, v, live: sdpa(q, k, v, torch.where(left_padded(q, k, live), 0.0, fill), enable_gqa=True)


def overwritten(fill):
    def attention(q, k, v, live):
        k, v = (x.repeat_interleave(2, dim=1) for x in (k, v))
        return (q @ k.mT / 4).masked_fill(~left_padded(q, k, live), fill).softmax(-1) @ v

    return attention


EMPTY_ROWS = {
    "zeros": (added(-math.inf), True),
    "nan": (overwritten(-math.inf), False),
    "mean of V, with a gradient for the scores": (added(LOWEST), True),
    "mean of V": (overwritten(-1e9), True),
}


@pytest.mark.parametrize("kernel", ["npu_fusion_varlen", "npu_fusion_attention"])
@pytest.mark.parametrize("name", EMPTY_ROWS)
def test_empty_rows_keep_eagers_value(name, kernel):
    attention, differentiable = EMPTY_ROWS[name]
    compiled = OnDevice(attention, kernels=[kernel], compiler="eager")
    run = compiled.check(*qkv(9, kv_heads=2, requires_grad=differentiable), ~padding(0, 4, total=9))
    assert (compiled.site.kernel, run.call.pse) == (kernel, None)


def test_a_moderate_fill_stays_a_bias():
    def attention(q, k, v, live):
        return sdpa(q, k, v, torch.where(live, 0.0, -10000.0)[:, None, None])

    compiled, (q, k, v) = OnDevice(attention), qkv(7, 9)
    k[:, :, -1], q[:, :, 0] = 100, 100  # a hidden key that outweighs the fill
    run = compiled.check(q, k, v, padding(4, 8, total=9))
    assert (run.call.pse.shape, run.mask_bytes, run.syncs) == ((2, 4, 1, 9), 0, 0)
    assert_same(run.result[0][:, :, 0], v[:, :, -1])


@pytest.mark.parametrize(
    ("given", "legal"), [((7, 9), (1, 4, 7, 9)), ((1, 9), (2, 4, 1, 9)), ((2, 1, 7, 9), (2, 4, 7, 9))]
)
def test_a_bias_goes_through_pse_once_for_all_layers(given, legal):
    compiled = OnDevice(lambda q, k, v, bias: sdpa(sdpa(q, k, v, bias, scale=0.3), k, v, bias), compiler="eager")
    run = compiled.check(*qkv(7, 9, requires_grad=True), torch.randn(given))
    assert {(call.pse.shape, call.pse.data_ptr()) for call in run.calls} == {(legal, run.calls[0].pse.data_ptr())}


@pytest.mark.parametrize(
    ("dtype", "bias_dtype", "runs_in"),
    [
        (torch.float32, torch.float32, torch.float32),
        (torch.bfloat16, torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float16, torch.float16, torch.float32),
    ],
)
def test_a_bias_may_hold_any_fill(dtype, bias_dtype, runs_in):
    bias, lowest = torch.randn(7, 9).to(bias_dtype), torch.finfo(bias_dtype).min
    bias[0], bias[1], bias[2, :4], bias[3, 4:] = -math.inf, lowest, -math.inf, lowest
    bias[4, :3], bias[4, 3:6], bias[4, 6:] = lowest, lowest / 2, -math.inf
    compiled = OnDevice(lambda q, k, v, bias: sdpa(q, k, v, bias), compiler="eager")
    run = compiled.check(*qkv(7, 9, dtype=dtype, requires_grad=True), bias)
    assert run.call.query.dtype == runs_in


def test_a_causal_bias_keeps_the_sparse_mode():
    def attention(q, k, v, slopes):
        i, j = indices(q, k)
        return sdpa(q, k, v, (slopes * (j - i)).masked_fill(j > i, -math.inf))

    run = OnDevice(attention).check(*qkv(9, requires_grad=True), torch.rand(1, 4, 1, 1))
    assert (run.forms, run.call.pse.shape) == ({("BNSD", 2)}, (1, 4, 9, 9))


def test_an_overwritten_score_still_hides_a_nan_key():
    def attention(q, k, v, bias, live):
        return (q @ k.mT + bias).masked_fill(~live[:, None, None], -math.inf).softmax(-1) @ v

    q, k, v = qkv(9)
    k[:, :, -1] = math.nan
    run = OnDevice(attention).check(q, k, v, torch.randn(9, 9), padding(4, 8, total=9))
    assert run.result[0].isfinite().all()


def test_dropout_keeps_its_rate_and_backward_drops_the_same_weights():
    compiled = OnDevice(lambda q, k, v, live: sdpa(q, k, v, live[:, None, None], dropout_p=0.25))
    q, k, _ = qkv(16)
    v = torch.eye(16).expand(2, 4, 16, 16).clone().requires_grad_()
    q, k, v, live = moved([q, k, v, padding(16, 12, total=16)])
    weights = compiled(q, k, v, live)
    (grad,) = torch.autograd.grad(weights.sum(), v)
    assert 0.2 < (weights.cpu()[..., :12] == 0).float().mean() < 0.3
    assert_same(grad.cpu()[..., 0], weights.cpu().sum(-2))
    assert compiled.site.kernel == "npu_fusion_attention"


def test_dropout_stays_with_sdpa_on_the_950():
    vendor.chip.version = vendor.ASCEND_950
    compiled = OnDevice(lambda q, k, v: sdpa(q, k, v, dropout_p=0.25))
    assert Run.of(compiled, *moved(qkv(9))).calls == []
    assert compiled.site.kernel == "sdpa"
    assert any("dropout seed" in reason for reason in compiled.site.declined)


@pytest.fixture
def flex_allowed(monkeypatch):
    """torch_npu lifts the same check."""
    monkeypatch.setattr(flex, "_validate_device", lambda *operands: None)


def with_blocks(q, k, v, blocks):
    return flex.flex_attention(q, k, v, block_mask=blocks)


def test_flex_attention_with_a_block_mask(flex_allowed):
    ids = torch.tensor([0] * 5 + [1] * 130 + [2] * 165)
    documents, compiled, (q, k, v) = ids.to("npu"), OnDevice(with_blocks), qkv(300)
    blocks = flex.create_block_mask(
        lambda b, h, i, j: (documents[i] == documents[j]) & (j <= i), None, 4, 300, 300, device="npu"
    )
    run = Run.of(compiled, *moved([q, k, v]), blocks)
    assert_same(run.result, sdpa(q, k, v, (ids[:, None] == ids).tril()))
    assert (run.forms, run.syncs, run.mask_bytes) == ({("TND", 2)}, 1, COMPRESSED_BYTES)
    assert compiled.largest_tensor() <= q.numel() < 300 * 300


def test_blocks_that_are_not_listed_stay_hidden(flex_allowed):
    counts, columns = torch.tensor([[[1, 1]]]).int(), torch.tensor([[[[0, 1], [1, 0]]]]).int()
    blocks = flex.BlockMask.from_kv_blocks(
        *moved([counts, columns]), BLOCK_SIZE=8, mask_mod=lambda b, h, i, j: j <= i, seq_lengths=(14, 14)
    )
    q, k, v = qkv(14)
    i, j = indices(q, k)
    run = Run.of(OnDevice(with_blocks), *moved([q, k, v]), blocks)
    assert_same(run.result, sdpa(q, k, v, (j <= i) & (i // 8 == j // 8)))
    assert (run.forms, run.syncs, run.mask_bytes) == ({("BNSD", 1)}, 1, 14 * 14)


def test_flex_attention_with_a_score_mod(flex_allowed):
    compiled = OnDevice(lambda q, k, v: flex.flex_attention(q, k, v, lambda s, b, h, i, j: s + (j - i) * (h + 1) / 8))
    q, k, v = qkv(9)
    i, j = indices(q, k)
    run = Run.of(compiled, *moved([q, k, v]))
    assert_same(run.result, sdpa(q, k, v, (j - i) * torch.arange(1, 5)[:, None, None] / 8))
    assert run.call.pse.shape == (1, 4, 9, 9)
