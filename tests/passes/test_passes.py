import re

import pytest
import torch
from expecttest import assert_expected_inline
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

from attnpass.lowering.cpu import ops
from tests.harness import Compiled, assert_same, check, padding, positions, qkv, with_gradients


def calls(compiled):
    """The rewritten graph, a call per line."""
    nodes = [node for node in compiled.nodes() if node.op.startswith("call")]
    lines = [
        f"{node.name} = {getattr(node.target, '__name__', node.target)}{node.args} {node.kwargs}" for node in nodes
    ]
    return "\n".join(re.sub(r" \{\}$", "", line) for line in lines)


def repeat_kv(x, times=2):
    batch, heads, length, size = x.shape
    return x[:, :, None].expand(batch, heads, times, length, size).reshape(batch, heads * times, length, size)


@pytest.mark.parametrize(
    "make", [lambda: torch.ones(70, 70, dtype=torch.bool), lambda: (1 - torch.ones(1, 1, 1, 70)) * -1e4]
)
def test_drop_full_mask_by_proof(make):
    compiled = check(lambda q, k, v: sdpa(q, k, v, make()), *qkv(), kernels=["sdpa"], expect="sdpa")
    assert compiled.site.rewrites == ["drop_full_mask"]
    assert_expected_inline(
        calls(compiled),
        """scaled_dot_product_attention_1 = scaled_dot_product_attention(l_q_, l_k_, l_v_, None) {'dropout_p': 0.0, 'is_causal': False, 'scale': 0.25, 'enable_gqa': False}""",
    )


@pytest.mark.parametrize("full", [torch.ones(2, 1, 70, 70, dtype=torch.bool), -torch.zeros(2, 1, 1, 70)])
def test_drop_full_mask_by_value_gives_sdpa_no_mask(full):
    compiled, inputs = Compiled(lambda *x: sdpa(*x), kernels=["sliced_sdpa"]), qkv()
    partial = full.clone()
    partial[1, ..., 5] = False if full.dtype == torch.bool else -1
    compiled(*inputs, full)
    for mask, masked_calls in ((full, [False]), (partial, [False, True])):
        with torch.profiler.profile(record_shapes=True) as profile:
            result = compiled(*inputs, mask)
        events = [event for event in profile.events() if event.name == "aten::scaled_dot_product_attention"]
        assert [bool(event.input_shapes[3]) for event in events] == masked_calls
        assert_same(result, sdpa(*inputs, mask))
    assert compiled.site.rewrites == ["drop_full_mask"]
    assert len(compiled.graphs) == 1


@pytest.mark.parametrize("make", [lambda: torch.ones(70, 70), lambda: torch.ones(70, 70, dtype=torch.bool).tril(68)])
def test_drop_full_mask_declines_a_bias_of_ones_and_one_hidden_key(make):
    assert check(lambda q, k, v: sdpa(q, k, v, make()), *qkv(), expect="cpu_flash").site.rewrites == []


def test_logical_not_respells_boolean_inversion():
    compiled = check(
        lambda q, k, v, m: sdpa(q, k, v, ~m), *qkv(), torch.rand(70, 70) < 0.5, kernels=["sdpa"], expect="sdpa"
    )
    assert compiled.site.rewrites == ["logical_not"]
    assert_expected_inline(
        calls(compiled),
        """\
invert = logical_not(l_m_,)
scaled_dot_product_attention = scaled_dot_product_attention(l_q_, l_k_, l_v_, invert)""",
    )


def test_logical_not_declines_integers():
    compiled = check(
        lambda q, k, v, m: sdpa(q, k, v, ~m < -1),
        *qkv(),
        torch.randint(0, 3, (70, 70)),
        kernels=["sdpa"],
        expect="sdpa",
    )
    assert compiled.site.rewrites == []
    assert compiled.count(torch.logical_not) == 0


def test_causal_flag_and_undo_repeat_kv_give_the_call_that_eager_makes():
    def attend(q, k, v):
        i, j = positions(q, k)
        return sdpa(q, repeat_kv(k), repeat_kv(v), j <= i)

    compiled = check(attend, *qkv(40, 70, kv_heads=2), kernels=["sdpa"], expect="sdpa")
    assert compiled.site.rewrites == ["causal_flag", "undo_repeat_kv"]
    assert_expected_inline(
        calls(compiled),
        """\
getitem_1 = getitem(l_k_, (slice(None, None, None), slice(None, None, None), None))
getitem_2 = getitem(l_v_, (slice(None, None, None), slice(None, None, None), None))
squeeze = squeeze(getitem_1, 2)
squeeze_1 = squeeze(getitem_2, 2)
scaled_dot_product_attention_1 = scaled_dot_product_attention(l_q_, squeeze, squeeze_1, None) {'dropout_p': 0.0, 'is_causal': True, 'scale': 0.25, 'enable_gqa': True}""",
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda i, j: j <= i + 30,
        lambda i, j: j < i,
        lambda i, j: torch.where(j <= i, 0.0, -10000.0),
        lambda i, j: (j <= i).float(),
    ],
)
def test_causal_flag_declines_offsets_and_fills_that_a_score_can_beat(make):
    q, k, v = qkv(40, 70)
    assert check(lambda q, k, v: sdpa(q, k, v, make(*positions(q, k))), q, k, v, expect="cpu_flash").site.rewrites == []


def test_causal_flag_declines_a_negative_scale():
    causal = check(
        lambda q, k, v: sdpa(q, k, v, torch.ge(*positions(q, k)), scale=-0.2), *qkv(), kernels=["sdpa"], expect="sdpa"
    )
    assert causal.site.rewrites == []


@pytest.mark.parametrize("repeat", [repeat_kv, lambda x: x.repeat_interleave(2, dim=1)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_undo_repeat_kv_hands_over_the_unrepeated_heads(repeat, dynamic):
    inputs = qkv(kv_heads=3, heads=6, requires_grad=True)
    compiled = check(lambda q, k, v: sdpa(q, repeat(k), repeat(v)), *inputs, dynamic=dynamic, expect="cpu_flash")
    (call,) = [node for node in compiled.nodes() if node.target is ops.attend_differentiable]
    assert compiled.site.rewrites == ["undo_repeat_kv"]
    assert call.args[1].meta["example_value"].size(1) == 3


@pytest.mark.parametrize(
    "repeats", [(lambda x: x.repeat(1, 2, 1, 1),) * 2, (repeat_kv, lambda x: repeat_kv(x).cumsum(1))]
)
def test_undo_repeat_kv_declines_tiled_heads_and_heads_that_differ(repeats):
    compiled = check(lambda q, k, v: sdpa(q, repeats[0](k), repeats[1](v)), *qkv(kv_heads=2), expect="cpu_flash")
    assert compiled.site.rewrites == []


def test_the_native_call_for_a_padded_causal_mask():
    def attend(q, k, v, pad):
        i, j = positions(q, k)
        return sdpa(q, k, v, (j <= i) & pad[:, None, None])

    assert_expected_inline(
        calls(check(attend, *qkv(), padding(70, 9), expect="cpu_flash")),
        """\
getitem_2 = getitem(l_pad_, (slice(None, None, None), None, None, slice(None, None, None)))
arange_2 = arange(70,) {'device': device(type='cpu')}
getitem_3 = getitem(arange_2, (None, None, slice(None, None, None), None))
arange_3 = arange(70,) {'device': device(type='cpu')}
getitem_4 = getitem(arange_3, (None, None, None, slice(None, None, None)))
plan_default = plan.default([6, 1, 3, 0, 0, 0], [getitem_2, getitem_3, getitem_4], None, False, 70, 70)
attend_default = attend.default(l_q_, l_k_, l_v_, None, None, plan_default, None, 0.25, 0.0, None, 0.0, 131)
getitem_5 = getitem(attend_default, 0)""",
    )


def test_only_the_listed_passes_run():
    def attend(q, k, v):
        return sdpa(q, repeat_kv(k), repeat_kv(v), ~torch.ones(70, 70, dtype=torch.bool).triu(1))

    everything = ["logical_not", "causal_flag", "undo_repeat_kv"]
    for passes, applied in (([], []), (["causal_flag"], ["causal_flag"]), (["default"], everything)):
        assert check(attend, *qkv(kv_heads=2), passes=passes, expect="cpu_flash").site.rewrites == applied


def self_attention(x, memory, weight, pad):
    q, k = (torch.nn.functional.linear(tokens, weight) for tokens in (x, memory))
    return (q @ k.mT / 4 + torch.where(pad, 0, torch.finfo().min)[:, None, None]).softmax(-1) @ k


@pytest.mark.parametrize("kernel", ["cpu_flash", "sliced_sdpa", "sdpa"])
def test_skip_padded_queries_zeroes_padding_and_keeps_real_tokens(kernel):
    def attend(x, weight, pad):
        return self_attention(x, x, weight, pad)

    def zeroed(x, weight, pad):
        return attend(x, weight, pad) * pad[:, None, :, None]

    inputs = qkv(requires_grad=True)[0], torch.randn(16, 16) / 4, padding(60, 9)
    assert "skip_padded_queries" not in check(attend, *inputs, expect="cpu_flash").site.rewrites
    compiled = Compiled(attend, passes=["default", "skip_padded_queries"], kernels=[kernel])
    assert_same(with_gradients(compiled, *inputs), with_gradients(zeroed, *inputs))
    assert (compiled.site.mask, compiled.site.kernel) == ("key padding, query padding", kernel)


def test_skip_padded_queries_is_not_lost_to_a_kernel_that_keeps_the_call():
    x, pad = qkv()[0], padding(60, 9)
    blocks = create_block_mask(lambda b, h, q, k: pad[b, k], 2, None, 70, 70, "cpu")
    compiled = Compiled(
        lambda x: flex_attention(x, x, x, block_mask=blocks), passes=["skip_padded_queries"], kernels=["flex"]
    )
    assert_same(compiled(x), sdpa(x, x, x, pad[:, None, None]) * pad[:, None, :, None])
    assert compiled.site.rewrites == ["skip_padded_queries"]


def test_skip_padded_queries_declines_cross_attention_of_equal_length():
    inputs = *qkv()[:2], torch.randn(16, 16) / 4, padding(60, 9)
    assert check(self_attention, *inputs, passes=["skip_padded_queries"], expect="cpu_flash").site.rewrites == []
