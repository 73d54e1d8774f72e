"""What needs neither an NPU nor torch-npu."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

import attnpass
from attnpass.plans import inputs
from tests.harness import Compiled, padding, qkv

sdpa = F.scaled_dot_product_attention


def preview(function, *args, **options):
    (site,) = attnpass.explain(function, target="npu", **options)(*args).sites
    return site


def test_explain_needs_no_torch_npu():
    site = preview(lambda q, k, v, live: sdpa(q, k, v, live[:, None, None]), *qkv(9, 70), padding(70, 3))
    assert (site.kernel, site.rewrites) == ("npu_fusion_varlen", ["drop_full_mask", "cross_attention_fusion"])
    assert "torch_npu" not in sys.modules


def test_compiling_without_torch_npu_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(Exception, match=r"pip install 'attnpass\[npu\]'"):
        Compiled(lambda q, k, v: sdpa(q, k, v), target="npu", compiler=None, strict=False)(*qkv(9))


def test_the_cross_attention_pass_leaves_self_attention_and_other_targets():
    def attention(q, k, v):
        return sdpa(q, k, v)

    assert preview(attention, *qkv(9)).rewrites == []
    assert attnpass.explain(attention, target="cuda")(*qkv(9, 5)).sites[0].rewrites == []


def test_lengths_that_are_equal_only_by_chance_count_as_cross_attention():
    q, k, v = qkv(9)
    torch._dynamo.mark_dynamic(q, 2)
    assert preview(lambda q, k, v: sdpa(q, k, v), q, k, v).rewrites == ["cross_attention_fusion"]


def capped(q, k, v):
    return (q @ k.mT).tanh().softmax(-1) @ v


def overwritten(q, k, v):
    return (q @ k.mT).masked_fill(torch.ones(9, 9).triu(1).bool(), -100.0).softmax(-1) @ v


def rounded(q, k, v):
    return (q @ k.mT + q[..., :1]).softmax(-1) @ v


def plain(q, k, v):
    return sdpa(q, k, v)


# A part of the reason, the function, the options of its inputs, and the kernel that takes the site instead.
OUTSIDE_THE_LIMITS = [
    ("torch.float64", plain, {"dtype": torch.float64}, "sdpa"),
    ("at most 768", plain, {"size": 772}, "sdpa"),
    ("at most 256 heads", plain, {"heads": 257}, "sdpa"),
    ("multiple of 4", plain, {"size": 6}, "sdpa"),
    ("K and V of one shape", plain, {"value_size": 8}, "sdpa"),
    ("drop every weight", lambda q, k, v: sdpa(q, k, v, dropout_p=1.0), {}, "sdpa"),
    ("needs a gradient", lambda q, k, v: sdpa(q, k, v, q[..., :9]), {"requires_grad": True}, "sdpa"),
    ("log-sum-exp", lambda q, k, v: flex_attention(q, k, v, return_lse=True), {}, "flex"),
    ("softcap", capped, {}, None),
    ("overwritten with -100", overwritten, {}, None),
    ("16 bits", rounded, {"dtype": torch.bfloat16}, None),
]


@pytest.mark.parametrize(("reason", "function", "options", "kernel"), OUTSIDE_THE_LIMITS)
def test_a_site_outside_the_limits_is_declined_with_the_reason(reason, function, options, kernel):
    site = preview(function, *qkv(9, **options))
    assert site.kernel == kernel
    assert any(x.startswith("npu_fusion_attention: ") and reason in x for x in site.declined)


def test_a_flex_mod_that_needs_a_large_tensor_stays_with_flex(monkeypatch):
    def attention(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + (i * j) % 5)

    assert preview(attention, *qkv(9)).kernel == "npu_fusion_attention"
    monkeypatch.setattr(inputs, "MAX_NEW_TABLE", 9 * 9)
    assert preview(attention, *qkv(9)).kernel == "flex"


def test_the_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "npu_cross_attention.py"), run_name="__main__")
    assert "cross_attention_fusion" in capsys.readouterr().out
