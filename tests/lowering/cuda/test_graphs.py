"""The emitted graphs: as a golden, and through Inductor's cache and checkpointing."""

import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import flex_attention

from attnpass.lowering.cuda.flash import ops
from tests.harness import assert_same, qkv
from tests.lowering.cuda.flash.test_sites import packed_window, small
from tests.lowering.cuda.runs import OnCuda, documents, moved


def test_layers_share_one_plan():
    def layers(q, k, v, ids):
        return packed_window(packed_window(q, k, v, ids), k, v, ids)

    compiled = OnCuda(layers, "gpu_flash").check(*small(40, requires_grad=False), documents([9, 31], [40]))
    ours = [str(x.target) for x in compiled.nodes() if getattr(x.target, "namespace", "") == "attnpass"]
    assert_expected_inline(
        " ".join(ours), """attnpass.gpu_plan.default attnpass.gpu_attend.default attnpass.gpu_attend.default"""
    )


def test_a_compilation_is_cached():
    inputs = *small(40, requires_grad=False), documents([9, 31], [40])
    OnCuda(packed_window, "gpu_flash", compiler="inductor").check(*inputs)
    torch.compiler.reset()
    hits = counters["aot_autograd"]["autograd_cache_hit"]
    OnCuda(packed_window, "gpu_flash", compiler="inductor").check(*inputs)
    assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1


def test_inside_a_checkpoint():
    def attend(*inputs):
        return torch.utils.checkpoint.checkpoint(packed_window, *inputs, use_reentrant=False)

    OnCuda(attend, "gpu_flash", compiler="aot_eager").check(*small(40), documents([9, 31], [40]))


def test_the_mask_may_be_refilled_before_backward():
    q, k, v = moved(qkv(40, heads=1, requires_grad=True))
    keep = moved(torch.rand(40, 40) < 0.5)
    want = torch.autograd.grad(F.scaled_dot_product_attention(q, k, v, keep).sum(), q)
    out = OnCuda(F.scaled_dot_product_attention, "gpu_flash", compiler="aot_eager")(q, k, v, keep)
    keep.logical_not_()
    assert_same(torch.autograd.grad(out.sum(), q), want)


def test_a_flex_attention_call_keeps_its_own_mods_by_default():
    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score * score)

    compiled, inputs = OnCuda(attend), moved(qkv(40))
    assert_same(compiled(*inputs), attend(*inputs))
    assert (compiled.site.kernel, compiled.count(ops.attend)) == ("flex", 0)
