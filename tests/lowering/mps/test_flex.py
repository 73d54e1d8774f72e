"""flex_attention calls through torch's MPS lowering."""

import pytest
import torch
from diffusers.models.transformers.transformer_qwenimage21 import build_qwenimage21_block_causal_mask
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import attnpass
from attnpass.compat import mps as compat_mps
from tests.harness import Compiled, assert_same
from tests.lowering.mps.attention import (
    BATCH,
    HEADS,
    LENGTH,
    OPTIONS,
    attending,
    blocks,
    compare,
    operands,
    runs_in_shader,
    site_of,
    tensor,
)
from tests.lowering.mps.metal import DEVICE

pytestmark = pytest.mark.usefixtures("shaders")


def causal(b, h, q, k):
    return k <= q


def test_qwen_image_mask(shaders):
    image_ids, valid = torch.full((97,), -1), torch.ones(2, 97, dtype=torch.bool)
    image_ids[20:60], valid[1, 10:15] = 0, False
    mask = build_qwenimage21_block_causal_mask(tensor(image_ids), tensor(valid), 2, torch.device(DEVICE))
    q, k, v = operands(mask.shape[-1], size=128)

    def attend(q, k, v):
        return flex_attention(q, k, v, block_mask=mask)

    with pytest.raises(Exception, match=r"flex_attention on MPS does not support op aten\.bitwise_not\.default"):
        torch.compile(attend, fullgraph=True, dynamic=False)(q, k, v)
    site = compare(attend, q, k, v).site
    assert runs_in_shader(site)
    assert "logical_not" in site.rewrites
    assert len(shaders) == 1


def mistranslated(name):
    """(mask_mod, score_mod) that torch's generator accepts and gets wrong."""
    bias = tensor(torch.randn(3 * LENGTH))[LENGTH : 2 * LENGTH]  # so that stock's stray reads stay inside the storage
    ids = tensor(torch.arange(LENGTH) // 10 + (1 << 40))
    return {
        "cast_to_int": (None, lambda score, b, h, q, k: score + ((k - q) / 7).to(torch.int32)),
        "cast_to_bool": (None, lambda score, b, h, q, k: score + (k % 3).bool()),
        "alpha": (None, lambda score, b, h, q, k: torch.add(score, bias[k], alpha=3)),
        "negative_index": (None, lambda score, b, h, q, k: score + bias[k - q]),
        "boolean_sum": (None, lambda score, b, h, q, k: score + ((k > 9) + (k < q))),
        "wide_integers": (lambda b, h, q, k: (ids[q] == ids[k]) | (k * 1000003 % 7 == 0), None),
    }[name]


@pytest.mark.parametrize(
    "name", ["cast_to_int", "cast_to_bool", "alpha", "negative_index", "boolean_sum", "wide_integers"]
)
def test_repairs_what_stock_gets_wrong(name):
    attend, inputs = attending(*mistranslated(name)), operands()
    stock = torch.compile(attend, fullgraph=True, dynamic=False)(*inputs)
    assert not torch.allclose(stock, attend(*inputs), atol=1e-2)
    site = compare(attend, *inputs).site
    assert runs_in_shader(site)
    assert name in site.rewrites


def test_inversion_is_legalised_without_the_passes():
    site = site_of(lambda b, h, q, k: ~(k > q) & (~k % 4 != 0), passes=[])
    assert site.rewrites == ["logical_not", "integer_not"]


def test_answer_follows_integers_that_grow_past_float32():
    ids = tensor(torch.arange(LENGTH) // 10)
    mask = blocks(lambda b, h, q, k: ids[q] == ids[k], block_size=128)
    inputs = operands()

    def attend(q, k, v):
        return flex_attention(q, k, v, block_mask=mask)

    compiled = compare(attend, *inputs)
    for offset in (1 << 24, -(1 << 62)):
        ids.copy_(torch.arange(LENGTH) // 7 + offset)
        assert_same(compiled(*inputs), attend(*inputs))
    assert len(compiled.graphs) == 1


@pytest.mark.slow
def test_captures_that_are_views_or_computed():
    ids = tensor(torch.randint(3, (LENGTH, 2 * BATCH), dtype=torch.int32))

    def attend(q, k, v, ids):
        strided, computed = ids.T[1::2], ids[:, 0] + 1
        return flex_attention(q, k, v, lambda score, b, h, q, k: score + (strided[b, k] == computed[q]))

    assert runs_in_shader(compare(attend, *operands(), ids).site)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    slopes = tensor(torch.rand(HEADS), dtype=dtype)
    attend = attending(lambda b, h, q, k: ~(k > q), lambda score, b, h, q, k: score.clamp(-1, 1) ** 2 + slopes[h])
    assert runs_in_shader(compare(attend, *operands(dtype=dtype)).site)


def test_fill_is_not_rounded_to_half_precision():
    """In float16 this fill would be -inf, and the first row would be zeros instead of the mean of V."""
    attend = attending(score_mod=lambda score, b, h, q, k: torch.where(k < q, score, -1e9))
    assert runs_in_shader(compare(attend, *operands(dtype=torch.float16)).site)


def test_grouped_heads_and_one_batch_of_keys():
    q, k, v = operands(50, 70, heads=4, kv_heads=2, size=5, value_size=7)
    mask = create_block_mask(lambda b, h, q, k: k // 9 <= q // 9, BATCH, None, 50, 70, DEVICE, BLOCK_SIZE=32)
    site = compare(lambda q, k, v: flex_attention(q, k, v, block_mask=mask, enable_gqa=True), q, k[:1], v[:1]).site
    assert runs_in_shader(site)
    assert "expand_kv_batch" in site.rewrites


def test_symbolic_lengths_and_integers_do_not_recompile(shaders):
    def attend(q, k, v, width):
        shift = k.size(2) - q.size(2)
        return flex_attention(q, k, v, lambda s, b, h, q, k: s - ((q + shift - k).abs() // width + q * k % 3))

    compiled = Compiled(attend, dynamic=True, **OPTIONS)
    for queries, keys, width in ((40, 70, 5), (33, 90, 11)):
        inputs = (*operands(queries, keys, batch=3), width)
        assert_same(compiled(*inputs), attend(*inputs))
    assert runs_in_shader(compiled.site)
    assert len(shaders) == 1


@pytest.mark.slow
def test_large_symbolic_integer():
    def attend(q, k, v, start):
        return flex_attention(q, k, v, lambda score, b, h, q, k: score + (start + k) % 5)

    site = compare(attend, *operands(), (1 << 35) + 1, dynamic=True).site
    assert runs_in_shader(site)
    assert "wide_integers" in site.rewrites


@pytest.mark.slow
def test_symbolic_float():
    def attend(q, k, v, factor):
        return flex_attention(q, k, v, lambda score, b, h, q, k: (score * factor).relu())

    compiled = Compiled(attend, dynamic=True, **OPTIONS)
    for factor in (1.5, -2.5):
        inputs = (*operands(), factor)
        assert_same(compiled(*inputs), attend(*inputs))
    assert all(map(runs_in_shader, compiled.sites))


@pytest.mark.parametrize("kernels", [[], pytest.param(["flex"], marks=pytest.mark.slow)])
def test_capture_of_dynamic_size(kernels):
    def attend(q, k, v, bias):
        return flex_attention(q, k, v, lambda score, b, h, q, k: score + bias[k - q])

    compiled = Compiled(attend, dynamic=True, **{**OPTIONS, "kernels": kernels})
    for length in (40, 50):
        inputs = (*operands(36), tensor(torch.randn(length)))
        assert_same(compiled(*inputs), attend(*inputs))
    in_shader = bool(kernels) or compat_mps.shader_takes_symbolic_integers()
    assert [site.kernel for site in compiled.sites] == (["flex", "flex"] if in_shader else ["sliced_sdpa"])


def with_lse(q, k, v):
    out, aux = flex_attention(q, k, v, lambda score, b, h, q, k: score + k // 5, return_aux=AuxRequest(lse=True))
    return out, aux.lse.to(torch.float16).float()


def test_unread_log_sum_exp_is_dropped(shaders):
    site = compare(lambda q, k, v: with_lse(q, k, v)[0], *operands()).site
    assert runs_in_shader(site)
    assert "drop_unused_lse" in site.rewrites
    assert "float* lse" not in shaders[0]


def test_log_sum_exp_that_is_read_stays():
    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, q, k: score + k // 5, return_lse=True)

    site = compare(attend, *operands()).site
    assert "drop_unused_lse" not in site.rewrites
    assert site.kernel == ("flex" if compat_mps.shader_writes_statistics() else "sliced_sdpa")


def test_explain_previews_without_changing_the_graph(shaders):
    attend = attending(lambda b, h, q, k: ~(k > q.clamp(5, 40)), lambda score, b, h, q, k: score + (k >> 2))
    (site,) = attnpass.explain(attend, target="mps")(*operands()).sites
    assert not shaders
    assert (site.kernel, site.rewrites) == ("flex", ["logical_not", "shift", "clamp"])
    assert site.rewrites == compare(attend, *operands()).site.rewrites


@pytest.mark.slow
def test_call_inside_a_subgraph():
    attend = attending(lambda b, h, q, k: (q ^ k) < 16)

    def branching(q, k, v):
        return torch.cond(q.sum() < 1e9, lambda q, k, v: attend(q, k, v), lambda q, k, v: q.clone(), (q, k, v))

    inputs = operands()
    compiled = Compiled(branching, dynamic=False, **OPTIONS)
    assert_same(compiled(*inputs), attend(*inputs))
    assert "xor" in compiled.site.rewrites
