"""Sites of every spelling as calls of FlexAttention."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

from attnpass.compat import flex as compat_flex
from attnpass.plans.blocks import block_lists
from tests.harness import assert_same, padding, qkv
from tests.lowering.cuda import stand_in
from tests.lowering.cuda.runs import OnCuda, documents, hidden_by, indices, moved, refusal, same_document

L = 300


def operands(queries=L, keys=None, **options):
    return qkv(queries, keys, **{"heads": 2, "requires_grad": True, **options})


def packed_window(q, k, v, ids):
    i, j = indices(q, k)
    return F.scaled_dot_product_attention(q, k, v, (j <= i) & (j > i - 40) & same_document(ids), enable_gqa=True)


def test_layers_share_one_block_mask_and_no_mask_is_built():
    def layers(q, k, v, ids):
        return packed_window(packed_window(q, k, v, ids), k, v, ids)

    compiled = OnCuda(layers, "flex").check(*operands(kv_heads=1), documents([128, 172], [5, 295]))
    assert (compiled.count(compat_flex.operator()), compiled.count(block_lists)) == (2, 1)
    assert compiled.largest_tensor() < L * L / 4
    call = stand_in.flex_calls[0]
    assert {
        x.args[1].meta["example_value"].size(1) for x in compiled.nodes() if x.target is compat_flex.operator()
    } == {1}
    assert call.partial[:, 0].int().tolist() == [[[1, 0, 0], [0, 1, 0], [0, 1, 1]], [[1, 0, 0], [1, 1, 0], [0, 1, 1]]]


def test_new_values_and_lengths_do_not_recompile():
    compiled = OnCuda(packed_window, "flex", dynamic=True, compiler="aot_eager")
    for lengths in ([100, 31], [7, 60], [128, 128]):
        compiled.check(*operands(sum(lengths), batch=3), documents(lengths, lengths[::-1], lengths))
    assert len(compiled.graphs) == 1


@pytest.mark.parametrize(
    ("spelling", "fill", "dtype"),
    [
        ("boolean", None, torch.float32),
        ("sdpa", "lowest", torch.float32),
        ("sdpa", "lowest", torch.float16),
        ("added", -math.inf, torch.float32),
        ("added", "lowest", torch.bfloat16),
        ("added", "lowest", torch.float16),
        ("added", -1e9, torch.float32),
        ("added", -10000.0, torch.bfloat16),
        ("overwritten", "lowest", torch.float32),
        ("overwritten", -3.0, torch.float32),
    ],
)
def test_empty_rows_give_eagers_value(spelling, fill, dtype):
    def attend(q, k, v, pad):
        i, j = indices(q, k)
        return hidden_by(spelling, fill, q, k, v, (j <= i) & pad[:, None, None])

    inputs = operands(140, dtype=dtype, requires_grad=fill != -math.inf)
    OnCuda(attend, "flex").check(*inputs, padding(0, 9, total=140).flip(1))


@pytest.mark.parametrize("fill", [None, torch.finfo(torch.float32).min])
def test_a_mask_that_is_a_bare_input_skips_blocks_by_its_values(fill):
    compiled = OnCuda(F.scaled_dot_product_attention, "flex")
    causal, everything = torch.ones(256, 256, dtype=torch.bool).tril(), torch.ones(256, 256, dtype=torch.bool)
    for keep, visited in ((causal, 3), (everything, 4), (causal.mT.contiguous(), 3)):
        compiled.check(*operands(256), keep if fill is None else torch.where(keep, 0.0, fill))
        assert (stand_in.flex_calls[-1].partial | stand_in.flex_calls[-1].full).sum() == visited
    assert len(compiled.graphs) == 1


def test_a_moderate_fill_skips_blocks_only_while_the_scores_are_small():
    def attend(q, k, v, pad):
        return hidden_by("sdpa", -10000.0, q, k, v, pad[:, None, None])

    compiled, (q, k, v) = OnCuda(attend, "flex"), operands(8, L, batch=1, requires_grad=False)
    compiled.check(q, k, v, padding(100, total=L))
    q[..., 0], k[..., 0], k[:, :, 290, 0] = 300, 0, 300  # a hidden key that outweighs the fill
    compiled.check(q, k, v, padding(100, total=L))
    assert [int(call.partial.sum()) for call in stand_in.flex_calls] == [1, 3]


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min])
def test_softcap_and_sinks(fill):
    def attend(q, k, v, sinks, pad):
        i, j = indices(q, k)
        scores = torch.tanh(q @ k.mT / 8) * 2 + torch.where((j <= i) & pad[:, None, None], 0, fill)
        return torch.cat([scores, sinks.expand(2, -1, 140, 1)], -1).softmax(-1)[..., :-1] @ v

    sinks = torch.randn(2, 1, 1, requires_grad=True)
    OnCuda(attend, "flex").check(*operands(140), sinks, padding(140, 9, total=140).flip(1))


def test_a_bias_by_distance_is_computed_in_the_mod_and_gets_its_gradient():
    def attend(q, k, v, slopes):
        i, j = indices(q, k)
        return F.scaled_dot_product_attention(
            q, k, v, torch.where(j <= i, slopes[:, None, None] * (j - i), -math.inf)[None]
        )

    compiled = OnCuda(attend, "flex").check(*operands(), torch.tensor([0.5, 0.25], requires_grad=True))
    assert compiled.largest_tensor() < L * L / 4
    assert stand_in.flex_calls[0].full.sum() == 1


def test_a_learned_table_that_is_read_twice():
    def attend(q, k, v, table):
        i, j = indices(q, k)
        return (q @ k.mT / 4 + table[(i - j).clamp(0, 7)] + table[(i + j) % 8]).softmax(-1) @ v

    compiled = OnCuda(attend, "flex", compiler="aot_eager")
    compiled.check(*operands(20, size=4, value_size=24), torch.randn(8, requires_grad=True))


def test_arithmetic_that_needs_64_bits():
    def attend(q, k, v):
        i, j = indices(q, k)
        return F.scaled_dot_product_attention(q, k, v, (i * 100_000_007 + j * 99_999_989) % 5 > 0)

    OnCuda(attend, "flex").check(*operands(60, requires_grad=False))


def test_the_mask_may_be_refilled_before_backward():
    q, k, v = moved(operands(40))
    keep = moved(torch.rand(40, 40) < 0.5)
    want = torch.autograd.grad(F.scaled_dot_product_attention(q, k, v, keep).sum(), q)
    out = OnCuda(F.scaled_dot_product_attention, "flex", compiler="aot_eager")(q, k, v, keep)
    keep.logical_not_()
    assert_same(torch.autograd.grad(out.sum(), q), want)


def test_inside_a_checkpoint():
    def attend(*inputs):
        return torch.utils.checkpoint.checkpoint(packed_window, *inputs, use_reentrant=False)

    OnCuda(attend, "flex", compiler="aot_eager").check(*operands(40), documents([9, 31], [40]))


def test_a_flex_attention_call_keeps_its_own_mods_by_default():
    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score * score)

    compiled, inputs = OnCuda(attend), moved(operands(40, requires_grad=False))
    assert_same(compiled(*inputs), attend(*inputs))
    assert (compiled.site.kernel, compiled.count(block_lists)) == ("flex", 0)


def test_what_it_declines():
    def special(q, k, v):
        i, j = indices(q, k)
        return F.scaled_dot_product_attention(q, k, v, torch.lgamma((i + j + 1).float()))

    assert "no dropout" in refusal(lambda *x: F.scaled_dot_product_attention(*x, dropout_p=0.1), "flex", *qkv(9))
    assert "float64" in refusal(F.scaled_dot_product_attention, "flex", *qkv(9, dtype=torch.float64))
    assert "lgamma" in refusal(special, "flex", *qkv(9))
