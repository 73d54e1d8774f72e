"""Attention inside modules and subgraphs."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

from tests.harness import Compiled, assert_same, check, padding, qkv

FUTURE = torch.ones(70, 70, dtype=torch.bool).triu(1)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    "options", [{"batch_first": True}, {}, {"add_bias_kv": True, "add_zero_attn": True}, {"bias": False}]
)
def test_multihead_attention(options, need_weights, gradients):
    module = nn.MultiheadAttention(32, 4, **options).eval()

    def attend(x, ignored):
        x = x if module.batch_first else x.transpose(0, 1)
        return module(x, x, x, key_padding_mask=ignored, attn_mask=FUTURE, need_weights=need_weights)[0]

    with torch.set_grad_enabled(gradients):
        site = check(attend, torch.randn(2, 70, 32, requires_grad=gradients), ~padding(70, 31), expect="cpu_flash").site
    assert (site.spelling, site.kernel) == ("multi_head_attention", "cpu_flash")


def test_multihead_attention_with_dynamic_lengths():
    module = nn.MultiheadAttention(32, 4, kdim=8, vdim=8, batch_first=True)

    def attend(x, memory, ignored):
        return module(x, memory, memory, key_padding_mask=ignored, need_weights=False)[0]

    compiled = Compiled(attend, dynamic=True)
    for queries, keys in ((10, 70), (33, 41)):
        inputs = torch.randn(2, queries, 32), torch.randn(2, keys, 8), ~padding(40, 31, total=keys)
        assert_same(compiled(*inputs), attend(*inputs))
    assert (len(compiled.graphs), compiled.site.kernel) == (1, "cpu_flash")


def test_multihead_attention_that_returns_its_weights_is_left_alone():
    module = nn.MultiheadAttention(32, 4)
    compiled = check(lambda x: module(x, x, x), torch.randn(70, 2, 32), refusal="used elsewhere")
    assert compiled.count(nn.functional.multi_head_attention_forward) == 1


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
def test_encoder_layer(options, causal, gradients):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, **options).eval()

    def encode(x, ignored):
        return layer(x, FUTURE if causal else None, ignored)

    with torch.set_grad_enabled(gradients):
        # The last entry has no visible key: NaN from the fused layer, and zeros from SDPA.
        site = check(
            encode, torch.randn(3, 70, 32, requires_grad=gradients), ~padding(70, 31, 0), expect="cpu_flash"
        ).site
    assert site.kernel == "cpu_flash"


def test_the_fused_multihead_op():
    module = nn.MultiheadAttention(32, 4)
    weights = module.in_proj_weight, module.in_proj_bias, module.out_proj.weight, module.out_proj.bias

    def attend(x, ignored):
        return torch._native_multi_head_attention(x, x, x, 32, 4, *weights, ignored, False, True, 1)[0]

    with torch.no_grad():
        check(attend, torch.randn(2, 70, 32), ~padding(70, 31), expect="cpu_flash")


def masked(q, k, v, pad):
    return sdpa(q, k, v, pad[:, None, None] & ~FUTURE)


def test_activation_checkpointing_is_kept():
    compiled = check(
        lambda *x: checkpoint(masked, *x, use_reentrant=False),
        *qkv(requires_grad=True),
        padding(70, 31),
        compiler="inductor",
        expect="cpu_flash",
    )
    assert compiled.site.kernel == "cpu_flash"
    assert compiled.count(torch.ops.higher_order.tag_activation_checkpoint) == 1


def test_a_custom_gradient_is_kept():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, pad):
            return masked(q, k, v, pad)

        @staticmethod
        def backward(ctx, grad):
            return -grad, grad, 2 * grad, None

    check(lambda *x: Reversed.apply(*x), *qkv(requires_grad=True), padding(70, 31), expect="cpu_flash")


def test_a_region_that_is_compiled_once():
    region = torch.compiler.nested_compile_region(masked)
    compiled = check(
        lambda q, k, v, pad: region(region(q, k, v, pad), k, v, pad), *qkv(), padding(70, 31), expect="cpu_flash"
    )
    assert {site.kernel for site in compiled.sites} == {"cpu_flash"}


@pytest.mark.parametrize("taken", [False, True])
def test_both_branches_of_cond(taken):
    def attend(flag, *inputs):
        return torch.cond(flag, masked, lambda q, k, v, _: sdpa(q, k, v), inputs)

    compiled = check(attend, torch.tensor(taken), *qkv(), padding(70, 31), expect="cpu_flash")
    assert [site.kernel for site in compiled.sites] == ["cpu_flash"] * 2
